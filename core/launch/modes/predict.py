"""--mode=predict: a JSON object for each input, and embeddings in bulk."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from core import distributed, rng
from core.datasets.archives import holds_only_archives, is_archive, unpacked
from core.errors import UserError
from core.files import replacing, to_json
from core.inference import PredictionRow, Runner
from core.isolation import isolated
from core.launch.job import Job
from core.launch.modes.evaluate import make_runner, trained_task
from core.paths import user_path
from core.spreadsheets import saving_csv
from core.task import Task


def opened_input(job: Job, path: Path) -> Path:
    """The input itself or, for an archive or a folder of archives, a folder with what is in them."""
    if is_archive(path) or holds_only_archives(path):
        return unpacked(path, job.config.data.cache_dir, job.project.packed_suffixes)
    return path


def predictions(
    task: Task, runner: Runner, path: Path | None, flags: Mapping[str, str], *, embed: bool
) -> Iterator[PredictionRow]:
    """The task's rows for a file or a folder. With `embed`, each has an "embedding"."""
    if task.predict is None:
        raise UserError("This task has no predict function.")
    with isolated(rng.key(0, "predict"), runner.device, task.blueprint.default_dtype):
        for row in task.predict(runner, path, {**flags, "embed": "true"} if embed else flags):
            if embed and "embedding" not in row:
                raise UserError(f"These predictions have no embedding, only {', '.join(row)}.")
            yield row


def saving_embeddings(rows: Iterable[PredictionRow], path: Path) -> Iterator[PredictionRow]:
    """Moves each row's embedding into a float32 .npy file [N, D], and numbers the row as "row"."""
    if path.suffix != ".npy":
        raise UserError(f"--output is a .npy file for embeddings or a .csv file for predictions, not {path}.")
    with replacing(path) as draft, draft.open("wb") as file:

        def write_header(count: int, width: int) -> None:
            # numpy pads a header so that the first axis can grow in place.
            file.seek(0)
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
            np.lib.format.write_array_header_1_0(file, header)

        count = 0
        width = 0
        for row in rows:
            embedding = np.asarray(row["embedding"], "<f4")
            if count == 0:
                width = len(embedding)
                write_header(0, width)
            file.write(embedding.reshape(width).tobytes())
            yield {name: value for name, value in row.items() if name != "embedding"} | {"row": count}
            count += 1
        write_header(count, width)


def predict_and_print(job: Job) -> None:
    """Prints the task's predictions for --input, a JSON object a line."""
    request = job.request
    weights, task, tensors = trained_task(job)
    path = opened_input(job, user_path(request.input)) if request.input else None
    as_table = request.output.lower().endswith(".csv")
    embed = request.embed or bool(request.output and not as_table)
    flags = {"weights": weights.origin, **request.predict_flags}
    rows = predictions(task, make_runner(job, task, tensors), path, flags, embed=embed)
    if request.output and distributed.is_main():
        saving = saving_csv if as_table else saving_embeddings
        rows = saving(rows, user_path(request.output))
    for row in rows:
        if distributed.is_main():
            print(to_json(row))
