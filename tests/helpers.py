"""A toy task and small utilities that tests share."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from core import losses, metrics, optim, rng, tree
from core.data import ArraySource, Data
from core.nn import Block, DropPath
from core.task import Recipe, Task


class ToyBlock(Block):
    def __init__(self, norm, dropout, drop_path):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)
        self.norm = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.drop = nn.Sequential(nn.Dropout(dropout), DropPath(drop_path))

    def forward(self, x):
        return x + self.drop(self.norm(self.linear(x)).tanh())


class ToyNet(nn.Module):
    def __init__(self, norm=False, dropout=0.0, drop_path=0.0):
        super().__init__()
        self.stem = nn.Linear(4, 8)
        self.blocks = nn.Sequential(*(ToyBlock(norm, dropout, drop_path) for _ in range(2)))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def toy_loss(model, batch, context):
    return {"loss": metrics.weighted(losses.cross_entropy(model(batch["x"]), batch["y"]), batch["weight"])}


def toy_task(*, norm=False, dropout=0.0, drop_path=0.0, optimizer=None, **changes):
    """Three-way classification of four features. `changes` are fields of the recipe or of the task."""
    names = {field.name for field in dataclasses.fields(Recipe)}
    recipe = {"examples": 22, "epochs": 2, "batch_size": 4} | {k: v for k, v in changes.items() if k in names}
    fields = {
        "model": lambda: ToyNet(norm, dropout, drop_path),
        "loss": toy_loss,
        "optimizer": optimizer or optim.sgd(0.1, momentum=0.9),
        "recipe": Recipe(**recipe),
        "example": lambda key, size: {"x": rng.normal(key, (size, 4)), "y": rng.randint(key, 3, (size,))},
        "evaluate": lambda runner, data, split: runner.means(
            lambda m, b: toy_loss(m, b, None), data.splits[split]
        ),
    }
    return Task(**fields | {k: v for k, v in changes.items() if k not in names})


def toy_data(**sizes):
    generator = np.random.default_rng(0)
    features = {
        name: generator.normal(size=(n, 4)).astype(np.float32) for name, n in ({"train": 22} | sizes).items()
    }
    return Data({name: ArraySource(x=x, y=x[:, :3].argmax(1)) for name, x in features.items()})


def double(nested):
    return tree.map_leaves(lambda x: x.double() if x.is_floating_point() else x, nested)


def vector(params):
    return torch.cat([x.flatten() for x in params.values()])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def read_json(path):
    return json.loads(path.read_text())


def snapshot(folder):
    """Every file's content, apart from the lock's."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def write_image_folder(root, splits=("train", "test"), classes=("blue", "green", "red"), count=6):
    """Synthetic noisy colour swatches of several sizes, a folder for each colour."""
    generator = np.random.default_rng(0)
    for split in splits:
        for name in classes:
            folder = root / split / name
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 90, (20 + 3 * number, 30 - number, 3), dtype=np.uint8)
                pixels[:, :, ("red", "green", "blue").index(name)] += 160
                Image.fromarray(pixels).save(folder / f"{number}.png")
    return root


def quick_first(first, *others):
    """Values for `parametrize`, of which all but the first are `thorough`."""
    return [first, *(pytest.param(other, marks=pytest.mark.thorough) for other in others)]
