import dataclasses
import json

import numpy as np
import pytest

from core.data import Data
from projects.classification.main import PROJECT
from tests.helpers import write_image_folder


def entries(workdir):
    return [json.loads(line) for line in (workdir / "audit.jsonl").read_text().splitlines()]


@pytest.mark.thorough
def test_flipped_digit_labels_come_first(cli, tmp_path):
    draws = np.random.default_rng(0)
    flipped = draws.choice(1438, 72, replace=False)
    shifts = draws.integers(1, 10, 72)

    def load(config, spec):
        data = PROJECT.load_data(config, spec)
        labels = np.array(data.splits["train"].labels)
        labels[flipped] = (labels[flipped] + shifts) % 10
        return Data(
            data.splits | {"train": dataclasses.replace(data.splits["train"], labels=labels)}, data.spec
        )

    noisy = dataclasses.replace(PROJECT, load_data=load)
    cli(noisy, "--config=digits_mlp", "--config.data.holdout=0", "--workdir=.")
    cli(noisy, "--workdir=.", "--mode=audit")
    order = [entry["index"] for entry in entries(tmp_path)]
    assert sorted(order) == list(range(1438))
    assert np.isin(flipped, order[:143]).mean() >= 0.9


def test_a_misfiled_image_is_named_and_shown(cli, tmp_path):
    root = write_image_folder(tmp_path / "data", count=12)
    wrong = root / "train/blue/red.png"
    (root / "train/red/3.png").rename(wrong)
    flags = (
        "--config.model.name=mlp",
        "--config.model.hidden_channels=4",
        "--config.data.workers=0",
        "--config.train.epochs=8",
    )
    cli(
        PROJECT,
        "--config=folder",
        "--config.data.root=data",
        *flags,
        "--config.optim.lr=0.001",
        "--workdir=run",
    )
    assert str(wrong) in cli(PROJECT, "--workdir=run", "--mode=audit").out.splitlines()[0]
    assert entries(tmp_path / "run")[0]["input"] == str(wrong)
    assert str(wrong) in (tmp_path / "run/report.html").read_text().partition("<h2>Audit")[2]
    for split in ("train", "test"):
        (root / split / "blue").rename(root / split / "teal")
    assert "classes differ" in cli(PROJECT, "--workdir=run", "--mode=audit", code=2).err
