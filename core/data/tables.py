"""Text files as people save them: in any common encoding, with any line ends."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from core.errors import UserError

__all__ = ["encoding_of", "lines"]


def encoding_of(path: Path) -> str:
    """UTF-16 if the file starts with its mark, else UTF-8 with or without one."""
    try:
        with path.open("rb") as file:
            return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number from 1."""
    number = 0
    try:
        with path.open(encoding=encoding_of(path)) as file:
            for number, line in enumerate(file, 1):
                if text := line.strip():
                    yield number, text
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text, after line {number}. Save it as UTF-8.") from error
