"""A transformer with sharded parameters, beside `fully_shard`; and what a run with LoRA stores."""

import functools
import importlib
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from core import distributed, losses, metrics, optim, runs
from core.launch.torch_settings import keep_freed_memory
from core.reporting.machine import peak_mb
from core.storage.checkpoints import Checkpoints
from core.task import Recipe, Task
from core.train import init_state, make_train_step
from core.train.initial import trainable_names
from tests.benchmarks.measuring import CPU, Row, seconds
from tests.processes import results

WIDTH = 1024
DEPTH = 23
VOCABULARY = 16_384
LENGTH = 128
ROWS = 2  # In each process.


def _transformer():
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0, batch_first=True, norm_first=True)
        for _ in range(DEPTH)
    ]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def _example(key, size):
    return {"tokens": torch.randint(VOCABULARY, (size, LENGTH))}


def _loss(model, batch, context=None):
    each = losses.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["tokens"].flatten())
    return {"loss": metrics.weighted(each, torch.ones_like(each))}


def _ours(is_sharded):
    recipe = Recipe(1000, 1, 2 * ROWS, shard_parameters=is_sharded)
    task = Task(_transformer, _loss, optim.adamw(1e-4), recipe, _example)
    step, states = make_train_step(task, donate=True), [init_state(task)]
    return lambda batch: states.append(step(states.pop(), batch)[0])


def _torchs():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = _transformer(), init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(batch):
        _loss(model, batch)["loss"].mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _measure(make, keeps_memory):
    """The peak in MiB since the process began, and the seconds of a step."""
    if keeps_memory:
        keep_freed_memory()
    step = make()
    distributed.barrier()
    times = [seconds(lambda: step(_example(None, ROWS))) for _ in range(4)]
    return peak_mb(CPU), statistics.median(times[1:])


def sharded_parameters(options):
    makers = (functools.partial(_ours, True), functools.partial(_ours, False), _torchs)
    found = [results(2, _measure, make, options.keep_freed_memory == "true") for make in makers]
    (memory, time), (whole_memory, whole_time), (torchs_memory, torchs_time) = map(max, found)
    with torch.device("meta"):
        count = sum(x.numel() for x in _transformer().parameters())
    case = f"A transformer of {count / 1e6:.0f} million parameters with AdamW, on 2 processes"
    note = f"{memory:,.0f} MiB against {whole_memory:,.0f}; fully_shard {torchs_memory:,.0f}"
    yield Row(case, "peak memory, sharded / whole", [memory / whole_memory], 0.6, note=note)
    note = f"{time:.1f} s against {torchs_time:.1f}; whole {whole_time:.1f}"
    yield Row("", "step time / fully_shard's", [time / torchs_time], 1.2, note=note)


def lora_storage(options):
    """The project of docs/language_models.md, on that page's own lines. It downloads distilgpt2."""
    from tests.test_docs import ROOT, blocks

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "lora.py").write_text(blocks("language_models.md")[0])
        lines = [x for x in (ROOT / "docs/language_models.md").read_text().splitlines() if x.strip()]
        (folder / "train.txt").write_text("\n".join(lines[:48]))
        (folder / "val.txt").write_text("\n".join(lines[48:56]))
        sys.path.insert(0, name)
        project = importlib.import_module("lora").PROJECT
        runs.train(project, None, folder / "run", overrides={"data.root": name})

        def megabytes(pattern):
            return [x.stat().st_size / 1e6 for x in (folder / "run").glob(pattern) if x.is_file()]

        yield Row("LoRA on distilgpt2, 12 steps", "MB of a checkpoint", megabytes("checkpoints/step-*")[:1])
        yield Row("", "MB of a weights file", megabytes("last.safetensors"))
        yield Row("", "MB of the workdir", [sum(megabytes("**/*"))])

        task = project.build(project.defaults(), None)
        state = init_state(task)
        checkpoints = Checkpoints(folder / "timed", 1, state["params"].keys() - set(trainable_names(task)))
        times = [1e3 * seconds(lambda: (checkpoints.save(state, {}), checkpoints.wait())) for _ in range(6)]
        yield Row(
            "", "ms of a checkpoint", times[1:], note=f"the first, with the frozen part: {times[0]:.0f}"
        )
