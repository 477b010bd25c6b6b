"""--mode=audit: the training examples that a trained model fits worst, which is where wrong labels show."""

import contextlib

import numpy as np
import torch
from tqdm import tqdm

from core.data import evaluation_batches, name_of
from core.errors import UserError, abridge
from core.launch.applying import as_variables, load_data, trained_task
from core.launch.job import Job
from core.reporting.figures import Tile, gallery, titled
from core.reporting.markup import table
from core.reporting.pages import save_figures, write_report
from core.storage.atomic import replacing, to_json
from core.train import gradient_norms, make_per_example_fn

_SHOWN, _PRINTED = 24, 10


def audit(job: Job) -> None:
    """Writes audit.jsonl, by the sum of the ranks of loss and gradient norm, and adds to the report."""
    weights = job.trained_weights()
    task, tensors = trained_task(job, weights, weights.spec)
    per_example, variables = make_per_example_fn(task), as_variables(task, tensors, job.device)
    data = load_data(job, None, weights.spec)
    if changed := [
        key for key in weights.spec if key != "examples" and weights.spec[key] != data.spec.get(key)
    ]:
        raise UserError(f"{weights.origin} was trained on other data: its {abridge(changed)} differ.")
    source, parts = data.splits["train"], []
    batches = evaluation_batches(
        source, job.config.eval.batch_size, workers=job.config.data.workers, device=job.device
    )
    with (
        contextlib.closing(batches),
        tqdm(total=len(source), unit=" examples", disable=None, leave=False) as bar,
    ):
        for losses, grads in (chunk for batch in batches for chunk in per_example(variables, batch)):
            parts.append(torch.stack([losses, gradient_norms(grads)], 1).cpu())
            bar.update(len(losses))
    scores = torch.cat(parts).numpy()
    ranks = (-np.nan_to_num(scores, nan=np.inf)).argsort(0, kind="stable").argsort(0) + 1
    order = np.lexsort((ranks[:, 0], ranks.sum(1)))

    def entry(index: int) -> dict[str, object]:
        figures = zip(
            ("loss", "grad_norm", "loss_rank", "grad_norm_rank"),
            scores[index].tolist() + ranks[index].tolist(),
            strict=True,
        )
        return {"input": name_of(source, index), "index": int(index), **dict(figures)}

    workdir = job.make_workdir()
    with replacing(path := workdir.path / "audit.jsonl") as draft, draft.open("w") as file:
        file.writelines(to_json(entry(index)) + "\n" for index in order)
    top, title = [entry(index) for index in order[:_SHOWN]], "The training examples that fit worst"
    lines = [f"loss {x['loss']:.3g}, norm {x['grad_norm']:.3g}\n{x['input']}" for x in top]
    if task.show:
        tiles = task.show(source.read(order[:_SHOWN], None))
        figure = gallery(
            title,
            (Tile(x.pixels, f"labelled {x.caption}\n{line}") for x, line in zip(tiles, lines, strict=True)),
        )
    else:
        figure = titled(title, table(list(top[0]), (list(x.values()) for x in top)))
    save_figures(workdir, [figure], audit=True)
    write_report(workdir)
    print("\n".join(line.replace("\n", ": ", 1) for line in lines[:_PRINTED]))
    print(f"Saved all {len(order):,} in {path}, and pictures of the first in {workdir.report_file}")
