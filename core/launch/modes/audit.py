"""--mode=audit: the training examples that a trained model fits worst, which is where wrong labels show."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from tqdm import tqdm

from core.data import Source, Spec, evaluation_batches, name_of
from core.errors import UserError, abridge
from core.files import replacing, to_json
from core.launch.job import Job
from core.launch.loading import data_for
from core.launch.modes.evaluate import as_variables, trained_task
from core.model import Variables
from core.reporting import Html, Tile, gallery, table, titled
from core.reporting.pages import save_figures, write_report
from core.storage import Weights
from core.task import Task
from core.train import gradient_norms, make_per_example_fn
from core.train.per_example import PerExampleFn

_PICTURED = 24
_PRINTED = 10


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A line of audit.jsonl. Rank 1 is the largest."""

    input: str
    index: int
    loss: float
    grad_norm: float
    loss_rank: int
    grad_norm_rank: int

    @property
    def figures(self) -> str:
        return f"loss {self.loss:.3g}, norm {self.grad_norm:.3g}"


def audit(job: Job) -> None:
    """Writes audit.jsonl, by the sum of the ranks of loss and gradient norm, and adds to the report."""
    weights = job.trained_weights()
    task, tensors = trained_task(job, weights, weights.spec)
    per_example = make_per_example_fn(task)
    variables = as_variables(task, tensors, job.device)
    data = data_for(job, weights, to_score=False)
    _check_same_data(weights, data.spec)
    source = data.splits["train"]

    losses, norms = _losses_and_norms(job, per_example, variables, source).T
    loss_ranks = _ranks(losses)
    norm_ranks = _ranks(norms)
    # By the sum of the two ranks, and among equals by the loss.
    order = np.lexsort((loss_ranks, loss_ranks + norm_ranks)).tolist()

    def entry(index: int) -> _Entry:
        return _Entry(
            input=name_of(source, index),
            index=index,
            loss=float(losses[index]),
            grad_norm=float(norms[index]),
            loss_rank=int(loss_ranks[index]),
            grad_norm_rank=int(norm_ranks[index]),
        )

    workdir = job.make_workdir()
    path = workdir.path / "audit.jsonl"
    with replacing(path) as draft, draft.open("w") as file:
        for index in order:
            file.write(to_json(dataclasses.asdict(entry(index))) + "\n")
    worst = [entry(index) for index in order[:_PICTURED]]
    save_figures(workdir, [_figure(task, source, worst)], audit=True)
    write_report(workdir)
    for example in worst[:_PRINTED]:
        print(f"{example.figures}: {example.input}")
    print(f"Saved all {len(order):,} in {path}, and pictures of the first in {workdir.report_file}")


def _ranks(values: np.ndarray) -> np.ndarray:
    """1 for the largest of `values` [N], and so on. NaN counts as larger than any number."""
    largest_first = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")
    return largest_first.argsort() + 1


def _check_same_data(weights: Weights, spec: Spec) -> None:
    """The numbers of examples may differ, since a user audits again after mending some labels."""
    counts = ("examples", "class_counts", "labelled")
    changed = [
        key for key, value in weights.spec.items() if key not in counts and value != spec.get(key, value)
    ]
    if changed:
        raise UserError(f"{weights.origin} was trained on other data: its {abridge(changed)} differ.")


def _losses_and_norms(
    job: Job, per_example: PerExampleFn, variables: Variables, source: Source
) -> np.ndarray:
    """[N, 2]: each example's loss, and the norm of its gradient."""
    batches = evaluation_batches(
        source, job.config.eval.batch_size, workers=job.config.data.workers, device=job.device
    )
    parts = []
    with (
        contextlib.closing(batches),
        tqdm(total=len(source), unit=" examples", disable=None, leave=False) as bar,
    ):
        for batch in batches:
            for losses, grads in per_example(variables, batch):
                parts.append(torch.stack([losses, gradient_norms(grads)], 1).cpu())
                bar.update(len(losses))
    return torch.cat(parts).numpy()


def _figure(task: Task, source: Source, worst: Sequence[_Entry]) -> Html:
    title = "The training examples that fit worst"
    if task.show is None:
        header = [field.name for field in dataclasses.fields(_Entry)]
        return titled(title, table(header, map(dataclasses.astuple, worst)))
    batch = source.read(np.array([example.index for example in worst]), None)
    tiles = []
    for tile, example in zip(task.show(batch), worst, strict=True):
        tiles.append(Tile(tile.pixels, f"labelled {tile.caption}\n{example.figures}\n{example.input}"))
    return gallery(title, tiles)
