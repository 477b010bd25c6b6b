"""Whole epochs: their speed, their share outside the step, and how they grow with the data."""

import contextlib
import itertools
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from core.data import Data
from core.launch.loading import training_data
from core.launch.modes.train.training import opened
from core.reporting.machine import peak_mb
from core.train import fit, init_state, make_train_step
from tests.benchmarks.baselines import PerImageTransforms
from tests.benchmarks.measuring import CPU, Row, in_new_process, in_turns, ratios, resolve, seconds

FASHION = Path("/usr/share/datasets/fashion-mnist")
REAL_DATA = Path(os.environ.get("REAL_DATA_DIR", Path(__file__).parents[3] / "shared" / "data"))
# The limits keep an epoch to seconds. That makes checkpoints more frequent than in a real run.
REAL = [
    ("classification", "fashion_mnist", FASHION, "data.limit=6000"),
    ("classification", "folder", REAL_DATA / "cifar10_jpeg", "data.limit=500"),
    ("invreg", "lfw_small", REAL_DATA / "lfw_aligned", "partition.at_epochs=9"),
    ("vipformer", "psb_small", REAL_DATA / "psb_pairs", "optim.warmup_epochs=0"),
    ("parallelformer", "utd_mhad", REAL_DATA / "utd_mhad", "data.limit=0"),
    ("simrec", "refcoco_small", REAL_DATA / "refcoco_small", "data.limit=320 init.weights="),
]
# A config, the key and value that size its synthetic data to whole batches, and other settings.
SYNTHETIC = {
    "classification": ("mnist_mlp", "", 10_240, "model.hidden_channels=256"),
    "invreg": ("smoke", "data.synthetic_identities", 32, "train.batch_size=64 penalty.weight=0"),
    "vipformer": ("smoke", "data.synthetic_shapes", 200, "train.batch_size=32"),
    "parallelformer": ("smoke", "data.synthetic_clips", 180, "train.batch_size=24"),
    "simrec": ("smoke", "data.synthetic_scenes", 20, "train.batch_size=16 augment.multi_scale="),
}
EPOCHS = 3


def _flags(config, settings):
    return [f"--config={config}", *(f"--config.{setting}" for setting in settings)]


def mlp_task(compiled):
    settings = [
        "data.dataset=fashion_mnist",
        f"data.root={FASHION}",
        "train.epochs=1",
        "train.ema_decay=0",
        f"train.compile={compiled}",
    ]
    job = resolve("classification", _flags("mnist_mlp", [*settings, "augment.flip=0.5", "augment.crop=1"]))
    data = training_data(job)[0]
    return job.project.build(job.config, data.spec), data.splits["train"]


def _mlp_epochs(compiled):
    torch.set_num_threads(2)
    task, source = mlp_task(compiled)
    whole = source.read(np.arange(len(source)), None)
    images = PerImageTransforms(whole["image"][:, 0].numpy(), whole["label"].numpy(), padding=4)
    model = task.model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=1e-4)

    def usual():
        for image, label in torch.utils.data.DataLoader(images, task.recipe.batch_size, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(image), label).backward()
            optimizer.step()

    return in_turns(usual, lambda: fit(task, init_state(task), Data({"train": source})), rounds=3)


def augmentation(options):
    if not FASHION.exists():
        print(f"Left out the MLP's epoch: there is no {FASHION}.", file=sys.stderr)
        return
    theirs, ours = in_new_process(_mlp_epochs, options.compile)
    note = f"{statistics.median(ours):.1f} s against {statistics.median(theirs):.1f}"
    yield Row(
        "Fashion-MNIST epoch, MLP, two threads", "speed-up", ratios(theirs, ours), at_least=4, note=note
    )


def _timed_run(project, arguments):
    """A real run, a step at a time: the epoch, the seconds until the next step, and those in the step."""
    with tempfile.TemporaryDirectory() as workdir:
        settings = [f"--workdir={workdir}", f"--config.train.epochs={EPOCHS + 2}", "--config.eval.every=0"]
        job = resolve(project, [*arguments, *settings])
        with opened(job) as run, contextlib.closing(run.updates(donate=False)) as updates:
            step = make_train_step(run.task)
            state, batches = next(updates)
            while state["epoch"] <= EPOCHS:
                epoch = int(state["epoch"])
                began = time.perf_counter()
                answer = step(state, batches)
                stepped = time.perf_counter()
                state, batches = updates.send(answer)
                yield epoch, time.perf_counter() - began, stepped - began


def _by_epoch(steps):
    """The total seconds, and those in the step, of each epoch after the first."""
    return [
        [sum(step[column] for step in steps if step[0] == epoch) for epoch in range(1, EPOCHS + 1)]
        for column in (1, 2)
    ]


def _alone(project, arguments):
    return *_by_epoch(list(_timed_run(project, arguments))), peak_mb(CPU)


def _side_by_side(project, small, large):
    """The two runs' epoch times. They take turns, one step and ten, to get the same share of any noise."""
    runs = [_timed_run(project, arguments) for arguments in (small, large)]
    steps = ([], [])
    while True:
        taken = [list(itertools.islice(run, count)) for run, count in zip(runs, (1, 10), strict=True)]
        if not any(taken):
            break
        for own, new in zip(steps, taken, strict=True):
            own.extend(new)
    return [_by_epoch(own)[0] for own in steps]


def shares(options):
    for project, config, root, settings in (case for case in REAL if case[0] in options.projects):
        if not root.exists():
            print(f"Left out the loop of {config}: there is no {root}.", file=sys.stderr)
            continue
        whole, inside, _ = in_new_process(
            _alone, project, _flags(config, [f"data.root={root}", *settings.split()])
        )
        percentages = [100 * share for share in ratios(inside, whole)]
        yield Row(f"{project} `{config}`", "% of the loop in the step", percentages, at_least=90)


def _write_idx(folder, count):
    folder.mkdir()
    generator = np.random.default_rng(0)
    for split, rows in (("train", count), ("t10k", 100)):
        for kind, shape, high in (("images-idx3", (rows, 28, 28), 256), ("labels-idx1", (rows,), 10)):
            header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
            (folder / f"{split}-{kind}-ubyte").write_bytes(
                header + generator.integers(high, size=shape, dtype=np.uint8).tobytes()
            )


def _examples(project, arguments):
    return training_data(resolve(project, arguments))[0].spec["examples"]


def _sized(project, factor, folder):
    config, key, size, more = SYNTHETIC[project]
    if key:
        settings = [f"{key}={factor * size}", "train.checkpoint_every=1000", "train.log_every=20"]
    else:
        root = folder / f"idx{factor}"
        _write_idx(root, factor * size)
        settings = [f"data.root={root}"]
    return _flags(config, [*settings, *more.split(), f"data.cache_dir={folder}"])


def scaling(options):
    for project in options.projects:
        with tempfile.TemporaryDirectory() as folder:
            both = [_sized(project, factor, Path(folder)) for factor in (1, 10)]
            # Counting the examples also fills the cache.
            few, many = (in_new_process(_examples, project, arguments) for arguments in both)
            small, large = in_new_process(_side_by_side, project, *both)
            low, high = (in_new_process(_alone, project, arguments)[2] for arguments in both)
        yield Row(
            f"{project}, {few:,} to {many:,} examples", "epoch time, as a factor", ratios(large, small), 10
        )
        yield Row(
            "", "resident memory, as a factor", [high / low], 1.05, note=f"{high:.0f} MiB against {low:.0f}"
        )


def start_up(options):
    for project in options.projects:
        command = [sys.executable, "-m", f"projects.{project}.main", "--help"]
        times = [
            seconds(lambda x=command: subprocess.run(x, check=True, capture_output=True)) for _ in range(5)
        ]
        yield Row(f"{project} `--help`", "seconds", times, 3)
