"""Writes manifest.csv, which `data.table` takes back."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from core.data import Data, Source, packed
from core.data.environments import ENVIRONMENT, environments_of
from core.data.file_list import FileList
from core.data.sampling import base_rows
from core.datasets.columns import CLASS_ORDER, FOLD
from core.datasets.labels import in_usual_order
from core.files import replacing
from core.paths import user_path
from core.spreadsheets import csv_text


def write_manifest(path: Path, data: Data, options: ConfigDict) -> bool:
    """Writes a row for each example of each split, and says whether the examples are files that allow that.

    A source gives its `manifest_row(index)`, whose "file" is a path. Or else its `inputs()` are files, with
    any `class_labels()` and `groups()`. Its `classes` name the labels if the spec does not.
    The file, and any other `Path`, is written relative to `data.root`, or to the top of its archives.
    """
    splits = data.listed or data.splits
    bases = [base_rows(source)[0] for source in splits.values()]
    if data.generated or not all(map(_has_files, bases)):
        return False
    root = user_path(options.root)
    classes = data.spec.get("classes") or list(getattr(bases[0], "classes", []))
    header = dict.fromkeys(["file", "label", "split"])
    used: set[str] = set()
    environments = data.spec.get("environments", [])
    for source in splits.values():
        for row in _rows(source, classes, environments):
            header |= dict.fromkeys(row)
            used.add(row.get("label", ""))
    if "fold" in data.spec:
        header[FOLD] = None
    # A name that starts with a bracket would be taken for a list, unless the classes are listed.
    has_brackets = any(name.startswith("[") for name in classes)
    needs_order = classes and (has_brackets or classes != in_usual_order(used - {""}, by_value=True))
    extra = {CLASS_ORDER: json.dumps(classes, ensure_ascii=False) if needs_order else ""}
    columns = [*header, CLASS_ORDER]
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.write(csv_text([columns]))
        for split, source in splits.items():
            marks = {"split": split, FOLD: data.spec.get("fold", "") if split == "val" else ""}
            for row in _rows(source, classes, environments):
                paths = {name: str(x) for name, x in row.items() if name == "file" or isinstance(x, Path)}
                paths = {key: packed.path_in_cache(x) or os.path.relpath(x, root) for key, x in paths.items()}
                cells = marks | row | paths | extra
                file.write(csv_text([[cells.get(name, "") for name in columns]]))
                extra = {}
    return True


def _has_files(base: Any) -> bool:
    return hasattr(base, "manifest_row") or (hasattr(base, "inputs") and isinstance(base.inputs(), FileList))


def _rows(source: Source, classes: list[str], environments: list[str]) -> Iterator[dict[str, Any]]:
    numbers = environments_of(source) if environments else None
    for place, row in enumerate(_own_rows(source, classes)):
        yield row if numbers is None else row | {ENVIRONMENT: [*environments, ""][numbers[place]]}


def _own_rows(source: Source, classes: list[str]) -> Iterator[dict[str, Any]]:
    base, indices = base_rows(source)
    if hasattr(base, "manifest_row"):
        yield from map(base.manifest_row, indices.tolist())
        return
    labels = base.class_labels() if hasattr(base, "class_labels") else np.full(len(base), -1)
    groups = base.groups() if hasattr(base, "groups") else None
    for index, file in zip(indices.tolist(), base.inputs().take(indices).paths(), strict=True):
        if labels.ndim == 2:
            label = json.dumps([classes[x] for x in np.flatnonzero(labels[index])], ensure_ascii=False)
        else:
            label = classes[labels[index]] if classes and labels[index] >= 0 else ""
        yield {"file": file, "label": label} | ({} if groups is None else {"group": groups[index]})
