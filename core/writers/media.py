"""The pictures and texts of each evaluation, which a workdir keeps as media/step-<N>/<split>/<name>."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from core.files import replacing

SUFFIXES = (".png", ".txt", ".md")


def _folder(workdir: Path, step: int) -> Path:
    return workdir / "media" / f"step-{step:09d}"


def save(workdir: Path, step: int, files: Mapping[str, str | bytes]) -> bool:
    """Saves those of an evaluator's files that are pictures or texts, and gives whether there were any."""
    chosen = {name: content for name, content in files.items() if name.lower().endswith(SUFFIXES)}
    for name, content in chosen.items():
        encoded = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        with replacing(_folder(workdir, step) / name) as draft:
            draft.write_bytes(encoded)
    return bool(chosen)


def files_of(workdir: Path, step: int) -> dict[str, Path]:
    """A step's files, by "<split>/<name>" without the suffix."""
    folder = _folder(workdir, step)
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)
    return {str(file.relative_to(folder).with_suffix("")): file.resolve() for file in files}


def text_of(file: Path) -> str | None:
    """None for a picture."""
    return None if file.suffix.lower() == ".png" else file.read_text(encoding="utf-8", errors="replace")


def drop_after(workdir: Path, step: int) -> None:
    """Removes those of the steps that a resumed run is about to repeat."""
    for folder in (workdir / "media").glob("step-*"):
        if folder.name > _folder(workdir, step).name:
            shutil.rmtree(folder)
