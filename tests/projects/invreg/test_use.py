"""Data, verification, weights, prediction and export, mostly through the command line."""

import collections

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from core.config import extended
from core.testing import assert_identical
from projects.invreg import data
from projects.invreg.configs import lfw_small
from projects.invreg.main import PROJECT
from projects.invreg.verification import Trials, score_groups
from tests.helpers import read_json
from tests.processes import run_command
from tests.runs import final_state

PAIRS = "2 1\np0 1 2\np0 1 p1 1\np2 1 2\np2 1 p3 2\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    run_command(1, "invreg", "--config=smoke", f"--workdir={workdir}")
    return workdir


@pytest.fixture
def faces(tmp_path):
    """Synthetic noise for four people, laid out as LFW is."""
    draws = np.random.default_rng(0)
    for person in range(4):
        (folder := tmp_path / f"faces/images/p{person}").mkdir(parents=True)
        for number in range(1, 10):
            size = (16, 16) if number < 9 else (40, 30)
            Image.fromarray(draws.integers(0, 256, (*size, 3), np.uint8)).save(
                folder / f"p{person}_{number:04d}.png"
            )
    (tmp_path / "faces/pairs.txt").write_text(PAIRS)
    return tmp_path / "faces"


def test_groups_by_hand():
    same = np.arange(40) % 2 == 0
    easy, hard = np.where(same, 0.5, 2.0), np.where(same, 1.2, np.where(np.arange(40) % 4 == 1, 0.9, 2.0))
    scores = score_groups({"easy": Trials(easy, same), "hard": Trials(hard, same)}, far=0.1)
    assert (scores["easy/accuracy"], scores["hard/accuracy"], scores["count"]) == (100, 75, 80)
    assert (scores["accuracy"], scores["accuracy_worst"]) == (87.5, 75)
    assert scores["accuracy_spread"] == pytest.approx(25 / 2**0.5)
    # A quarter of all impostors lie at 0.9, so the shared threshold is just past it.
    assert scores["shared_threshold"] == pytest.approx(0.9004)
    rates = [scores[f"{group}/shared_{kind}"] for group in ("easy", "hard") for kind in ("far", "frr")]
    assert rates == [0, 0, 50, 100]


def test_a_list_sorted_by_kind_scores_as_an_alternating_one_does():
    same = np.arange(200) % 2 == 0
    distances = np.random.default_rng(0).normal(2 - 0.2 * same, 0.3)
    order = np.argsort(same, kind="stable")
    scores = [score_groups({"": Trials(distances[rows], same[rows])}, 0.1) for rows in (order, slice(None))]
    assert scores[0] == scores[1]


def test_identity_folders_and_folds(cli, faces, tmp_path):
    own = (
        "--config=smoke",
        f"--config.data.root={faces}",
        "--config.data.val_pairs=",
        "--config.train.epochs=2",
    )
    message = cli(PROJECT, *own, code=2).err
    assert "no synthetic_majority" in message and "Pair files there: pairs" in message
    own += ("--config.data.test_pairs=pairs",)
    assert "4 people of the test pairs are trained on" in cli(PROJECT, *own).err
    log = cli(PROJECT, *own, "--config.data.train_folds=1", "--config.data.test_folds=2", "--workdir=run").err
    assert "18 train" in log and "Warning" not in log
    assert read_json(tmp_path / "run/summary.json")["metrics"]["test/count"] == 2
    (faces / "images/p3/p3_0002.png").unlink()
    assert (
        "line 5: there is no photograph 2 of p3" in cli(PROJECT, "--workdir=run", "--mode=eval", code=2).err
    )


def test_predictions_pair_scores_and_the_export_agree(cli, trained, faces, tmp_path):
    weights = f"--config.init.weights={trained}"
    lines = cli(PROJECT, weights, "--mode=predict", f"--input={faces}").lines
    embeddings = {line["input"]: np.array(line["embedding"]) for line in lines}
    assert len(embeddings) == 36
    (faces / "mine.csv").write_text("a,b\nimages\\p0\\p0_0009.png,images/p1/p1_0001.png\n")
    for file, truths in (("pairs.txt", [True, False] * 2), ("mine.csv", [None])):
        scored = cli(PROJECT, weights, "--mode=predict", f"--pairs={faces / file}").lines
        assert [line.get("same") for line in scored] == truths
        for line in scored:
            assert line["score"] == pytest.approx(
                embeddings[line["first"]] @ embeddings[line["second"]], abs=1e-5
            )

    cli(PROJECT, weights, "--mode=export", "--workdir=out")
    pixels = np.asarray(Image.open(lines[0]["input"]), np.float32).transpose(2, 0, 1)
    views = (np.stack([pixels, pixels[:, :, ::-1]]) - 127.5) / 127.5
    summed = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"data": views})[0].sum(0)
    np.testing.assert_allclose(summed / np.linalg.norm(summed), lines[0]["embedding"], atol=1e-4)


def test_upstreams_files(cli, trained, tmp_path):
    ours = load_file(trained / "best.safetensors")
    backbone = {name.replace("backbone.", "module."): x for name, x in ours.items() if name != "head.kernel"}
    torch.save(backbone, tmp_path / "model_3.pt")
    checkpoint = {"state_dict_backbone": backbone, "state_dict_softmax_fc": {"kernel": ours["head.kernel"]}}
    torch.save(
        checkpoint | {"state_lr_scheduler": {"milestones": collections.Counter([9])}},
        tmp_path / "checkpoint_3.pt",
    )
    expected = read_json(trained / "summary.json")["metrics"]
    for file, whole in (("model_3.pt", False), ("checkpoint_3.pt", True)):
        flags = ("--config=smoke", f"--config.init.weights={file}")
        cli(PROJECT, *flags, "--mode=eval", "--workdir=scores")
        assert read_json(tmp_path / "scores/eval.json")["metrics"] == expected
        log = cli(PROJECT, *flags, "--config.train.stop_at_step=1").err
        assert ("Left as initialised: head.kernel" in log) != whole
    assert "--config.model.name=small" in cli(PROJECT, *flags, "--config.model.name=r18", code=2).err


def test_lfw_has_the_documented_split(real_data):
    folder = real_data("lfw_aligned")
    for least, sizes in ((1, (4554, 2505)), (2, (2939, 890))):
        found = data.load(extended(lfw_small.get_config(), data={"root": str(folder), "min_images": least}))
        assert (found.spec["examples"], found.spec["identities"]) == sizes
    assert np.bincount(found.splits["test"].groups["pairs"][1]).tolist() == [600, 600]


def test_recomputation_with_sync_bn_on_two_processes_changes_no_bit(tmp_path):
    for name, flags in (("plain", []), ("recomputed", ["--config.train.recompute"])):
        stop = "--config.train.stop_at_step=3"
        run_command(2, "invreg", "--config=smoke", stop, f"--workdir={tmp_path / name}", *flags)
    assert_identical(final_state(tmp_path / "recomputed"), final_state(tmp_path / "plain"))
