"""Where our own code is the cost: small steps, image files and sweeps, beside what one would use instead."""

import dataclasses
import importlib.util
import logging
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from core import losses, metrics, optim, rng
from core.data import ArraySource, Data, training_batches
from core.task import Recipe, Task
from core.train import fit, init_state
from tests.benchmarks.measuring import Row, in_new_process, in_turns, ratios, resolve, seconds
from tests.benchmarks.steps import pure_step

WIDTHS = (64, 128, 128, 10)
BATCH = 64
UPDATES = 200
# Each size of photograph, and the target.
PHOTOS = {"500 px": ((500, 375), 1.0), "1,600 px": ((1600, 1200), 1.5), "12 megapixels": ((4032, 3024), 2.5)}
FILES = 16


def _mlp():
    first, second, last = map(nn.Linear, WIDTHS, WIDTHS[1:])
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)


def _loss(model, batch, context=None):
    return {"loss": metrics.weighted(losses.cross_entropy(model(batch["x"]), batch["y"]), batch["weight"])}


def _rows(key, size):
    return {"x": rng.normal(key, (size, WIDTHS[0])), "y": rng.randint(key, WIDTHS[-1], (size,))}


def _plain(batches, loss=lambda model, x, y: nn.functional.cross_entropy(model(x), y)):
    model = _mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def run():
        for x, y in batches:
            optimizer.zero_grad()
            loss(model, x, y).backward()
            optimizer.step()

    return run


def _ours(task):
    step = pure_step(task)
    return lambda: [step() for _ in range(UPDATES)]


def _lightning(loader):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = _mlp()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)

    logging.disable(logging.WARNING)
    return lambda: lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Module(), loader)


def _jax(x, y):
    import jax
    import optax

    def loss(layers, x, y):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1][0] + layers[-1][1], y).mean()

    @jax.jit
    def step(layers, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(layers, x, y), state, layers)
        return optax.apply_updates(layers, updates), state

    optimizer = optax.adamw(1e-3)
    layers = [(each.weight.detach().numpy().T, each.bias.detach().numpy()) for each in _mlp()[::2]]
    batch = jax.device_put((x.numpy(), y.numpy()))

    def run():
        state = (layers, optimizer.init(layers))
        for _ in range(UPDATES):
            state = step(*state, *batch)
        jax.block_until_ready(state)

    return run


def _step_times():
    if hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    task = Task(_mlp, _loss, optim.adamw(1e-3), Recipe(BATCH * UPDATES, 1, BATCH), _rows)
    batch, (x, y) = task.example_batch(), _rows(rng.key(0), BATCH * UPDATES).values()
    repeated = [(batch["x"], batch["y"])] * UPDATES
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH, shuffle=True)
    data = Data({"train": ArraySource(x=x.numpy(), y=y.numpy())})
    cases = {
        "plain step": _plain(repeated),
        "plain step with our loss": _plain(repeated, lambda model, *_: _loss(model, batch)["loss"].mean()),
        "our step": _ours(task),
        "our compiled step": _ours(
            dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, compile=True))
        ),
        "plain loop": _plain(loader),
        "`fit`": lambda: fit(task, init_state(task), data),
    }
    if importlib.util.find_spec("optax"):
        cases["JAX's jitted step"] = _jax(*repeated[0])
    if importlib.util.find_spec("lightning"):
        cases["Lightning's loop"] = _lightning(loader)
    return dict(zip(cases, in_turns(*cases.values(), rounds=15), strict=True))


def small_steps(options):
    targets = {"our step": 1.5, "our compiled step": 1.0, "`fit`": 1.15}
    times = in_new_process(_step_times)
    for name in [name for name in times if name not in ("plain step", "plain loop")]:
        baseline = "plain step" if "step" in name else "plain loop"
        ours, theirs = (1e6 * statistics.median(times[x]) / UPDATES for x in (name, baseline))
        samples = ratios(times[name], times[baseline])
        note = f"{ours:.0f} µs against {theirs:.0f}"
        yield Row(f"Small MLP, {name}", f"time / {baseline}'s", samples, targets.get(name), note=note)


def _write_photo(file, size):
    """Synthetic noise at every scale, so that the file is about as large as a photograph's."""
    generator = np.random.default_rng(int(file.stem))
    pixels = 128.0
    for shrinking, strength in ((64, 60), (16, 30), (4, 14), (1, 5)):
        noise = generator.integers(256, size=(size[1] // shrinking, size[0] // shrinking, 3), dtype=np.uint8)
        pixels += (np.array(Image.fromarray(noise).resize(size), np.float32) / 128 - 1) * strength
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(file, quality=90)


def _pillow_crop(file):
    image = Image.open(file).convert("RGB")
    area = image.width * image.height * random.uniform(0.08, 1)
    ratio = (4 / 3) ** random.uniform(-1, 1)
    width = min(image.width, round(math.sqrt(area * ratio)))
    height = min(image.height, round(math.sqrt(area / ratio)))
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    crop = image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(crop))


def _image_times(size):
    with tempfile.TemporaryDirectory() as root:
        files = [Path(root, "data", "ab"[number % 2], f"{number}.jpg") for number in range(FILES)]
        for file in files:
            _write_photo(file, size)
        settings = [f"data.root={root}/data", f"data.cache_dir={root}", "data.image_size=224"]
        settings += ["augment.crop=1", "augment.min_area=0.08"]
        job = resolve("classification", ["--config=folder", *(f"--config.{x}" for x in settings)])
        source = job.project.load_data(job.config, None).splits["train"]
        seeds = iter(range(100))

        def ours():
            places = {"epoch": 0, "numbers": range(1), "batches_per_epoch": 1}
            list(training_batches(source, FILES, seed=next(seeds), **places))

        return in_turns(lambda: torch.stack(list(map(_pillow_crop, files))), ours, rounds=7)


def images(options):
    for name, (size, target) in PHOTOS.items():
        theirs, ours = in_new_process(_image_times, size)
        note = "{:.0f} images/s against {:.0f}".format(
            *(FILES / statistics.median(x) for x in (ours, theirs))
        )
        yield Row(
            f"JPEG to crop, {name}", "rate / Pillow's", ratios(theirs, ours), at_least=target, note=note
        )


def _sweep_seconds(*flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "projects.classification.main", "--config=digits_mlp"]
        command += ["--mode=sweep", f"--workdir={folder}", *flags]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def sweeps(options):
    seeds = f"--sweep=seed={','.join(map(str, range(16)))}"
    times = [_sweep_seconds(seeds, "--vmap=on") for _ in range(options.runs)]
    yield Row("Sixteen vmapped seeds of `digits_mlp`", "seconds", times)
    one, two = (_sweep_seconds(seeds, f"--parallel={count}") for count in (1, 2))
    yield Row(
        "The same with `--parallel=2`",
        "speed-up",
        [one / two],
        at_least=1.7,
        note=f"{two:.0f} s against {one:.0f}",
    )
