"""Train steps at the published sizes: against the machine's floor, and against a module with torch.optim."""

import concurrent.futures
import functools
import statistics
import sys

import torch

from core.launch.modes.profile import measure
from core.nn.products import cpu_has_bfloat16
from core.train import init_state, make_train_step
from tests.benchmarks.baselines import ModuleTrainer
from tests.benchmarks.measuring import (
    CPU,
    Row,
    growth_mb,
    in_new_process,
    in_turns,
    matmul_rate,
    ratios,
    resolve,
)

STEPS = {
    "classification": ("cifar10_resnet20", 128),
    "invreg": ("ms1mv2_r50", 16),
    "vipformer": ("shapenet", 8),
    "parallelformer": ("ntu60_pretrain", 2),
    "simrec": ("refcoco_simrec", 4),
}
# The original code's GFLOP for a forward and backward pass; the targets for time / floor and for MiB.
FLOORS = {
    "classification": (31, 1.5, 350),
    "vipformer": (198, 1.5, 1300),
    "parallelformer": (282, 1.5, 1000),
    "simrec": (264, 1.5, 840),
}


def task_of(project, overrides=()):
    config, size = STEPS[project]
    job = resolve(project, [f"--config={config}", f"--config.train.batch_size={size}", *overrides])
    return job.project.build(job.config, None)


def _case(project):
    return "{} `{}`, batch {}".format(project, *STEPS[project])


def _profile(project, overrides):
    return measure(task_of(project, overrides), CPU)


def floors(options):
    overrides = ["--config.train.compile"] if options.compile else []
    for project in options.projects:
        if project not in FLOORS:
            continue
        gflop, slowest, largest = FLOORS[project]
        before = in_new_process(matmul_rate)
        runs = [in_new_process(_profile, project, overrides) for _ in range(options.runs)]
        rate, library = max(before, in_new_process(matmul_rate))
        times = [run["step_seconds"] for run in runs]
        note = f"{statistics.median(times):.2f} s; {gflop} GFLOP at {library}'s {rate / 1e9:.0f} GFLOP/s"
        yield Row(
            _case(project), "time / floor", [x * rate / (1e9 * gflop) for x in times], slowest, note=note
        )
        yield Row("", "MiB", [run["peak_mb"] for run in runs], largest)


def pure_step(task):
    step = make_train_step(task, donate=True)
    state = init_state(task)
    batch = task.example_batch()

    def advance():
        nonlocal state
        state, _ = step(state, batch)

    return advance


def module_step(task):
    trainer = ModuleTrainer(task)
    batch = task.example_batch()
    return lambda: trainer.step(batch)


def _times(project):
    task = task_of(project)
    return in_turns(pure_step(task), module_step(task), rounds=21 if project == "classification" else 7)


def _precisions(project):
    tasks = [task_of(project, [f"--config.train.precision={name}"]) for name in ("float32", "bfloat16")]
    return in_turns(*map(pure_step, tasks), rounds=5)


def bfloat16(options):
    if not cpu_has_bfloat16():
        print("Left out bfloat16: this CPU has no instructions for it.", file=sys.stderr)
        return
    for project in ("vipformer", "parallelformer"):
        if project in options.projects:
            full, half = in_new_process(_precisions, project)
            note = f"{statistics.median(half):.2f} s against {statistics.median(full):.2f}"
            yield Row(_case(project), "bfloat16's speed-up", ratios(full, half), at_least=1.7, note=note)


def _memory(project, make):
    task = task_of(project)
    torch.optim.SGD([torch.zeros(1)])  # What this imports is no part of a step.
    return growth_mb(lambda: in_turns(make(task), rounds=2))


def modules(options):
    for project in options.projects:
        pure, module = in_new_process(_times, project)
        note = f"{statistics.median(pure):.2f} s against {statistics.median(module):.2f}"
        yield Row(_case(project), "time / module's", ratios(pure, module), 1.03, note=note)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:  # Memory does not mind company.
            measure_memory = functools.partial(in_new_process, _memory, project)
            found = list(pool.map(measure_memory, [pure_step, module_step] * options.runs))
        pure = found[::2]
        module = found[1::2]
        note = f"{statistics.median(pure):.0f} MiB against {statistics.median(module):.0f}"
        yield Row("", "memory / module's", ratios(pure, module), 1.05, note=note)
