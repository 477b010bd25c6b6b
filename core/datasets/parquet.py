"""The Hugging Face hub's Parquet files, which hold each image's bytes beside its label."""

import functools
import io
import json
import logging
import tarfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from core.data.cache import cached_folder, stamp
from core.data.split_names import split_in_name, split_named
from core.datasets.archives import unpacked
from core.datasets.scanning import Scan
from core.datasets.tables import open_parquet
from core.errors import UserError

_log = logging.getLogger(__name__)
_ROWS_AT_ONCE = 64


def with_embedded_files(scan: Scan) -> list[Path]:
    """The Parquet files that hold the examples, unless as many files lie beside them."""
    paths = [scan.files.root / name for name in scan.others if name.lower().endswith(".parquet")]
    rows = {path: file.metadata.num_rows for path in paths if _file_columns(file := open_parquet(path))}
    return list(rows) if sum(rows.values()) > len(scan.files) else []


def has_class_names(path: Path) -> bool:
    """Whether the labels are the hub's `ClassLabel`s, each of which is one class whatever marks it has."""
    return b'"ClassLabel"' in (open_parquet(path).schema_arrow.metadata or {}).get(b"huggingface", b"")


def _file_columns(file: Any) -> list[str]:
    """Those of raw bytes, or of the hub's {"bytes", "path"}."""
    types = {field.name: str(field.type) for field in file.schema_arrow}
    return [
        name
        for name, kind in types.items()
        if kind.endswith("binary") or (kind.startswith("struct<") and "bytes:" in kind)
    ]


def converted(paths: Sequence[Path], root: Path, suffixes: Collection[str], cache_dir: str) -> Path:
    """A folder with the embedded files, and a table of their other cells."""
    names = [path.relative_to(root) for path in paths]  # They give the splits, wherever their links lead.
    key = stamp(paths, repr([names, sorted(suffixes)]))
    write = functools.partial(_convert, root, names, suffixes)
    return unpacked(cached_folder(cache_dir, f"parquet-{key}", write), cache_dir, suffixes)


def _convert(root: Path, names: Sequence[Path], suffixes: Collection[str], folder: Path) -> None:
    _log.info("Copying the files out of %d Parquet files, once.", len(names))
    splits = {name: next(filter(None, map(split_in_name, name.parts[::-1])), "") for name in names}
    with tarfile.open(folder / "files.tar", "w") as archive, (folder / "labels.jsonl").open("w") as table:
        for name, split in splits.items():
            if not split and any(splits.values()):
                raise UserError(
                    f"{root / name} is named for none of train, val and test. Rename it, or leave it out "
                    f"with data.ignore={name.name}."
                )
            shard = name.with_suffix("")
            for number, (content, suffix, cells) in enumerate(_rows(root / name)):
                member = tarfile.TarInfo(f"{shard}/{number:07d}{suffix if suffix in suffixes else '.png'}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
                # The hub calls a set's only file train, even if a column divides it.
                own = split_named(str(cells.get("split"))) if set(splits.values()) == {"train"} else None
                row = cells | {"file": member.name} | ({"split": own or split} if split else {})
                table.write(json.dumps(row, default=str) + "\n")


def _rows(path: Path) -> Iterator[tuple[bytes, str, dict[str, Any]]]:
    """Each row's file, that file's suffix, and the other cells, with class names for class numbers."""
    file = open_parquet(path)
    column, *others = _file_columns(file)
    if others:
        raise UserError(f"{path} has several columns of files: {' and '.join([column, *others])}. Keep one.")
    try:
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            for cells in batch.to_pylist():
                stored = cells.pop(column)
                stored = stored if isinstance(stored, dict) else {"bytes": stored}
                named = {key: _named(cell, features.get(key)) for key, cell in cells.items()}
                yield stored["bytes"] or b"", Path(stored.get("path") or "").suffix.lower(), named
    except (OSError, ValueError, IndexError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _named(cell: Any, feature: Any) -> Any:
    """A `ClassLabel`'s name, or a list of them. The hub writes −1 for a label that is withheld."""
    if isinstance(cell, list):
        inner = feature[0] if isinstance(feature, list) else (feature or {}).get("feature")
        return [_named(each, inner) for each in cell]
    if isinstance(cell, int) and isinstance(feature, dict) and "names" in feature:
        return feature["names"][cell] if cell >= 0 else None
    return cell
