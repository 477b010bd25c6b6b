"""The data's noise, and the steps against the paper's loop in plain torch."""

import gzip
import struct

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from core.errors import UserError
from core.launch.config_files import load_config
from core.model import materialize
from core.task import Task
from core.train import init_state, make_train_step
from projects.colored_mnist.main import PROJECT
from tests.helpers import double


def write_idx(path, array):
    path.write_bytes(
        gzip.compress(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())
    )


def test_labels_and_colours_have_the_papers_noise(tmp_path):
    digits = (np.arange(24_000) % 10).astype(np.uint8)
    images = np.zeros((24_000, 28, 28), np.uint8)
    # The second pixel is in a row that is left out.
    images[:, 2, 4] = 1 + digits
    images[:, 3, 4] = 99
    write_idx(tmp_path / "train-images-idx3-ubyte.gz", images)
    write_idx(tmp_path / "train-labels.idx1-ubyte", digits)
    config = load_config(PROJECT, "irm")
    config.data.root = str(tmp_path)
    with pytest.raises(UserError, match=r"not MNIST's.*data.any_digits"):
        PROJECT.load_data(config, None)
    config.data.any_digits = True
    splits = PROJECT.load_data(config, None).splits
    for split, number, size, noise in (
        ("train", 0, 10_000, 0.2),
        ("train", 1, 10_000, 0.1),
        ("test", 2, 4000, 0.9),
    ):
        columns = splits[split].columns
        image, label = (columns[name][columns["environment"] == number] for name in ("image", "label"))
        assert image.shape == (size, 2, 14, 14) and np.count_nonzero(image) == size
        assert np.mean(label != (image.sum((1, 2, 3)) - 1 < 5)) == pytest.approx(0.25, abs=0.02)
        assert np.mean(label != image[:, 1].any((1, 2))) == pytest.approx(noise, abs=0.015)


@pytest.mark.parametrize("name", ["irm", "vrex", "erm", "oracle"])
def test_the_steps_are_those_of_the_papers_loop(name):
    config = load_config(PROJECT, name)
    config.loss.delay = min(2, config.loss.delay)
    task = PROJECT.build(config, None)
    state = double(init_state(task))
    batch = task.example_batch(size=16)
    model = materialize(task.model, init_state(task)).double()
    optimizer = torch.optim.Adam(model.parameters(), config.optim.lr)
    step = make_train_step(task)
    for number in range(4):
        risks = []
        slopes = []
        for rows in (slice(0, None, 2), slice(1, None, 2)):
            scale = torch.ones((), dtype=torch.float64, requires_grad=True)
            risks.append(cross_entropy(model(batch["image"][rows]) * scale, batch["label"][rows].double()))
            slopes.append(torch.autograd.grad(risks[-1], scale, create_graph=True)[0])
        penalty = torch.stack(risks).var() if name == "vrex" else torch.stack(slopes).square().mean()
        weight = config.loss.weight if number >= config.loss.delay else 1
        decay = config.loss.l2 * sum(param.norm() ** 2 for param in model.parameters())
        optimizer.zero_grad()
        ((torch.stack(risks).mean() + decay + weight * penalty) / max(1, weight)).backward()
        optimizer.step()
        state, _ = step(state, batch)
    torch.testing.assert_close(state["params"], dict(model.state_dict()), rtol=1e-7, atol=1e-9)


def test_a_folder_without_mnist(cli):
    assert "train-images-idx3-ubyte" in cli(PROJECT, "--config=irm", "--config.data.root=.", code=2).err


def test_a_penalty_refuses_accumulation_unless_a_stored_run_began_with_it(cli, monkeypatch):
    flags = ["--config=smoke", "--config.train.accumulate=2", "--workdir=run"]
    assert "train.accumulate=1" in cli(PROJECT, *flags, code=2).err
    with monkeypatch.context() as patch:
        patch.setattr("projects.colored_mnist.task.Task", lambda **x: Task(**x | {"whole_batches": False}))
        cli(PROJECT, *flags, "--config.train.stop_at_step=2")
    assert "Finished" in cli(PROJECT, *flags).out
