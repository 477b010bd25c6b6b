"""A million identities, a divided optimiser, and data in shards."""

import functools
import io
import statistics
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from core import distributed, runs, tree
from core.data import Data
from core.data.cache import mapped
from core.launch.loading import training_data
from core.reporting.machine import peak_mb, reset_peak
from core.train import fit, init_state, make_train_step
from projects.invreg import configs
from projects.invreg.task import partitions
from tests.benchmarks.loops import REAL_DATA
from tests.benchmarks.measuring import CPU, Row, in_new_process, in_turns, ratios, resolve
from tests.processes import results
from tests.projects.registry import PROJECTS

IDENTITIES = 1_000_000
WIDTH = 256
BATCH = 64
MIB = 2**20


def head_bytes(identities, processes, rate, batch, width=512):
    """The formula of docs/scale.md: a process's peak for the head, in float32 under SGD with momentum."""
    own = identities / processes
    if rate == 1:
        return 4 * (3 * width * own + 4 * batch * own)
    return 4 * (2 * width * own + 3 * width * rate * own + 4 * batch * rate * own) + 24 * identities


def _task(*settings):
    """InvReg with a backbone so small that the head is all of the cost."""
    settings = (f"model.embedding_size={WIDTH}", f"train.batch_size={BATCH}", "penalty.weight=0", *settings)
    job = resolve("invreg", ["--config=smoke", *(f"--config.{setting}" for setting in settings)])
    return job.project.build(job.config, {"identities": IDENTITIES, "examples": 20 * IDENTITIES})


def _stepper(task):
    """A function that takes the next step, as the loop does."""
    step = make_train_step(task, donate=True)
    states = [init_state(task)]
    rows = distributed.own_rows(BATCH // distributed.world_size(), CPU)
    batch = {name: x[rows] for name, x in task.example_batch(size=BATCH).items()}
    return lambda: states.append(step(states.pop(), batch)[0])


def _peak(*settings):
    """MiB: this process's peak over building the state and three steps, and what it held before."""
    task = _task(*settings)
    reset_peak(CPU)
    before = peak_mb(CPU)
    step = _stepper(task)
    for _ in range(3):
        step()
    return peak_mb(CPU), before


def sharding(options):
    whole = max(results(2, _peak))[0]
    for rate in (1.0, 0.1):
        peak, before = max(results(2, _peak, "head.sharded=true", f"head.sample_rate={rate}"))
        case = f"{IDENTITIES:,} identities of width {WIDTH}, batch {BATCH}, 2 processes, rate {rate:g}"
        note = f"{peak:.0f} MiB against {whole:.0f}"
        yield Row(case, "a process's peak, sharded / whole", [peak / whole], 0.6, note=note)
        predicted = head_bytes(IDENTITIES, 2, rate, BATCH, WIDTH) / MIB
        note = f"{peak - before:.0f} MiB against {predicted:.0f}"
        yield Row("", "its growth / the formula's", [(peak - before) / predicted], 1.15, note=note)


def _sampled_steps():
    return in_turns(_stepper(_task()), _stepper(_task("head.sample_rate=0.1")), rounds=7)


def sampling(options):
    whole, sampled = in_new_process(_sampled_steps)
    note = f"{statistics.median(sampled):.2f} s against {statistics.median(whole):.2f}"
    case = "The same head's step with its update, 1 process"
    yield Row(case, "speed-up at rate 0.1", ratios(whole, sampled), at_least=5, note=note)


def _partition_memory(images, identities):
    """MiB of growth over ten steps of each task. The embeddings are a hole in a file."""
    config = configs.defaults()
    reset_peak(CPU)
    before = peak_mb(CPU)
    labels = np.arange(images) % identities
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(4 * 512 * images)
        sources = [partitions.Partners(mapped(file.name, "f4", (images, x)), labels) for x in (512, 128)]
        tasks = [
            partitions.projection_task(config, len(sources[0]), 2048),
            partitions.partition_task(config, (identities, 2), len(sources[1]), 2048),
        ]
        for task, source in zip(tasks, sources, strict=True):
            fit(task, init_state(task), Data({"train": source}), stop_at_step=10)
    return peak_mb(CPU) - before


def partition_memory(options):
    growth = in_new_process(_partition_memory, 42_000_000, 2_000_000)
    yield Row("Partition learning, 42 million images of 2 million identities", "MiB of a process", [growth])


def _lfw_accuracy(root, rate, seed):
    job = resolve("invreg", ["--config=lfw_small", f"--config.data.root={root}", f"--config.seed={seed}"])
    job.config.head.sample_rate = rate
    with tempfile.TemporaryDirectory() as workdir:
        return runs.train(PROJECTS["invreg"], job.config, workdir).metrics["test/accuracy"]


def sampled_accuracy(options):
    root = REAL_DATA / "lfw_aligned"
    if not root.exists():
        print(f"Left out the accuracy under sampling: there is no {root}.", file=sys.stderr)
        return
    half, full = (
        statistics.mean(in_new_process(_lfw_accuracy, root, rate, seed) for seed in range(options.runs))
        for rate in (0.5, 1.0)
    )
    note = f"{half:.1f} against {full:.1f}, as means over {options.runs} seeds"
    yield Row("`lfw_small`, rate 0.5 against 1", "points apart", [abs(half - full)], 1.5, note=note)


def _optimiser_bytes(project, config, divided):
    job = resolve(project, [f"--config={config}", f"--config.train.shard_optimizer={divided}"])
    state = init_state(job.project.build(job.config, None))
    return sum(x.untyped_storage().nbytes() for x in tree.flatten(state["opt"]).values())


def divided_optimizer(options):
    for case in (("classification", "imagenet_resnet50"), ("parallelformer", "ntu60_finetune")):
        divided, whole = (max(results(2, _optimiser_bytes, *case, flag)) for flag in (True, False))
        note = f"{divided / MIB:.0f} MiB against {whole / MIB:.0f}"
        figure = "optimiser state, divided / whole"
        yield Row(f"`{case[1]}`, 2 processes", figure, [divided / whole], 0.55, note=note)


def _write_both_forms(folder, count=6000, in_a_shard=1000):
    """Synthetic JPEG files of a face crop's size, in class folders and as WebDataset shards."""
    noise = np.random.default_rng(0)
    (folder / "shards").mkdir()
    for number in range(count):
        image = Image.fromarray(noise.integers(256, size=(14, 14, 3), dtype=np.uint8)).resize((112, 112))
        path = folder / f"folders/{number % 100}/{number:06d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    for start in range(0, count, in_a_shard):
        with tarfile.open(folder / f"shards/{start:06d}.tar", "w") as shard:
            for number in range(start, start + in_a_shard):
                label = tarfile.TarInfo(f"{number:06d}.cls")
                text = str(number % 100).encode()
                label.size = len(text)
                shard.addfile(label, io.BytesIO(text))
                shard.add(folder / f"folders/{number % 100}/{number:06d}.jpg", f"{number:06d}.jpg")


def _reading_epochs():
    def epoch(source):
        for start in range(0, len(source), 100):
            source.read(order[start : start + 100], None)

    with tempfile.TemporaryDirectory() as temporary:
        _write_both_forms(Path(temporary))
        epochs = []
        for form in ("shards", "folders"):
            settings = (
                f"data.root={temporary}/{form}",
                f"data.cache_dir={temporary}/cache",
                "data.test_pairs=",
            )
            job = resolve("invreg", ["--config=folder", *(f"--config.{x}" for x in settings)])
            source = training_data(job)[0].splits["train"]
            epochs.append(functools.partial(epoch, source))
        order = np.random.default_rng(0).permutation(len(source))
        return in_turns(*epochs, rounds=7)


def shards(options):
    packed, loose = in_new_process(_reading_epochs)
    note = f"{statistics.median(packed):.2f} s against {statistics.median(loose):.2f}"
    case = "Reading and decoding an epoch of 6,000 synthetic JPEG files, with no model"
    yield Row(case, "time, tar shards / folders", ratios(packed, loose), 1.1, note=note)
