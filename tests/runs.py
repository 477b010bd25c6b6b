"""Comparisons between workdirs."""

from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from core.reporting.metrics_log import read_rows
from core.storage import read_checkpoint
from core.testing import assert_identical
from tests.helpers import read_json


def rows(workdir):
    """The metrics, without those that depend on the clock."""
    return [
        {name: value for name, value in row.items() if name != "time" and not name.startswith("perf/")}
        for row in read_rows(workdir / "metrics.jsonl")
    ]


def last_step(workdir):
    return max((row["step"] for row in rows(workdir)), default=0)


def final_state(workdir):
    return read_checkpoint(max((workdir / "checkpoints").glob("step-*"))).tensors


def tensorboard_steps(workdir):
    # Without purging, which would hide steps that were written twice.
    events = EventAccumulator(
        str(workdir / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False
    ).Reload()
    return {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_same_run(actual, expected):
    """Bit for bit: the state, every weights file, the logged metrics and the results."""
    assert_identical(final_state(actual), final_state(expected), "The states differ")
    for path in expected.glob("*.safetensors"):
        assert_identical(load_file(actual / path.name), load_file(path), f"{path.name} differs")
    assert rows(actual) == rows(expected)
    assert tensorboard_steps(actual) == tensorboard_steps(expected)
    assert tensorboard_steps(actual)["train/loss"] == [x["step"] for x in rows(expected) if "train/loss" in x]
    summaries = [read_json(path / "summary.json") for path in (actual, expected)]
    assert summaries[0]["finished"]
    assert summaries[0]["metrics"] == summaries[1]["metrics"]
