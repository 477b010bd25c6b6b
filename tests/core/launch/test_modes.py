"""The workdir and the modes, through the classification binary."""

import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file

from core.launch.modes.profile import measure
from core.launch.modes.train.recorder import Recorder
from core.metrics import weighted
from core.reporting.metrics_log import read_rows
from core.train import init_state
from projects.classification.main import PROJECT
from tests.helpers import read_json, snapshot, toy_task


def test_a_run_fills_its_workdir(cli, tmp_path):
    result = cli(PROJECT, "--config=smoke", "--workdir=run", "--config.train.keep_every=2")
    run = tmp_path / "run"
    summary = read_json(run / "summary.json")
    rows = list(read_rows(run / "metrics.jsonl"))
    assert summary["finished"]
    assert [row["step"] for row in rows] == list(range(1, summary["step"] + 1))
    assert {"train/loss", "train/lr", "perf/examples_per_second", "perf/data_wait", "perf/peak_mb"} <= set(
        rows[0]
    )
    assert summary["metrics"]["val/top1"] == max(row.get("val/top1", 0) for row in rows)
    assert summary["metrics"]["test/count"] == 202
    assert summary["provenance"]["versions"]["torch"] == torch.__version__
    assert "Epoch 3/3" in (run / "log.txt").read_text()
    assert "examples/s" in result.err and "\r" not in result.err
    assert [path.name for path in (run / "epochs").iterdir()] == ["epoch-0002.safetensors"]

    # The weights are the averaged ones.
    state = load_file(max((run / "checkpoints").iterdir()))
    weight = load_file(run / "last.safetensors")["logits.weight"]
    assert torch.equal(weight, state["ema/params/logits.weight"])
    assert not torch.equal(weight, state["params/logits.weight"])

    cli(PROJECT, "--workdir=run", "--mode=eval")
    assert read_json(run / "eval.json")["metrics"] == summary["metrics"]
    for weights in ("run --weights=last", "run/last.safetensors", max((run / "checkpoints").iterdir())):
        cli(PROJECT, "--mode=eval", "--workdir=scores", *f"--config.init.weights={weights}".split())
        assert read_json(tmp_path / "scores/eval.json")["metrics"]["val/loss"] == rows[-1]["val/loss"]


def test_a_folder_of_other_files_is_not_overwritten(cli, tmp_path):
    (tmp_path / "config.json").write_text("precious")
    assert "not a purestep run" in cli(PROJECT, "--config=smoke", "--workdir=.", code=2).err
    assert snapshot(tmp_path) == {tmp_path / "config.json": b"precious"}


def test_profile_counts_what_a_hand_calculation_does(cli, tmp_path):
    cli(PROJECT, "--config=mnist_mlp", "--config.model.hidden_channels=32", "--mode=profile", "--workdir=.")
    found = read_json(tmp_path / "profile.json")
    assert found["params"] == 785 * 32 + 33 * 10
    # The input needs no gradient, so the first layer has two products and the second three.
    assert found["flops"] == 2 * 256 * (2 * 784 * 32 + 3 * 32 * 10)
    assert found["step_seconds"] > 0 <= found["peak_mb"]


def test_grouped_convolutions_are_not_overcounted():
    def model():
        return torch.nn.Conv1d(4, 4, 1, groups=4)

    def loss(model, batch, context):
        return {
            "loss": weighted(model(batch["x"][:, :, None].expand(-1, -1, 5)).sum((1, 2)), batch["weight"])
        }

    assert measure(toy_task(model=model, loss=loss), torch.device("cpu"))["flops"] == 2 * 2 * (4 * 4 * 5)


def test_export_without_its_extra_names_the_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnx onnxscript onnxruntime" in cli(PROJECT, "--mode=export", code=2).err


@pytest.mark.thorough
def test_large_weights_are_exported_beside_the_graph(cli, tmp_path, monkeypatch):
    import onnxruntime

    cli(PROJECT, "--config=digits_mlp", "--config.train.stop_at_step=1", "--workdir=run")
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
        assert "model.onnx.data" in cli(PROJECT, "--workdir=run", "--mode=export").out
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert (moved / "model.onnx").stat().st_size < (moved / "model.onnx.data").stat().st_size
    assert onnxruntime.InferenceSession(moved / "model.onnx").get_outputs()[0].shape[1] == 10
    cli(PROJECT, "--workdir=moved", "--mode=export")
    assert not (moved / "model.onnx.data").exists()


def test_a_run_holds_on_to_no_earlier_state(cli, monkeypatch):
    seen = []
    alive = []
    on_step = Recorder.on_step

    def note(self, state, *args):
        self._checkpoints.wait()
        current = state["ema"]["params"]["logits.weight"]  # A donated state may keep the very tensor.
        alive.append(sum(reference() is not None and reference() is not current for reference in seen))
        seen.append(weakref.ref(current))
        on_step(self, state, *args)

    def first(*args, **kwargs):
        state = init_state(*args, **kwargs)
        seen.append(weakref.ref(state["ema"]["params"]["logits.weight"]))
        return state

    monkeypatch.setattr(Recorder, "on_step", note)
    monkeypatch.setattr("core.launch.modes.train.starting.init_state", first)
    cli(PROJECT, "--config=smoke")
    assert set(alive) == {0}
