"""Attribution against true retraining and gradient similarity; its cost; the flipped labels that it finds."""

import contextlib
import functools
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn

from core import losses, metrics, optim, rng, runs
from core.config import base_config
from core.data import ArraySource, Data, evaluation_batches
from core.launch import Project, flags, run
from core.launch.job import resolve
from core.launch.modes.attribute.targets import target_of
from core.launch.replaying import Replay
from core.reporting.machine import peak_mb
from core.task import Recipe, Task
from core.train import make_per_example_fn
from projects.classification.main import PROJECT as CLASSIFICATION
from tests.benchmarks.loops import REAL_DATA
from tests.benchmarks.measuring import CPU, Row, in_new_process, seconds
from third_party import idx

DIGITS = 5000
RETRAININGS = 30
FLIPPED = rng.permutation(rng.key(0, "flips"), DIGITS).numpy()[: DIGITS // 20]


def _defaults():
    sections = {"model": {"activation": "GELU"}, "data": {"flips": False}, "optim": {"lr": 0.05}}
    return base_config(train={"epochs": 10, "batch_size": 100}, **sections)


def _load(config, spec=None):
    images, labels = (
        np.concatenate(list(idx.read_chunks(x))) for x in sorted(REAL_DATA.glob("mnist/train*"))
    )
    x, y = (
        images[: DIGITS + 1000].reshape(-1, 784) / np.float32(255),
        labels[: DIGITS + 1000].astype(np.int64),
    )
    if config.data.flips:
        y[FLIPPED] = (y[FLIPPED] + 1 + rng.randint(rng.key(1), 9, FLIPPED.shape).numpy()) % 10
    parts = {"train": slice(DIGITS), "val": slice(DIGITS, None)}
    return Data({name: ArraySource(x=x[rows], y=y[rows]) for name, rows in parts.items()})


def _build(config, spec=None):
    def each(model, batch):
        return losses.cross_entropy(model(batch["x"]), batch["y"])

    return Task(
        lambda: nn.Sequential(
            nn.Linear(784, 128), getattr(nn, config.model.activation)(), nn.Linear(128, 10)
        ),
        lambda model, batch, _: {"loss": metrics.weighted(each(model, batch), batch["weight"])},
        optim.sgd(config.optim.lr, optim.schedules.cosine(config.train.epochs, "epoch"), momentum=0.9),
        Recipe.from_config(config, DIGITS),
        lambda key, size: {"x": rng.uniform(key, (size, 784)), "y": rng.randint(key, 10, (size,))},
        example_loss=each,
    )


PERCEPTRON = Project("perceptron", None, _defaults, _load, _build)
PROJECTS = {"perceptron": PERCEPTRON, "classification": CLASSIFICATION}


def _command(name, folder, *arguments):
    """Its seconds, and the process's peak memory."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as log:
        codes = []
        took = seconds(lambda: codes.append(run(PROJECTS[name], [f"--workdir={folder}", *arguments])))
    assert codes == [0], log.getvalue()
    return took, peak_mb(CPU)


def _similarities(name, folder):
    """Each example's gradient times the target's, at the last weights, signed as the scores are."""
    replay = Replay(
        resolve(PROJECTS[name], flags.parse(PROJECTS[name], [f"--workdir={folder}", "--mode=replay"]))
    )
    state = replay.latest_state(replay.last_step)
    wanted = target_of(replay, "").gradient(state)
    per_example = make_per_example_fn(replay.task)
    products = [
        sum(x.flatten(1) @ wanted[f"params/{key}"].flatten() for key, x in grads.items())
        for batch in evaluation_batches(replay.data.splits["train"], 256)
        for _, grads in per_example(state, batch)
    ]
    return -torch.cat(products).numpy()


def _against_retraining(case, name, settings, target=None):
    with tempfile.TemporaryDirectory() as folder:
        command = functools.partial(in_new_process, _command, name, folder)
        (training, _), (attributing, _) = command(*settings), command("--mode=attribute")
        note = f"{attributing:.0f} s against {training:.0f}"
        yield Row(case, "time / the run's", [attributing / training], 6, note=note)
        similar = in_new_process(_similarities, name, folder)
        for size in (1, len(similar) // 100):
            command("--mode=attribute", f"--retrain={RETRAININGS}", f"--leave_out={size}")
            check = json.loads(Path(folder, "attribution.json").read_text())["check"]
            baseline = spearmanr(
                [similar[rows].sum() for rows in check["left_out"]], check["actual"]
            ).statistic
            note = f"gradient similarity: {baseline:.2f}"
            figure = f"rank correlation, leaving out {size}"
            yield Row("", figure, [check["rank_correlation"]], at_least=target, note=note)


def _share_found(path):
    first = [json.loads(line)["index"] for line in path.read_text().splitlines()[: 2 * len(FLIPPED)]]
    return 100 * np.isin(FLIPPED, first).mean()


def attribution(options):
    if not (REAL_DATA / "mnist").exists():
        print(f"Left out attribution: there is no {REAL_DATA / 'mnist'}.", file=sys.stderr)
        return
    yield from _against_retraining("GELU perceptron", "perceptron", [], 0.9)
    yield from _against_retraining("ReLU perceptron", "perceptron", ["--config.model.activation=ReLU"])
    peaks = []
    for epochs in (10, 100):
        with tempfile.TemporaryDirectory() as folder:
            command = functools.partial(in_new_process, _command, "perceptron", folder)
            training, _ = command("--config.data.flips", f"--config.train.epochs={epochs}")
            attributing, peak = command("--mode=attribute")
            peaks.append(peak)
            command("--mode=audit")
            fit = runs.load(folder, PERCEPTRON).module(torch.from_numpy(_columns()["x"][FLIPPED])).argmax(1)
            memorised = 100 * (fit.numpy() == _columns()["y"][FLIPPED]).mean()
            ours, audits = (_share_found(Path(folder, f"{x}.jsonl")) for x in ("attribution", "audit"))
            case = f"5% of labels flipped, {epochs} epochs, {memorised:.0f}% of them memorised"
            yield Row(case, "% of them in the top tenth", [ours], note=f"the audit: {audits:.0f}")
            yield Row("", "time / the run's", [attributing / training], 6, note=f"{attributing:.0f} s")
    note = "{1:.0f} MiB against {0:.0f}".format(*peaks)
    yield Row("Ten times the steps", "peak memory, as a factor", [peaks[1] / peaks[0]], 1.05, note=note)


@functools.cache
def _columns():
    config = _defaults()
    config.data.flips = True
    return _load(config).splits["train"].columns


def probe_attribution(options):
    """It downloads DINOv2."""
    settings = [
        "--config=probe",
        f"--config.data.root={REAL_DATA / 'cifar10_jpeg'}",
        "--config.data.limit=500",
    ]
    settings += ["--config.data.image_size=112", "--config.train.epochs=10"]
    with tempfile.TemporaryDirectory() as folder:
        # This fills the cache of features, which is then in neither time.
        in_new_process(_command, "classification", folder, *settings, "--config.train.stop_at_step=1")
    yield from _against_retraining("DINOv2 probe", "classification", settings)
