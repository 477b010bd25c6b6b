"""Folds, weights, prediction and export, mostly through the command line."""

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
from tests.helpers import read_json
from tests.processes import run_command
from tests.projects.invreg.synthetic_sets import write_face, write_people
from tests.runs import final_state

PAIRS = "2 1\np0 1 2\np0 1 p1 1\np2 1 2\np2 1 p3 2\n"


@pytest.fixture
def faces(tmp_path):
    """Synthetic noise for four people, laid out as LFW is. Each one's ninth image has another shape."""
    root = tmp_path / "faces"
    names = ["p0", "p1", "p2", "p3"]
    write_people(root / "images", names, images=8)
    for seed, name in enumerate(names):
        write_face(root / f"images/{name}/{name}_0009.png", seed, shape=(40, 30))
    (root / "pairs.txt").write_text(PAIRS)
    return root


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
    assert "train and test share 4 people" in cli(PROJECT, *own, code=2).err
    log = cli(PROJECT, *own, "--config.data.train_folds=1", "--config.data.test_folds=2", "--workdir=run").err
    assert "18 train" in log
    assert "2 identities outside data.train_folds: p2, p3" in log
    assert read_json(tmp_path / "run/summary.json")["metrics"]["test/count"] == 2
    (faces / "images/p3/p3_0002.png").unlink()
    message = cli(PROJECT, "--workdir=run", "--mode=eval", code=2).err
    assert "line 5: there is no photograph 2 of p3" in message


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
            cosine = embeddings[line["first"]] @ embeddings[line["second"]]
            assert line["score"] == pytest.approx(cosine, abs=1e-5)

    cli(PROJECT, weights, "--mode=export", "--workdir=out")
    pixels = np.asarray(Image.open(lines[0]["input"]), np.float32).transpose(2, 0, 1)
    views = (np.stack([pixels, pixels[:, :, ::-1]]) - 127.5) / 127.5
    [exported] = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"data": views})
    summed = exported.sum(0)
    np.testing.assert_allclose(summed / np.linalg.norm(summed), lines[0]["embedding"], atol=1e-4)


def test_upstreams_files(cli, trained, tmp_path):
    ours = load_file(trained / "best.safetensors")
    backbone = {name.replace("backbone.", "module."): x for name, x in ours.items() if name != "head.kernel"}
    torch.save(backbone, tmp_path / "model_3.pt")
    checkpoint = {
        "state_dict_backbone": backbone,
        "state_dict_softmax_fc": {"kernel": ours["head.kernel"]},
        "state_lr_scheduler": {"milestones": collections.Counter([9])},
    }
    torch.save(checkpoint, tmp_path / "checkpoint_3.pt")
    expected = read_json(trained / "summary.json")["metrics"]
    for file, has_head in (("model_3.pt", False), ("checkpoint_3.pt", True)):
        flags = ("--config=smoke", f"--config.init.weights={file}")
        cli(PROJECT, *flags, "--mode=eval", "--workdir=scores")
        assert read_json(tmp_path / "scores/eval.json")["metrics"] == expected
        log = cli(PROJECT, *flags, "--config.train.stop_at_step=1").err
        assert ("Left as initialised: head.kernel" in log) != has_head
    assert "--config.model.name=small" in cli(PROJECT, *flags, "--config.model.name=r18", code=2).err


@pytest.mark.thorough
def test_lfw_has_the_documented_split(real_data):
    folder = real_data("lfw_aligned")
    for least, sizes in ((1, (4554, 2505)), (2, (2939, 890))):
        found = data.load(extended(lfw_small.get_config(), data={"root": str(folder), "min_images": least}))
        assert (found.spec["examples"], found.spec["identities"]) == sizes
    assert np.bincount(found.splits["test"].pairs["pairs"][1]).tolist() == [600, 600]


@pytest.mark.thorough
def test_recomputation_with_sync_bn_on_two_processes_changes_no_bit(tmp_path):
    for name, flags in (("plain", []), ("recomputed", ["--config.train.recompute"])):
        stop = "--config.train.stop_at_step=3"
        run_command(2, "invreg", "--config=smoke", stop, f"--workdir={tmp_path / name}", *flags)
    assert_identical(final_state(tmp_path / "recomputed"), final_state(tmp_path / "plain"))
