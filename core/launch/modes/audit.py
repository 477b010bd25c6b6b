"""--mode=audit: the training examples that a trained model fits worst, which is where wrong labels show."""

import contextlib

import numpy as np
import torch
from tqdm import tqdm

from core.data import Source, Spec, evaluation_batches, name_of
from core.errors import UserError, abridge
from core.launch.job import Job
from core.launch.loading import data_for
from core.launch.modes.evaluate import as_variables, trained_task
from core.launch.modes.showing import Row, examples_figure, write_rows
from core.model import Variables
from core.reporting.pages import save_figures, write_report
from core.storage import Weights
from core.train import gradient_norms, make_per_example_fn
from core.train.per_example import PerExampleFn

_PICTURED = 24
_PRINTED = 10
_FIGURES = "loss {loss:.3g}, norm {grad_norm:.3g}"


def audit(job: Job) -> None:
    """Writes audit.jsonl, by the sum of the ranks of loss and gradient norm, and adds to the report."""
    weights, task, tensors = trained_task(job)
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
    columns = {"loss": losses, "grad_norm": norms, "loss_rank": loss_ranks, "grad_norm_rank": norm_ranks}

    def row(index: int) -> Row:
        figures = {name: column[index].item() for name, column in columns.items()}
        return {"input": name_of(source, index), "index": index, **figures}

    workdir = job.make_workdir()
    path = workdir.path / "audit.jsonl"
    write_rows(path, map(row, order))
    worst = [row(index) for index in order[:_PICTURED]]
    caption = "labelled {caption}\n" + _FIGURES + "\n{input}"
    figure = examples_figure(task, source, "The training examples that fit worst", worst, caption)
    save_figures(workdir, figure, audit=True)
    write_report(workdir)
    for example in worst[:_PRINTED]:
        print(f"{_FIGURES.format_map(example)}: {example['input']}")
    print(f"Saved all {len(order):,} in {path}, and pictures of the first in {workdir.report_file}")


def _ranks(values: np.ndarray) -> np.ndarray:
    """1 for the largest of `values` [N], and so on. NaN counts as larger than any number."""
    largest_first = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")
    return largest_first.argsort() + 1


def _check_same_data(weights: Weights, spec: Spec) -> None:
    """The numbers of examples may differ, since a user audits again after mending some labels."""
    counts = ("examples", "class_counts", "labelled")
    changed = [key for key, then in weights.spec.items() if key not in counts and then != spec.get(key, then)]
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
