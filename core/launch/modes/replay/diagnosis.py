"""Why a step went wrong: its batch or its state, which examples, and which layer."""

import bisect
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import TypedDict

import torch

from core.data import Batch
from core.launch.modes.replay.probing import Measurement, Place, Probe
from core.reporting.events import KINDS, SIGNALS
from core.state import State, replace

_OUT_OF_RANGE = 4.0  # Times the largest magnitude in the healthy steps.
_SHARE_OF_EXCESS = 0.25
_LEAST_RISE = 0.1  # A share of the usual loss. DRO's creeps up by more than its batches differ.
_MAX_LAYERS = 10
_MAX_SUSPECTS = 8
# By whether the batch fails with the earlier state, and whether the state fails on other batches.
_BLAMES = {(True, False): "batch", (False, True): "state", (True, True): "both", (False, False): "neither"}


class Layer(TypedDict):
    """Where a magnitude left its range. `kind` is "output" or "gradient", and a NaN counts as infinite.

    `usual` is NaN if no neighbouring step is healthy.
    """

    name: str
    kind: str
    largest: float
    usual: float


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` finds.

    Attributes:
        blame: "batch", "state", "both" if either is enough, "neither" if it takes the two, or "nothing".
        trials: The signals of the step as it was, and of each variation of it.
        rows: Places in the micro-batches taken together, worst first.
        are_at_fault: Whether the step is healthy without `rows`. If not, they only have the highest losses.
        inputs: The entries of the batch that are out of their range.
        layers: Those whose outputs are, from the first; then those whose gradients are, from the last.
    """

    blame: str
    trials: dict[str, dict[str, float]]
    rows: list[int]
    are_at_fault: bool
    inputs: list[str]
    layers: list[Layer]
    measured: Measurement


def diagnose(
    probe: Probe,
    state: State,
    batches: Sequence[Batch],
    healthy_state: State,
    healthy_batches: Sequence[Sequence[Batch]],
    kind: str,
) -> Diagnosis:
    """Compares a step with its neighbours, and varies it.

    Args:
        healthy_state, healthy_batches: The state before a nearby healthy step, and such steps' batches.
        kind: What the run noted of the step, as one of `core.reporting.events.KINDS`.
    """
    signal = dict(zip(KINDS[2:], SIGNALS, strict=True)).get(kind, "loss")
    # With this step's counters, every variation has its augmentation, its dropout and its schedules.
    healthy_state = replace(healthy_state, step=state["step"], batches=state["batches"])
    actual = probe(state, batches)
    references = [probe(healthy_state, each) for each in healthy_batches]
    healthy = [found for found in references if not found.is_withheld]
    # A batch that fails with any state, as when a bad example is drawn again, says nothing of this state.
    pairs = zip(healthy_batches, references, strict=True)
    healthy_batches = [each for each, found in pairs if not found.is_withheld] or healthy_batches
    references = healthy or references
    usual = statistics.median(found.signals[signal] for found in references)
    excess = actual.signals[signal] - usual

    def is_bad(found: Measurement) -> bool:
        if actual.is_withheld or found.is_withheld:
            return found.is_withheld
        return found.signals[signal] - usual > _SHARE_OF_EXCESS * excess

    def typical(measurements: list[Measurement]) -> Measurement:
        rising = sorted(measurements, key=lambda found: (found.is_withheld, found.signals[signal]))
        return rising[(len(rising) - 1) // 2]

    with_batch = probe(healthy_state, batches)
    with_state = typical([probe(state, each) for each in healthy_batches])
    trials = {
        "this state, this batch": actual,
        "the earlier state, this batch": with_batch,
        "this state, other batches": with_state,
        "the earlier state, other batches": typical(references),
    }
    # One healthy step in six is the worst of its neighbours, so a step that was no event must be far worse.
    values = [found.signals[signal] for found in references]
    margin = 0 if kind else max(_OUT_OF_RANGE * (max(values) - min(values)), _LEAST_RISE * abs(usual))
    is_unusual = actual.is_withheld or actual.signals[signal] > max(values) + margin
    blame = _BLAMES[is_bad(with_batch), is_bad(with_state)] if is_unusual else "nothing"

    ranges = {
        x: max((found.largest.get(x, 0) for found in healthy), default=math.nan) for x in actual.largest
    }
    # Where something is not finite, mere large values are beside the point.
    strays = [x for x, largest in actual.largest.items() if largest == math.inf != ranges[x]]
    strays = strays or [x for x, largest in actual.largest.items() if largest > _OUT_OF_RANGE * ranges[x] > 0]
    forward = [place for place in actual.largest if place in strays and place.kind != "gradient"]
    backward = [place for place in reversed(actual.largest) if place in strays and place.kind == "gradient"]

    def without(order: list[int], count: int) -> Measurement:
        return probe(state, _without(batches, order, count))

    def fewest(order: list[int], most: int) -> list[int]:
        """The fewest of the first rows without which the step is healthy, or none if it takes over `most`."""
        counts = range(1, most + 1)
        cut = bisect.bisect_left(counts, True, key=lambda count: not is_bad(without(order, count)))
        return order[: counts[cut]] if cut < len(counts) else []

    rows: list[int] = []
    if blame not in ("state", "nothing"):
        first_forward = [actual.by_row[place] for place in forward if place in actual.by_row][:1]
        first_backward = [actual.by_row[place] for place in backward if place in actual.by_row][:1]
        for sizes in (*first_forward, actual.losses, *first_backward):
            order = sizes.argsort(descending=True, stable=True).tolist()
            rows = fewest(order, len(rows) - 1 if rows else len(order) // 2) or rows
    are_at_fault = bool(rows)
    if are_at_fault:
        order = [*rows, *(row for row in actual.losses.argsort(descending=True).tolist() if row not in rows)]
        trials["this state, this batch without those examples"] = without(order, len(rows))
    elif blame != "state" and actual.losses.any():
        rows = actual.losses.argsort(descending=True, stable=True)[:_MAX_SUSPECTS].tolist()

    return Diagnosis(
        blame=blame,
        trials={name: found.signals for name, found in trials.items()},
        rows=rows,
        are_at_fault=are_at_fault,
        inputs=[f"{place.layer}, {place.detail}" for place in forward if place.kind == "batch"],
        layers=[*_layers(forward, actual, ranges), *_layers(backward, actual, ranges)],
        measured=actual,
    )


def _layers(strays: Sequence[Place], actual: Measurement, ranges: dict[Place, float]) -> list[Layer]:
    """What a layer passes to one inside it points to its own code only if nothing before that has strayed."""
    layers: dict[str, Layer] = {}
    for number, place in enumerate(strays):
        if place.kind in ("output", "gradient") or (place.kind == "value" and number == 0):
            kind = "gradient" if place.kind == "gradient" else "output"
            found = Layer(name=place.layer, kind=kind, largest=actual.largest[place], usual=ranges[place])
            layers.setdefault(place.layer, found)
    return list(layers.values())[:_MAX_LAYERS]


def _without(batches: Sequence[Batch], order: Sequence[int], count: int) -> list[Batch]:
    """The batches, with the first `count` rows of `order` as padding.

    A weight of 0 would leave them in batch norm's statistics. So they also become copies of a better row of
    their micro-batch, and one that has no such row is left out.
    """
    ranks = torch.tensor(order).argsort().split([len(batch["index"]) for batch in batches])
    kept = []
    for batch, own in zip(batches, ranks, strict=True):
        is_kept = own >= count
        if is_kept.any():
            rows = torch.where(is_kept, torch.arange(len(own)), own.argmax()).to(batch["index"].device)
            padded = {name: x[rows] if x.shape[:1] == rows.shape else x for name, x in batch.items()}
            kept.append(padded | {"weight": batch["weight"] * is_kept.to(rows.device)})
    return kept
