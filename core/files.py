"""Writes that leave either the old file or the whole new one, even after a power cut."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.errors import RunError, UserError
from core.paths import MISTAKES

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failed write (a full disk, say) by the file's name."""
    try:
        yield
    except OSError as error:
        kind = UserError if error.errno in MISTAKES else RunError
        raise kind(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "The files saved before it are whole. Fix that, then run the same command again."
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. When the body succeeds, that file is synced and becomes `path`."""
    draft = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            sync(draft)
            draft.replace(path)
            sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def write_json(path: Path, value: Any) -> None:
    """Atomically writes `value`, indented."""
    with replacing(path) as draft:
        draft.write_text(to_json(value, indent=2) + "\n")


def read_json(path: Path, kind: type = dict) -> Any:
    """A JSON object, or with `kind` a list, from a file in any Unicode encoding."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(value, kind):
        raise UserError(f"{path} should hold a JSON {'object' if kind is dict else 'list'}.")
    return value
