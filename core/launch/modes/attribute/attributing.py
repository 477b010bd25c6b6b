"""Scores every training example, checks the scores by retraining if asked, and writes them with a page."""

import collections
import datetime
import hashlib
import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from core import rng, tree
from core.config import flatten
from core.data import Batch, Source, name_of
from core.data.source import contents_of
from core.datasets.fingerprints import digest_of
from core.errors import UserError
from core.features import uncached
from core.files import read_json, write_json
from core.launch.job import Job
from core.launch.modes.attribute.reversing import HOOK_REFUSAL, SPLITS, Reversal, loss_size, varying, weighted
from core.launch.modes.attribute.targets import Target, saved_variables, target_of, weights_file
from core.launch.modes.showing import Row, examples_figure, write_page, write_rows
from core.launch.replaying import Replay
from core.reporting import Html, chart, gallery
from core.state import State
from core.storage import tensor_files
from core.train import inference_variables, make_train_step
from core.tree import Params

_log = logging.getLogger(__name__)
_PICTURED = 16
_PRINTED = 5
_TIMED_STEPS = 6
# A share of the way that the weights went. Beyond it, a replay is another run, and not this one rounded.
_LARGEST_DRIFT = 0.01
_UNKNOWN_CAUSES = "its code or init.weights may have changed, and a GPU needs train.deterministic"
_FEWEST_RETRAININGS = 3
_MIXING_KEYS = ("augment.mixup", "augment.cutmix", "augment.cutmix_range")


def attribute(job: Job) -> None:
    """Writes attribution.jsonl, attribution.json and attribution.html."""
    request = job.request
    if request.retrain and request.retrain < _FEWEST_RETRAININGS:
        raise UserError(f"--retrain is {request.retrain}, but a rank correlation takes at least 3.")
    if request.leave_out is not None and not request.retrain:
        raise UserError("--leave_out is for the retrainings of --retrain. Add that, as in --retrain=30.")
    run = Replay(job)
    _check_unmixed(run)
    home = run.workdir
    weights = weights_file(run)
    with home.locked():
        header = tensor_files.peek(weights)
        first, last = run.first_state(), header["step"]
        target = target_of(run, request.input)
        source = run.data.splits["train"]
        leave_out = request.leave_out or 1
        if leave_out >= len(source):
            raise UserError(f"--leave_out must be below the {len(source)} training examples.")
        # A source's identity may cover only its names and labels, or a few of its rows.
        examples = target.source.identity() + b"".join(map(digest_of, contents_of(target.source)))
        first_loss = f"{target.value(first):.4g}"  # It tells that the code of the target's loss has changed.
        key = hashlib.sha256(f"{header['sha256']}{first_loss}".encode() + examples).hexdigest()[:16]
        summary_file, scores_file = (home.path / f"attribution.{suffix}" for suffix in ("json", "jsonl"))
        summary = read_json(summary_file) if summary_file.exists() and scores_file.exists() else {}
        if summary.get("key") == key and summary["exact"]:
            rows = sorted(map(json.loads, scores_file.read_text().splitlines()), key=lambda row: row["index"])
            scores = np.array([row["score"] for row in rows])
        else:
            reversal = Reversal(run, first, last, home.path / f"attribution-{key}")
            scores = _scores(run, reversal, first, last, target)
            summary = {"key": key, "target": target.description, "step": last, **run.fidelity()}
            summary_file.unlink(missing_ok=True)
            write_rows(scores_file, _rows(source, scores, np.argsort(-scores, kind="stable")))
            write_json(summary_file, summary)
            reversal.clean_up()
        if request.retrain:
            summary["check"] = check(run, first, last, target, scores, request.retrain, leave_out)
            write_json(summary_file, summary)
        print(f"These are the effects of the steps {int(first['step']) + 1} to {last} on {weights.name}.")
        _show(run, target, scores, summary)


def _check_unmixed(run: Replay) -> None:
    """A row's weight is not its example's if each example is also part of another's row."""
    values = flatten(run.job.config)
    turned_off = run.task.features.disabled if run.task.features else ()
    for key in _MIXING_KEYS:
        if values.get(key) and key not in turned_off:
            raise UserError(
                f"The run has {key}={values[key]}, which blends examples, so a score would be partly that of "
                "others. Attribute a run without it."
            )


def _scores(run: Replay, reversal: Reversal, first: State, last: int, target: Target) -> np.ndarray:
    """Times a few steps, says how long the rest will take, and takes it."""
    forward, backward = [], []
    adjoint = tree.map_leaves(torch.zeros_like, varying(run.task, first))
    began = time.perf_counter()
    for taken in run.steps(first, min(last, int(first["step"]) + _TIMED_STEPS)):
        forward.append(time.perf_counter() - began)
        reversal.pull_back(taken, adjoint)  # A task that cannot be differentiated is refused here.
        backward.append(time.perf_counter() - began - forward[-1])
        segment = reversal.segment_steps(taken)
        began = time.perf_counter()
    if not forward:
        raise UserError("The run has taken no step.")
    steps = reversal.remaining_steps()
    passes = 1 + math.ceil(math.log(max(1, steps / segment), SPLITS))
    seconds = steps * (passes * float(np.median(forward)) + float(np.median(backward)))
    _log.info(
        "Attributing the loss on %s to %s steps will take about %s.",
        target.description,
        f"{steps:,}",
        datetime.timedelta(seconds=math.ceil(seconds)),
    )

    def last_adjoint(state: State) -> dict[str, Tensor]:
        if cause := _why_not_reached(run, first, state):
            reversal.clean_up()
            raise UserError(cause)
        return target.gradient(state)

    scores = reversal.scores(segment, last_adjoint)
    if not scores.any():
        reversal.clean_up()
        raise UserError(
            'No example has any effect. The loss must weigh them by the batch\'s "weight", and that of the '
            "target must not be constant, as a contrastive loss of one example is."
        )
    return scores.numpy()


def _why_not_reached(run: Replay, first: State, end: State) -> str:
    """Why a replay from `first` to `end` has missed the saved weights, or nothing if it has reached them."""
    saved = saved_variables(run)
    began, ended = (inference_variables(run.task, state) for state in (first, end))
    for group in ("params", "buffers"):
        wanted = {name: x for name, x in saved[group].items() if x.is_floating_point()}
        way, drift = (_distances(wanted, variables[group]) for variables in (began, ended))
        if math.hypot(*drift.values()) <= _LARGEST_DRIFT * math.hypot(*way.values()):
            continue
        if run.task.after_epoch and run.largest_difference == 0:
            return HOOK_REFUSAL.format(path=f"{group}/{max(drift, key=drift.__getitem__)}")
        causes = "; ".join(run.fidelity()["causes"]) or _UNKNOWN_CAUSES
        return f"The run cannot be repeated here, so the scores would be another's ({causes})."
    return ""


def _distances(wanted: Params, found: Params) -> dict[str, float]:
    """The L2 distance of each tensor. Equal infinities, as in a mask, are none apart."""
    return {name: float((x - found[name]).double().nan_to_num(0).norm()) for name, x in wanted.items()}


def retrained(run: Replay, first: State, last: int, left_out: Sequence[int]) -> State:
    """The run's last state if these examples had had the weight 0, over the same divisors."""
    plain = make_train_step(run.task)
    absent = torch.tensor(left_out, dtype=torch.int64)

    def step(state: State, batches: Sequence[Batch]) -> tuple[State, dict[str, Tensor]]:
        after, metrics = plain(state, batches)
        weights = [~torch.isin(batch["index"], absent.to(batch["index"].device)) for batch in batches]
        if all(x.all() for x in weights):
            return after, metrics
        return weighted(plain, state, batches, weights, loss_size(state, after))

    return collections.deque(run.steps(first, last, step), maxlen=1)[0].after


def check(
    run: Replay, first: State, last: int, target: Target, scores: np.ndarray, count: int, size: int
) -> dict[str, Any]:
    """Retrains `count` times, each without `size` examples drawn at random, and compares the falls of φ."""
    from scipy.stats import spearmanr

    whole = target.value(retrained(run, first, last, []))
    if size == 1:  # Single examples are drawn without replacement.
        order = rng.permutation(rng.key(0, "leave out", 0), len(scores)).tolist()
        sets = [[order[number % len(scores)]] for number in range(count)]
    else:
        keys = [rng.key(0, "leave out", number) for number in range(count)]
        sets = [rng.permutation(key, len(scores))[:size].tolist() for key in keys]
    bar = tqdm(sets, unit=" retrainings", disable=None, leave=False)
    actual = [whole - target.value(retrained(run, first, last, left_out)) for left_out in bar]
    predicted = [float(scores[left_out].sum()) for left_out in sets]
    correlation = float(spearmanr(predicted, actual).statistic)
    return {"rank_correlation": correlation, "left_out": sets, "predicted": predicted, "actual": actual}


def _show(run: Replay, target: Target, scores: np.ndarray, summary: dict[str, Any]) -> None:
    source = uncached(run.data.splits["train"])
    order = np.argsort(-scores, kind="stable")
    extremes = {"hurt": order[scores[order] > 0], "helped": order[scores[order] < 0][::-1]}
    sections: dict[str, list[Html]] = {}
    if run.task.show and len(target.source) <= _PICTURED:
        batch = uncached(target.source).read(np.arange(len(target.source)), None)
        sections["The target"] = [gallery(target.description, run.task.show(batch))]
    print(f"A score is the predicted fall of the loss on {target.description} if an example were left out.")
    for effect, indices in extremes.items():
        print(f"These {effect} most:")
        rows = list(_rows(source, scores, indices[:_PICTURED]))
        for row in rows[:_PRINTED]:
            print(f"  {row['score']:+.3g}  {row['input']}")
        title = "With the predicted fall of the loss if each were left out"
        figure = examples_figure(run.task, source, title, rows, "{caption}\n{score:+.3g}\n{input}")
        sections[f"The examples that {effect} most"] = figure
    if found := summary.get("check"):
        finding = (
            f"Rank correlation with {len(found['actual'])} retrainings, each without "
            f"{len(found['left_out'][0])} of the examples: {found['rank_correlation'] or 0:.3f}"
        )
        points = {"": list(zip(found["predicted"], found["actual"], strict=True))}
        sections[finding] = [chart("The actual fall of the loss", points, "the predicted fall", lines=False)]
        print(finding)
    path = run.workdir.path / "attribution.html"
    write_page(path, f"The loss on {target.description}, by training example", sections)
    print(f"Saved all {len(scores):,} in {path.with_suffix('.jsonl')}, and a page in {path}")


def _rows(source: Source, scores: np.ndarray, indices: np.ndarray) -> Iterator[Row]:
    for index in indices.tolist():
        yield {"index": index, "input": name_of(source, index), "score": float(scores[index])}
