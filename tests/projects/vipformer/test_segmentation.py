"""Part segmentation: its scores, its data, and a run from pretraining to export."""

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score

from core import rng
from projects.vipformer.data import synthetic
from projects.vipformer.data.synthetic import CLASSES
from projects.vipformer.evaluate import parts
from projects.vipformer.losses import point_losses
from projects.vipformer.main import PROJECT
from tests.helpers import read_json
from tests.projects.vipformer.writers import balls_and_discs, write_hdf5
from tests.reference.golden import Golden

SHAPENETPART = ("--config=smoke_parts", "--config.data.dataset=shapenetpart", "--config.data.root=set")


def write_shapenetpart(root, test_parts=(12, 47)):
    """Chairs, category 4 with the parts 12 to 15, and tables, category 15 with 47 to 49."""
    for seed, split in enumerate(("train0", "val0", "test0")):
        clouds, is_table = balls_and_discs(8, 64, seed)
        first_parts = np.array(test_parts if split == "test0" else (12, 47))[is_table]
        write_hdf5(
            root / f"shapenet_part_seg_hdf5_data/ply_data_{split}.h5",
            data=clouds,
            label=np.array([4, 15], np.uint8)[is_table][:, None],
            pid=(first_parts[:, None] + (clouds[..., 0] > 0)).astype(np.uint8),
        )


def test_ious_by_hand_with_a_part_that_is_absent():
    mask = parts.part_mask([[0, 1, 2], [3, 4]])
    true = torch.tensor([[0, 0, 1, 1], [3, 3, 3, 4]])
    logits = torch.nn.functional.one_hot(torch.tensor([[0, 1, 1, 1], [3, 3, 3, 3]]), 5).float()
    logits[1, :, 0] = 9  # A part of another category is never chosen.
    predicted = parts.choose_parts(logits, mask)
    expected = [100 * (1 / 2 + 2 / 3 + 1) / 3, 100 * (3 / 4 + 0) / 2]
    assert parts.shape_ious(predicted, true, mask).tolist() == pytest.approx(expected)


def test_the_loss_is_torchs_smoothed_cross_entropy():
    logits = rng.normal(rng.key(0), (2, 7, 5))
    labels = rng.randint(rng.key(1), 5, (2, 7))
    expected = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(point_losses(logits, labels, 0.2), expected)


def test_from_pretraining_to_predictions_that_give_the_scores(cli, tmp_path):
    cli(PROJECT, "--config=smoke", "--config.train.stop_at_step=2", "--workdir=pretrained")
    flags = ("--config=smoke_parts", "--config.init.weights=pretrained", "--config.eval.points=64")
    cli(PROJECT, *flags, "--config.optim.lr=0", "--config.train.stop_at_step=1", "--workdir=start")
    pretrained = load_file(tmp_path / "pretrained/last.safetensors")
    started = load_file(tmp_path / "start/last.safetensors")
    assert torch.equal(started["point.context.0.weight"], pretrained["point.context.0.weight"])
    cli(PROJECT, *flags, "--config.optim.lr=0.02", "--workdir=run")

    with h5py.File(synthetic.folder(36, 64, cache_dir="", with_parts=True) / "ply_data_test0.h5") as file:
        clouds, categories, true_parts = (file[name][:] for name in ("data", "label", "pid"))
    categories = categories[:, 0].astype(np.int64)
    for number, (cloud, category) in enumerate(zip(clouds, categories, strict=True)):
        (tmp_path / "new" / CLASSES[category]).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "new" / CLASSES[category] / f"{number:02d}.npy", cloud)
    rows = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=new").lines
    rows.sort(key=lambda row: row["input"].rpartition("/")[2])

    ious = []
    for row, true, category in zip(rows, true_parts, categories, strict=True):
        own_parts = np.unique(true_parts[categories == category])
        ious.append(
            100 * jaccard_score(true, row["parts"], labels=own_parts, average="macro", zero_division=1)
        )
    by_category = [np.array(ious)[categories == category].mean() for category in range(len(CLASSES))]
    metrics = read_json(tmp_path / "run/summary.json")["metrics"]
    assert metrics["test/instance_miou"] == pytest.approx(np.mean(ious))
    assert metrics["test/category_miou"] == pytest.approx(np.mean(by_category))

    most_varied = max(rows, key=lambda row: len(set(row["parts"])))
    colours = Image.open(most_varied["picture"]).getcolors()
    assert len(colours) - 1 == len(set(most_varied["parts"])) > 1  # The one is the background.

    np.save(tmp_path / "dense.npy", np.tile(clouds[0], (3, 1)))
    predict = ("--workdir=run", "--mode=predict", "--input=dense.npy")
    assert "--category" in cli(PROJECT, *predict, code=2).err
    [row] = cli(PROJECT, *predict, "--category=Table").lines
    assert row["parts"] == row["parts"][:64] * 3


@pytest.mark.thorough  # test_use.py exports the same encoder.
def test_the_export_labels_points_as_predict_does(cli, tmp_path):
    flags = ("--config=smoke_parts", "--config.eval.points=64", "--config.optim.lr=0.02")
    cli(PROJECT, *flags, "--workdir=run")
    with h5py.File(synthetic.folder(36, 64, cache_dir="", with_parts=True) / "ply_data_test0.h5") as file:
        table, own_parts = file["data"][0], np.unique(file["pid"][0])
    np.save(tmp_path / "a.npy", table)
    [row] = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=a.npy", "--category=table").lines
    cli(PROJECT, "--workdir=run", "--mode=export")
    session = onnxruntime.InferenceSession(tmp_path / "run/model.onnx")
    [logits] = session.run(None, {"points": table[None], "category": np.zeros(1, np.int64)})
    assert own_parts[logits[0][:, own_parts].argmax(1)].tolist() == row["parts"]


def test_shapenetpart_trains_on_val_and_refuses_a_part_of_another_category(cli, tmp_path):
    write_shapenetpart(tmp_path / "set")
    flags = (*SHAPENETPART, "--config.data.train_on_val", "--config.data.holdout=0", "--mode=inspect")
    assert "16 train, 8 test" in cli(PROJECT, *flags).out
    write_shapenetpart(tmp_path / "set", test_parts=(12, 12))
    assert "are [47, 48, 49]" in cli(PROJECT, *flags, code=2).err


def test_upstreams_segmentation_checkpoint_is_found_in_its_folder_and_scored(cli, tmp_path):
    write_shapenetpart(tmp_path / "set")
    (tmp_path / "models").mkdir()
    content = {"epoch": 3, "model_state_dict": Golden("vipformer").weights("part_segmentation")}
    torch.save(content, tmp_path / "models/model_best.pth")
    flags = (*SHAPENETPART, "--config.init.weights=models", "--config.model.part_widths=1024,512,256")
    flags += ("--config.model.taps=1,3,4", "--mode=eval")
    assert "Error: model.cross_layers" in cli(PROJECT, *flags, code=2).err  # The file has a second one.
    result = cli(PROJECT, *flags, "--config.model.cross_layers=1")
    assert "instance_miou" in result.out and "model.taps" in result.err
