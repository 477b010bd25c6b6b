"""Sharded parameters and optimisers in a task that is not one of ours, and predicting on two processes."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from core import distributed, optim, tree
from core.distributed.shards import Cut, gather_on_main
from core.errors import InvalidArgument
from core.inference import Runner
from core.launch.config_files import load_config
from core.storage import tensor_files
from core.task import Average, Sharded
from core.testing import assert_identical
from core.train import fit, init_state
from core.train.initial import trainable_names
from core.train.layout import layout_of
from tests.core.test_runs import inputs_for
from tests.helpers import double, quick_first, toy_data, toy_task
from tests.processes import Ranks, command, results, run_command
from tests.projects.registry import PROJECTS

HIDDEN = optim.matching("blocks.*.linear.weight")
OPTIMIZERS = {
    "sgd": optim.sgd(0.1, momentum=0.9, weight_decay=0.1),
    "adamw": optim.adamw(0.01),
    "lion": optim.lion(0.01),
    "muon": optim.partition(
        {
            "a": (HIDDEN, optim.muon(0.02, dtype=torch.float64)),
            "b": (optim.other_than(HIDDEN), optim.adam(0.01)),
        }
    ),
}


class Wide(nn.Module):
    """Its seven hidden units may be divided among the processes."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 7)
        self.second = nn.Linear(7, 5, bias=False)
        self.last = nn.Linear(5, 3)

    def forward(self, x):
        if len(self.first.weight) == 7:
            return self.last(self.second(self.first(x).tanh()))
        summed = distributed.all_reduce(self.second(self.first(distributed.all_gather(x)).tanh()))
        return self.last(summed[distributed.own_rows(len(x), x.device)])


def trained(name):
    """The whole state after an epoch, in which one batch is not finite, and the optimiser's bytes here."""
    wide = {"model": Wide, "sharded": (Sharded("first.*", 0), Sharded("second.weight", 1))}
    task = toy_task(
        optimizer=OPTIMIZERS[name.removeprefix("wide ")],
        **wide if name.startswith("wide") else {},
        augment=lambda batch, context: batch | {"x": batch["x"] / (batch["index"] != 5)[:, None]},
        average=Average(0.5),
        clip_norm=0.3,
        epochs=1,
        shard_optimizer=True,
    )
    state = fit(task, double(init_state(task)), toy_data())
    leaves = tree.flatten(state)
    cuts = layout_of(task, trainable_names(task)).cuts(state)
    size = sum(x.nbytes for path, x in leaves.items() if path.startswith("opt/") and x.ndim)
    return leaves | {path: gather_on_main(leaves[path], cut) for path, cut in cuts.items()}, size


NAMES = [*OPTIMIZERS, "wide sgd", "wide adamw", "wide lion"]


def all_trained():
    return {name: trained(name) for name in NAMES}


@pytest.mark.parametrize("size", [2, 3])
def test_a_sharded_state_is_that_of_one_process(size):
    for name, (found, held) in results(size, all_trained)[0].items():
        expected, whole = trained(name)
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10)
        assert found["skipped"] == 1 and (held < 1.3 * whole / size or name == "muon")


def with_muon():
    task = toy_task(optimizer=OPTIMIZERS["muon"], sharded=(Sharded("blocks.0.*"),))
    with pytest.raises(InvalidArgument, match="needs whole tensors"):
        init_state(task)
    with pytest.raises(InvalidArgument, match="axis 1 cannot be divided"):
        init_state(toy_task(sharded=(Sharded("head.bias", 1),)))
    runner = Runner(task.model, init_state(toy_task()), 4)
    return runner.collect(
        lambda model, batch: {"y": batch["y"]}, toy_data().splits["train"], everywhere=False
    )


def test_what_cannot_be_sharded_is_refused_and_outputs_can_stay_on_rank_0():
    first, second = results(2, with_muon)
    assert first["y"].tolist() == toy_data().splits["train"].columns["y"].tolist() and second == {}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_file_is_read_in_pieces(tmp_path, monkeypatch, axis):
    tensors = {"x": torch.arange(77.0).view(11, 7), "one": torch.tensor(1), "none": torch.empty(0, 2)}
    tensor_files.write(tmp_path / "file", tensors, {})
    monkeypatch.setattr(tensor_files, "_VALUES_AT_ONCE", 15)
    found, _ = tensor_files.read(tmp_path / "file", {"x": Cut(axis, tensors["x"].shape[axis])})
    assert_identical({name: found[name] for name in tensors}, tensors)
    part = tensor_files.TensorFile(tmp_path / "file").read("x", axis, range(3, 6))
    assert torch.equal(part, tensors["x"].narrow(axis, 3, 3))


@pytest.mark.parametrize("name", quick_first(*(name for name in PROJECTS if name != "colored_mnist")))
def test_each_project_trains_with_a_sharded_optimiser_and_predicts_on_two_processes(cli, tmp_path, name):
    flags = ("--config.train.shard_optimizer", "--config.train.stop_at_step=2", "--config.eval.batch_size=2")
    run_command(2, name, "--config=smoke", *flags, f"--workdir={tmp_path / 'run'}")
    assert len(list(tmp_path.glob("run/checkpoints/parts-*/*"))) == 2
    folder, _ = inputs_for(name, load_config(PROJECTS[name], "smoke"), tmp_path / "inputs")
    flags = [f"--workdir={tmp_path / 'run'}", "--mode=predict", f"--input={folder}"]
    flags += ["--text=red", "--pictures="] * (name == "simrec")
    expected = cli(PROJECTS[name], *flags, "--output=one.npy").lines
    with Ranks(2, command, name, *flags, f"--output={tmp_path / 'two.npy'}") as ranks:
        ranks.succeed()
        printed = [
            [json.loads(x) for x in ranks.output(rank).splitlines() if x[:1] == "{"] for rank in (0, 1)
        ]
    assert printed == [expected, []] and len(expected) == 3
    assert np.array_equal(np.load(tmp_path / "two.npy"), np.load(tmp_path / "one.npy"))
