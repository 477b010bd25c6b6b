"""Prints speed and memory beside their targets: `python -m tests.benchmarks --help`."""

import argparse
import os

from tests.benchmarks import attribution, faces, gpu, large_models, loops, operators, peers, scale, steps

BENCHMARKS = {
    "small_steps": peers.small_steps,
    "images": peers.images,
    "sweeps": peers.sweeps,
    "attribution": attribution.attribution,
    "probe_attribution": attribution.probe_attribution,
    "floors": steps.floors,
    "head": faces.head,
    "modules": steps.modules,
    "bfloat16": steps.bfloat16,
    "launches": gpu.launches,
    "augmentation": loops.augmentation,
    "partition": faces.partition,
    "sharding": scale.sharding,
    "sampling": scale.sampling,
    "partition_memory": scale.partition_memory,
    "sampled_accuracy": scale.sampled_accuracy,
    "divided_optimizer": scale.divided_optimizer,
    "sharded_parameters": large_models.sharded_parameters,
    "lora_storage": large_models.lora_storage,
    "shards": scale.shards,
    "shares": loops.shares,
    "scaling": loops.scaling,
    "start_up": loops.start_up,
    "operators": operators.operators,
}


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description="Run it on an idle machine.")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--projects", nargs="+", choices=steps.STEPS, default=list(steps.STEPS))
    parser.add_argument("--runs", type=int, default=3, help="fresh processes for each figure of memory")
    parser.add_argument(
        "--compile", action="store_true", help="sets train.compile for the floors and the MLP"
    )
    parser.add_argument(
        "--keep_freed_memory", choices=("true", "false"), default="true", help="for all sides"
    )
    options = parser.parse_args()
    os.environ.update(
        OMP_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        KEEP_FREED_MEMORY=options.keep_freed_memory,
    )
    print("| Case | Figure | Median (range) | Target | Detail |\n|---|---|---|---|---|")
    for name in options.only:
        for row in BENCHMARKS[name](options):
            print(row, flush=True)


if __name__ == "__main__":
    main()
