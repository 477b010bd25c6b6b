"""The stages, fusion, export and large files, through the command line."""

import csv
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from core.config import extended
from core.launch import run
from core.reporting.metrics_log import read_rows
from projects.parallelformer import data, fuse
from projects.parallelformer.configs import smoke_finetune
from projects.parallelformer.data import synthetic
from projects.parallelformer.main import PROJECT
from tests.helpers import read_json
from tests.processes import run_command


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("pretrained")
    assert run(PROJECT, ["--config=smoke", f"--workdir={workdir}"]) == 0
    return workdir


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    """A folder with the finished runs joint/ and velocity/."""
    folder = tmp_path_factory.mktemp("streams")
    for stream in ("joint", "velocity"):
        flags = ["--config=smoke_finetune", f"--config.data.stream={stream}", f"--workdir={folder / stream}"]
        assert run(PROJECT, flags) == 0
    return folder


def saved_scores(workdir):
    return dict(np.load(workdir / "outputs/test.npz"))


@pytest.mark.parametrize("stage", ["finetune", "head_only", "probe"])
def test_only_finetuning_moves_the_student_that_was_loaded(cli, pretrained, tmp_path, stage):
    result = cli(
        PROJECT,
        "--config=smoke_finetune",
        f"--config.init.weights={pretrained}",
        f"--config.train.stage={stage}",
        "--config.train.stop_at_step=3",
        "--workdir=run",
    )
    assert "model.mode=parallel" in result.err
    student = load_file(max((pretrained / "checkpoints").iterdir()))
    for name, tensor in load_file(tmp_path / "run/last.safetensors").items():
        if name.startswith("encoder."):
            has_moved = not torch.equal(tensor, student[f"params/{name}"])
            assert has_moved == (stage == "finetune"), name


def test_the_confusion_matrix_agrees_with_the_accuracy(streams):
    _, *rows = csv.reader((streams / "joint/outputs/test_confusion.csv").read_text().splitlines())
    counts = np.array([row[1:] for row in rows], int)
    assert counts.sum(1).tolist() == [3] * 6
    top1 = read_json(streams / "joint/summary.json")["metrics"]["test/top1"]
    assert 100 * counts.trace() / 18 == pytest.approx(top1)


def test_fusion_adds_weighted_logits_by_sample_id(streams, tmp_path, capsys):
    joint = saved_scores(streams / "joint")
    velocity = saved_scores(streams / "velocity")
    reversed_rows = {name: velocity[name][::-1] for name in ("id", "label", "logits")}
    np.savez(tmp_path / "reversed.npz", classes=velocity["classes"], **reversed_rows)
    logits = torch.tensor(joint["logits"] + 3 * velocity["logits"])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(joint["label"]))
    fused = fuse.fuse([streams / "joint", tmp_path / "reversed.npz"], [1, 3])
    assert fused["loss"] == pytest.approx(float(expected))

    assert fuse.main([f"{streams}/joint", f"{streams}/velocity", "--weights=1,3"]) == 0
    assert "fused top1" in capsys.readouterr().out
    assert fuse.main([f"{streams}/joint", f"{streams}/velocity/outputs/val.npz"]) == 2
    assert "different samples" in capsys.readouterr().err


def test_predictions_and_the_export_derive_the_stream_as_the_evaluation_does(cli, streams):
    workdir = streams / "velocity"
    scores = saved_scores(workdir)
    config = smoke_finetune.get_config()
    clips = synthetic.folder(config.data.synthetic_clips, cache_dir="")
    rows = cli(PROJECT, f"--workdir={workdir}", "--mode=predict", f"--input={clips}").lines
    by_file = {row["input"].rpartition("/")[2]: row for row in rows}
    for name, logits in zip(scores["id"], torch.tensor(scores["logits"]), strict=True):
        assert by_file[name]["label"] == scores["classes"][logits.argmax()]
        assert by_file[name]["probability"] == pytest.approx(float(logits.softmax(0).max()), abs=1e-5)

    cli(PROJECT, f"--workdir={workdir}", "--mode=export")
    clips = data.load(config).splits["test"].read(np.arange(18), None)["clip"].numpy()
    [logits] = onnxruntime.InferenceSession(str(workdir / "model.onnx")).run(None, {"clips": clips})
    np.testing.assert_allclose(logits, scores["logits"], atol=1e-4)


@pytest.mark.thorough
def test_a_parallel_encoder_exports(cli, pretrained):
    assert "clips → embedding" in cli(PROJECT, f"--config.init.weights={pretrained}", "--mode=export").out


def test_own_folders_with_a_custom_flat_skeleton(cli, tmp_path):
    generator = np.random.default_rng(0)
    for name, direction in (("up", (0, 1)), ("across", (1, 0))):
        (tmp_path / "own" / name).mkdir(parents=True)
        for number in range(15):
            path = np.linspace(0, 9, 5 + number)[:, None, None] * direction
            np.save(tmp_path / f"own/{name}/{number}.npy", path + generator.normal(size=(len(path), 3, 2)))
    flags = (
        "--config=folder",
        "--config.data.root=own",
        "--config.train.epochs=12",
        "--config.model.depth=1",
    )
    assert "but the skeleton has 25 joints" in cli(PROJECT, *flags, code=2).err
    cli(PROJECT, *flags, "--config.skeleton.name=custom", "--config.skeleton.parents=1,1,2", "--workdir=run")
    rows = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=own").lines
    assert np.mean([f"/{row['label']}/" in row["input"] for row in rows]) > 0.9


def write_npz(path, count):
    """Streams synthetic clips into upstream's layout. Clip i is i + 1 times the one that it returns."""
    clip = np.random.default_rng(0).normal(size=(300, 150)).astype("<f4")
    clip[250:] = 0
    with zipfile.ZipFile(path, "w") as archive:
        for split, size in (("train", count), ("test", 4)):
            with archive.open(f"x_{split}.npy", "w") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": (size, 300, 150)}
                np.lib.format.write_array_header_1_0(file, header)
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
    assert len(found.spec["classes"]) == 60
    assert batch["label"].item() == 2
    np.testing.assert_array_equal(batch["clip"][0].transpose(0, 1).flatten(1), 3 * clip[:250])


@pytest.mark.thorough
def test_peak_memory_is_flat_with_ten_times_the_clips(tmp_path):
    peak_mb = {}
    for count in (120, 1200):  # 22 and 216 MB.
        path = tmp_path / f"{count}.npz"
        workdir = tmp_path / str(count)
        write_npz(path, count)
        run_command(
            1,
            "parallelformer",
            "--config=smoke_finetune",
            f"--config.data.root={path}",
            f"--config.data.cache_dir={tmp_path}",
            "--config.data.holdout=0",
            "--config.train.epochs=1",
            "--config.train.batch_size=12",
            "--config.model.depth=1",
            f"--workdir={workdir}",
        )
        peak_mb[count] = max(row["perf/peak_mb"] for row in read_rows(workdir / "metrics.jsonl"))
    assert peak_mb[1200] - peak_mb[120] < 30
