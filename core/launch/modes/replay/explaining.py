"""Rebuilds a step and its neighbours, has it diagnosed, and writes replay.json and replay.html."""

import collections
import logging
from collections.abc import Sequence

import numpy as np
import torch

from core.data import Batch, name_of
from core.errors import UserError, abridge
from core.features import uncached
from core.files import write_json
from core.launch.job import Job
from core.launch.modes.replay.diagnosis import Diagnosis, diagnose
from core.launch.modes.replay.probing import Probe
from core.launch.modes.showing import Row, captioned, examples_figure, write_page
from core.launch.replaying import Fidelity, Replay, Taken
from core.reporting import Html, gallery, table
from core.reporting.events import KINDS, events_in
from core.state import State
from core.train.replicas import running_statistics

_log = logging.getLogger(__name__)
_NEIGHBOURS = 5
_PICTURED = 24
_CAPTION = "{caption}\n{input}"
_BLAMES = {
    "batch": "The batch is to blame: it fails with the earlier state too, and this state takes others.",
    "state": "The state is to blame: it also fails on other batches, and the earlier state takes this one. "
    "An update before it went too far, so try a lower optim.lr, a warm-up or train.clip_norm.",
    "both": "Both this state and this batch fail with the other's neighbour. Look at the layers, at what "
    "changes at this step, such as a weight in the loss, or at an earlier step.",
    "neither": "It takes this state and this batch together: each does well with the other's neighbour.",
    "nothing": "The step does not stand out from those around it.",
}


def replay(job: Job) -> None:
    """Explains --step, or else the run's first event."""
    run = Replay(job)
    number = _first_event(run) if job.request.step is None else job.request.step
    run.check_step(number)
    taken, healthy_state, healthy_batches = _with_neighbours(run, number)
    fidelity = run.fidelity()
    kinds = run.logged["kind"][run.logged["step"] == number]
    kind = KINDS[kinds[0]] if len(kinds) else ""
    found = diagnose(Probe(run.task), taken.before, taken.batches, healthy_state, healthy_batches, kind)

    indices = torch.cat([batch["index"] for batch in taken.batches])[found.rows].tolist()
    source = run.data.splits["train"]
    rows = [{"index": index, "input": name_of(source, index)} for index in indices]
    lines = _findings(number, kind, found, rows, fidelity)
    examples = [row | {"at_fault": found.are_at_fault} for row in rows]
    verdict = {"step": number, "event": kind or None, "blame": found.blame, "examples": examples}
    evidence = {"layers": found.layers, "inputs": found.inputs, "trials": found.trials}
    path = run.workdir.path / "replay.json"
    write_json(path, {**verdict, **evidence, **fidelity})

    headings = ["", "loss", "gradient's norm", "running statistics' norm"]
    headings = headings if running_statistics(taken.before["buffers"]) else headings[:-1]
    trials = [[name, *signals.values()][: len(headings)] for name, signals in found.trials.items()]
    layers = [list(layer.values()) for layer in found.layers]
    sections = {
        "Findings": [table([], [[line] for line in lines])],
        "Examples": _pictures(run, found, rows[:_PICTURED]),
        "The batch or the state": [table(headings, trials)],
        "Layers": [table(["layer", "its", "largest magnitude", "usually up to"], layers)] if layers else [],
    }
    write_page(path.with_suffix(".html"), f"{run.workdir.path.resolve().name}: step {number}", sections)
    print("\n".join([*lines, f"Saved {path} and {path.with_suffix('.html')}"]))


def _first_event(run: Replay) -> int:
    events = events_in(run.logged)
    if events:
        return events[0]["step"]
    if len(run.logged) < run.last_step and run.job.contents.summary.get("skipped_steps"):
        _log.info("The run kept no record of its withheld steps, so they are looked for from its start.")
        for taken in run.steps(run.first_state(), run.last_step):
            if taken.after["bad_steps"]:
                return taken.number
    raise UserError("The run has no withheld update or spike on record. Choose a step with --step.")


def _with_neighbours(run: Replay, number: int) -> tuple[Taken, State, list[list[Batch]]]:
    """The step; the state before the last healthy step ahead of it; and the batches of some healthy steps."""
    events = set(run.logged["step"][run.logged["kind"] > 0].tolist())
    healthy = next((step for step in range(number - 1, 0, -1) if step not in events), 1)
    # Near the run's end, earlier steps must be the neighbours: one or two would not show what is usual.
    start = run.latest_state(min(healthy, run.task.recipe.total_steps - _NEIGHBOURS) - 1)
    if start["step"] >= number:
        raise UserError(f"The run is a branch that began after step {number}. Replay its source.")
    _log.info("Replaying the steps %d to %d.", start["step"] + 1, number)
    healthy_state = start
    batches: collections.deque[list[Batch]] = collections.deque(maxlen=_NEIGHBOURS)
    target = None
    # Later batches make up the number, where there are too few earlier ones.
    for taken in run.steps(start, number + _NEIGHBOURS):
        if taken.number == number:
            target = taken
        elif taken.number not in events or target:
            batches.append(taken.batches)
            healthy_state = healthy_state if target else taken.before
        if target and len(batches) == _NEIGHBOURS:
            break
    if target is None:
        raise UserError(f"The replay ended before step {number}, so the run cannot be repeated here.")
    return target, healthy_state, list(batches) or [target.batches]


def _findings(number: int, kind: str, found: Diagnosis, rows: Sequence[Row], fidelity: Fidelity) -> list[str]:
    names = list(dict.fromkeys(row["input"] for row in rows))  # Sampling may draw an example twice.
    loss = found.measured.signals["loss"]
    usual = found.trials["the earlier state, other batches"]["loss"]
    what = " Its update was withheld." if found.measured.is_withheld else f" It was a {kind}." if kind else ""
    lines = [
        f"Step {number} had a loss of {loss:.4g}, and its neighbours {usual:.4g}.{what}",
        _BLAMES[found.blame],
    ]
    if names and found.are_at_fault:
        lines.append(f"The step is healthy without {abridge(names, 10)}.")
    elif names:
        lines.append(f"No few examples explain it. The highest losses are those of {abridge(names)}.")
    if found.inputs:
        lines.append(f"The batch is out of its usual range already, in {found.inputs[0]}.")
    for which, kind in (("first", "output"), ("last", "gradient")):
        for layer in [layer for layer in found.layers if layer["kind"] == kind][:1]:
            size = f"{layer['largest']:.3g}" if np.isfinite(layer["largest"]) else "not finite"
            known = f"usually up to {layer['usual']:.3g}"
            lines.append(
                f"The {which} layer whose {kind} leaves its range is {layer['name']!r}: it is {size}, and "
                f"{known if np.isfinite(layer['usual']) else 'no step around it is healthy'}."
            )
    if fidelity["exact"]:
        count = fidelity["checked_steps"]
        return [*lines, f"The replay is exact: all {count:,} losses are as they were logged."]
    causes = "; ".join(fidelity["causes"])
    return [*lines, f"The replay is not exact, so this may not be what happened. {causes}"]


def _pictures(run: Replay, found: Diagnosis, rows: Sequence[Row]) -> list[Html]:
    task = run.task
    title = "The examples at fault" if found.are_at_fault else "The examples with the highest losses"
    title += ", before augmentation" if task.show else ""
    figures = examples_figure(task, uncached(run.data.splits["train"]), title, rows, _CAPTION)
    if rows and task.show and task.show_augmented and task.features is None:
        tiles = []
        with torch.no_grad():
            for _, batch in sorted(found.measured.augmented.items()):
                tiles += task.show_augmented({name: x.detach().cpu() for name, x in batch.items()})
        if len(tiles) == len(found.measured.losses):
            seen = [tiles[place] for place in found.rows[: len(rows)]]
            figures.append(gallery("As the step saw them", captioned(seen, rows, _CAPTION)))
    return figures
