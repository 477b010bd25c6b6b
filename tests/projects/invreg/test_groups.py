"""Known groups, saved partitions, and the published recipes."""

import numpy as np
import pytest
import torch

from core import runs
from core.config import extended
from core.errors import UserError
from core.train import init_state, make_train_step
from projects.invreg import data, groups, invariance
from projects.invreg.configs import ms1mv2_r50, ms1mv2_r100, smoke
from projects.invreg.main import PROJECT
from projects.invreg.task import build
from tests.projects.invreg.test_layouts import config_for, people
from tests.runs import final_state


def first_partitions(config):
    """The environment of each identity [P, C] in the partitions that are active at the first step."""
    extras = init_state(build(config, data.load(config).spec), seed=0)["extras"]
    return extras["partitions"][extras["active"]].argmax(2).tolist()


def test_agreement_by_hand():
    known = np.array([0, 0, 0, 1, 1, 1])
    assert groups.agreement(1 - known, known) == (100, 1)
    # Of 15 pairs, 6 share a group, 7 an environment and 4 both: (4 − 2.8) / (6.5 − 2.8).
    assert groups.agreement(np.array([1, 1, 0, 0, 0, 0]), known) == pytest.approx((500 / 6, 1.2 / 3.7))


def test_groups_come_from_folders_or_a_table(tmp_path):
    root = people(tmp_path / "faces", ["east/ann", "east/cy", "west/bo", "west/di"], images=4)
    (root / "groups.csv").write_text("identity,group\nann,x\nbo,x\ncy,y\ndi,z\n")
    for source, expected in (("folders", [0, 0, 1, 1]), ("groups.csv", [0, 1, 0, 2])):
        config = extended(config_for(root, label_level=2, groups=source), partition={"use_groups": True})
        assert first_partitions(config) == [expected]
    (root / "groups.csv").write_text("identity,group\nann,x\nbo,y\n")
    with pytest.raises(UserError, match="no group for the identities east/cy, west/di"):
        data.load(config)


def test_the_penalty_of_known_groups_is_the_variance_of_their_mean_losses():
    config = extended(
        smoke.get_config(), partition={"use_groups": True, "at_epochs": ()}, penalty={"type": "var"}
    )
    task = build(config, data.load(config).spec)
    state = init_state(task, seed=0)
    losses = torch.tensor([1.0, 3.0, 8.0])
    scores = invariance.Scores(**dict.fromkeys(invariance.Scores._fields, losses))
    # The synthetic minority is identities 8 and 9, so the means are 2 and 8.
    assert invariance.penalty(config, scores, torch.tensor([0, 7, 9]), torch.ones(3), state["extras"]) == 18
    assert make_train_step(task)(state, task.example_batch(seed=0))[1]["penalty"] > 0


def test_a_run_starts_from_saved_partitions_and_each_stage_has_its_own_size(tmp_path):
    logits = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    np.save(saved := tmp_path / "final_partition.npy", logits)
    options = {"initial": (str(saved),), "environments_each": (2, 3)}
    runs.train(PROJECT, extended(smoke.get_config(), partition=options), tmp_path / "run")
    partitions = final_state(tmp_path / "run")["extras/partitions"]
    assert partitions[0].argmax(1).tolist() == logits.argmax(1).tolist()
    assert (partitions[1:].softmax(2) > 0).all(1).sum(1).tolist() == [2, 3]
    assert "agrees with the known groups" in (tmp_path / "run/log.txt").read_text()
    assert "adjusted Rand index" in (tmp_path / "run/report.html").read_text()

    second = extended(smoke.get_config(), partition={"initial": (str(tmp_path / "run"),)})
    assert first_partitions(second) == partitions.argmax(2).tolist()
    np.save(saved, logits[:9])
    with pytest.raises(UserError, match=r"\[9, 2\]\. For this data's 10 identities"):
        data.load(extended(smoke.get_config(), partition=options))


@pytest.mark.parametrize(("recipe", "network"), [(ms1mv2_r50, "r50"), (ms1mv2_r100, "r100")])
def test_the_published_recipes(recipe, network):
    config = recipe.get_config()
    assert (config.model.name, config.model.dropout, config.partition.at_epochs) == (
        network,
        0.4,
        (1, 11, 17),
    )
    assert config.augment.to_dict() == {"flip": 0.5, "warp": 0, "color_jitter": 0, "erase": 0}
    assert (config.head.margin_type, config.head.scale, config.head.margin) == ("arcface", 64, 0.4)
    published = build(config).recipe
    assert (published.steps_per_epoch, published.epochs, published.clip_norm) == (5_822_653 // 512, 21, 5)

    # The optimiser is the same for a small network.
    small = extended(config, model={"name": "small"}, data={"image_size": 16})
    task = build(small, {"identities": 4})
    state = init_state(task, seed=0)
    moved = set(state["opt"]["momentum"]["velocity"])
    assert set(state["params"]) - moved <= {"backbone.features.weight"}
    assert "backbone.features.weight" not in moved
    assert (config.optim.momentum, config.optim.weight_decay) == (0.9, 5e-4)
    step = make_train_step(task)
    for done, rate in ((0, 0.1), (109_999, 0.1), (110_000, 0.01), (190_000, 1e-3), (220_000, 1e-4)):
        later = state | {"step": torch.tensor(done)}
        assert float(step(later, task.example_batch(seed=0, size=4))[1]["lr"]) == pytest.approx(rate)
