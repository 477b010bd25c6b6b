"""The stages, layouts, fusion, prediction and export, through the command line."""

import argparse
import csv
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from core.config import extended
from core.reporting.metrics_log import read_rows
from projects.parallelformer import data, fuse, synthetic
from projects.parallelformer.configs import smoke_finetune
from projects.parallelformer.main import PROJECT
from tests.helpers import read_json
from tests.processes import run_command
from tests.reference.golden import Golden


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("pretrained")
    run_command(1, "parallelformer", "--config=smoke", f"--workdir={workdir}")
    return workdir


@pytest.mark.parametrize("stage", ["finetune", "head_only", "probe"])
def test_only_finetuning_moves_the_student_that_was_loaded(cli, pretrained, tmp_path, stage):
    flags = (
        "--config=smoke_finetune",
        f"--config.init.weights={pretrained}",
        f"--config.train.stage={stage}",
    )
    assert "model.mode=parallel" in cli(PROJECT, *flags, "--workdir=run", "--config.train.stop_at_step=3").err
    student = load_file(max((pretrained / "checkpoints").iterdir()))
    after = load_file(tmp_path / "run/last.safetensors")
    same = {
        torch.equal(x, student[f"params/{name}"]) for name, x in after.items() if name.startswith("encoder.")
    }
    assert same == {stage != "finetune"}


def test_an_upstream_checkpoint_of_another_length_and_with_unused_gates(cli, tmp_path):
    arguments = argparse.Namespace(model_args={"mode": "coupling", "num_heads": 4})
    torch.save(
        {"model": Golden("parallelformer").weights("pretrain_coupling"), "args": arguments},
        tmp_path / "c.pth",
    )
    log = cli(
        PROJECT, "--config=smoke_finetune", "--config.init.weights=c.pth", "--config.train.stop_at_step=1"
    ).err
    assert "model.heads=4" in log and "from 6 to 3 steps" in log and "Left as initialised: head.fc1" in log


def test_scores_confusions_fusion_predictions_and_the_export_agree(cli, tmp_path, capsys):
    for stream in ("joint", "velocity"):
        cli(PROJECT, "--config=smoke_finetune", f"--workdir={stream}", f"--config.data.stream={stream}")
    joint, velocity = (dict(np.load(tmp_path / run / "outputs/test.npz")) for run in ("joint", "velocity"))
    table = np.array(
        [row[1:] for row in csv.reader((tmp_path / "joint/outputs/test_confusion.csv").open())][1:], int
    )
    assert table.sum(1).tolist() == [3] * 6
    assert 100 * table.trace() / 18 == pytest.approx(
        read_json(tmp_path / "joint/summary.json")["metrics"]["test/top1"]
    )

    np.savez("reversed.npz", **{name: x if name == "classes" else x[::-1] for name, x in velocity.items()})
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(joint["logits"] + 3 * velocity["logits"]), torch.tensor(joint["label"])
    )
    assert fuse.fuse([tmp_path / "joint", tmp_path / "reversed.npz"], [1, 3])["loss"] == pytest.approx(
        float(expected)
    )
    assert fuse.main(["joint", "velocity", "--weights=1,3"]) == 0 and "fused top1" in capsys.readouterr().out
    assert (
        fuse.main(["joint", "velocity/outputs/val.npz"]) == 2
        and "different samples" in capsys.readouterr().err
    )

    config = smoke_finetune.get_config()
    lines = cli(PROJECT, "--workdir=velocity", "--mode=predict", f"--input={synthetic.folder(config)}").lines
    predicted = {line["input"].rpartition("/")[2]: line for line in lines}
    for name, logits in zip(velocity["id"], torch.tensor(velocity["logits"]), strict=True):
        assert predicted[name]["label"] == velocity["classes"][logits.argmax()]
        assert predicted[name]["probability"] == pytest.approx(float(logits.softmax(0).max()), abs=1e-5)
    cli(PROJECT, "--workdir=velocity", "--mode=export")
    clips = data.load(config).splits["test"].read(np.arange(18), None)["clip"].numpy()
    [logits] = onnxruntime.InferenceSession("velocity/model.onnx").run(None, {"clips": clips})
    np.testing.assert_allclose(logits, velocity["logits"], atol=1e-4)


def test_a_parallel_encoder_exports(cli, pretrained):
    assert "clips → embedding" in cli(PROJECT, f"--config.init.weights={pretrained}", "--mode=export").out


def test_own_folders_with_a_custom_flat_skeleton(cli, tmp_path):
    draws = np.random.default_rng(0)
    for name, direction in (("up", (0, 1)), ("across", (1, 0))):
        (tmp_path / "own" / name).mkdir(parents=True)
        for number in range(15):
            path = np.linspace(0, 9, 5 + number)[:, None, None] * direction
            np.save(tmp_path / f"own/{name}/{number}.npy", path + draws.normal(size=(len(path), 3, 2)))
    flags = (
        "--config=folder",
        "--config.data.root=own",
        "--config.train.epochs=12",
        "--config.model.depth=1",
    )
    assert "but the skeleton has 25 joints" in cli(PROJECT, *flags, code=2).err
    cli(PROJECT, *flags, "--config.skeleton.name=custom", "--config.skeleton.parents=1,1,2", "--workdir=run")
    lines = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=own").lines
    assert np.mean([f"/{line['label']}/" in line["input"] for line in lines]) > 0.9


def write_npz(path, count):
    """Synthetic clips in upstream's layout, written as a stream."""
    clip = np.random.default_rng(0).normal(size=(300, 150)).astype("<f4")
    clip[250:] = 0
    with zipfile.ZipFile(path, "w") as archive:
        for split, size in (("train", count), ("test", 4)):
            with archive.open(f"x_{split}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f4", "fortran_order": False, "shape": (size, 300, 150)}
                )
                for row in range(size):
                    file.write((clip * (row + 1)).tobytes())
            with archive.open(f"y_{split}.npy", "w") as file:
                np.save(file, np.eye(60)[np.arange(size) % 60])
    return clip


def test_an_npz_is_chosen_by_its_split_and_read_without_padding(tmp_path):
    clip = write_npz(tmp_path / "NTU60_XView.npz", 9)
    (tmp_path / "NTU60_XSub.npz").write_text("not this one")
    changes = {"root": str(tmp_path), "split": "60_xview", "frames": 250, "eval_share": 1.0}
    found = data.load(extended(smoke_finetune.get_config(), data=changes, model={"patch_frames": 5}))
    batch = found.splits["test"].read(np.array([2]), None)
    assert (len(found.spec["classes"]), batch["label"].item()) == (60, 2)
    np.testing.assert_array_equal(batch["clip"][0].transpose(0, 1).flatten(1), 3 * clip[:250])


def test_peak_memory_is_flat_with_ten_times_the_clips(tmp_path):
    peaks = []
    for count in (120, 1200):  # 22 and 216 MB.
        write_npz(path := tmp_path / f"{count}.npz", count)
        flags = (
            f"--config.data.root={path}",
            f"--config.data.cache_dir={tmp_path}",
            "--config.data.holdout=0",
        )
        flags += ("--config.train.epochs=1", "--config.train.batch_size=12", "--config.model.depth=1")
        run_command(
            1, "parallelformer", "--config=smoke_finetune", *flags, f"--workdir={tmp_path / str(count)}"
        )
        peaks.append(max(row["perf/peak_mb"] for row in read_rows(tmp_path / f"{count}/metrics.jsonl")))
    assert peaks[1] - peaks[0] < 30
