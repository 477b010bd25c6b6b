"""Known groups, saved partitions, and the number of environments of each stage."""

import numpy as np
import pytest
import torch

from core import runs
from core.config import extended
from core.errors import UserError
from core.train import init_state, make_train_step
from projects.invreg import data
from projects.invreg.configs import smoke
from projects.invreg.losses.invariance import Penalty
from projects.invreg.main import PROJECT
from projects.invreg.model.head import Scores
from projects.invreg.task import build
from projects.invreg.task.partitions import agreement
from tests.projects.invreg.synthetic_sets import config_for, write_people
from tests.runs import final_state


def first_partitions(config):
    """The environment of each identity [P, C] in the partitions that are active at the first step."""
    extras = build(config, data.load(config).spec).extras(None)
    return extras["partitions"][extras["active"]].argmax(2).tolist()


def starting_from(path, config=None):
    return extended(config or smoke.get_config(), partition={"initial": (str(path),)})


def test_agreement_by_hand():
    known = np.array([0, 0, 0, 1, 1, 1])
    assert agreement(1 - known, known) == (100, 1)
    # Of 15 pairs, 6 share a group, 7 an environment and 4 both: (4 − 2.8) / (6.5 − 2.8).
    assert agreement(np.array([1, 1, 0, 0, 0, 0]), known) == pytest.approx((500 / 6, 1.2 / 3.7))
    # Only two of three environments can be matched with a group.
    assert agreement(np.array([0, 0, 1, 2, 2, 2]), known)[0] == pytest.approx(500 / 6)


def test_groups_come_from_folders_or_a_table(tmp_path):
    root = write_people(tmp_path / "faces", ["east/ann", "east/cy", "west/bo", "west/di"], images=4)
    (root / "groups.csv").write_text("identity,group\nann,x\nwest/bo,x\ncy,y\ndi,z\nstranger,a\n")
    for source, expected in (("folders", [0, 0, 1, 1]), ("groups.csv", [0, 1, 0, 2])):
        config = extended(config_for(root, label_level=2, groups=source), partition={"use_groups": True})
        assert first_partitions(config) == [expected]


@pytest.mark.parametrize(
    ("source", "rows", "message"),
    [
        ("groups.csv", "ann,x\n", "no group for the identities bo"),
        ("groups.csv", "ann,x\nbo,y\nann,y\n", "line 4, column group: ann is in another group"),
        ("groups.csv", "ann,x\nbo,x\n", "has 1 groups"),
        ("other.csv", "", "there is no other.csv"),
        ("folders", "", "data.label_level=2"),
        ("", "", "needs data.groups"),
    ],
)
def test_bad_groups(tmp_path, source, rows, message):
    write_people(tmp_path, ["ann", "bo"])
    (tmp_path / "groups.csv").write_text(f"identity,group\n{rows}")
    with pytest.raises(UserError, match=message):
        data.load(extended(config_for(tmp_path, groups=source), partition={"use_groups": True}))


def test_the_penalty_of_known_groups_is_the_variance_of_their_mean_losses():
    options = {"use_groups": True, "at_epochs": ()}
    config = extended(smoke.get_config(), partition=options, penalty={"type": "var"})
    task = build(config, data.load(config).spec)
    state = init_state(task, seed=0)
    scores = Scores(loss=torch.tensor([1.0, 3.0, 8.0]), slope=None, accuracy=None)
    # The synthetic minority is identities 8 and 9, so the means are 2 and 8.
    assert Penalty(**config.penalty)(scores, torch.tensor([0, 7, 9]), torch.ones(3), state["extras"]) == 18
    _, metrics = make_train_step(task)(state, task.example_batch(seed=0))
    assert metrics["penalty"] > 0


def test_a_run_starts_from_saved_partitions_and_each_stage_has_its_own_size(tmp_path):
    logits = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    saved = tmp_path / "final_partition.npy"
    np.save(saved, logits)
    config = extended(starting_from(saved), partition={"environments_each": (2, 3)}, train={"epochs": 3})
    run = tmp_path / "run"
    runs.train(PROJECT, config, run)
    partitions = final_state(run)["extras/partitions"]
    assert partitions[0].argmax(1).tolist() == logits.argmax(1).tolist()
    is_usable = (partitions[1:].softmax(2) > 0).all(1)
    assert is_usable.tolist() == [[True, True, False], [True, True, True]]
    assert "agrees with the known groups" in (run / "log.txt").read_text()
    assert "adjusted Rand index" in (run / "report.html").read_text()

    assert first_partitions(starting_from(run)) == partitions.argmax(2).tolist()
    as_many_others = write_people(tmp_path / "others", [f"p{person}" for person in range(10)], images=1)
    with pytest.raises(UserError, match="trained on other identities"):
        data.load(starting_from(run, config_for(as_many_others)))


def test_upstreams_output_folder_gives_its_partitions_in_the_order_of_their_epochs(tmp_path):
    by_epoch = {2: np.arange(10) % 2, 11: np.arange(10) % 3}
    for epoch, environments in by_epoch.items():
        folder = tmp_path / f"saved_feat/epoch_{epoch}"
        folder.mkdir(parents=True)
        np.save(folder / "final_partition.npy", np.eye(3, dtype=np.float32)[environments])
    np.testing.assert_array_equal(first_partitions(starting_from(tmp_path)), list(by_epoch.values()))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.eye(9, 2), r"\[9, 2\]\. For this data's 10 identities"),
        (np.eye(2, 10), r"\[2, 10\]\. For this data's 10 identities"),
        (np.full((10, 2), np.nan), "finite logits"),
        (np.linspace(0, 1, 10), "whole numbers"),
        (np.arange(10)[:, None] % 2, "into one environment"),
    ],
)
def test_bad_saved_partitions(tmp_path, array, message):
    np.save(tmp_path / "saved.npy", array)
    with pytest.raises(UserError, match=message):
        data.load(starting_from(tmp_path / "saved.npy"))
