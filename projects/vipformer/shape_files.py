"""Picks the parser of a cloud or a mesh by the file's suffix."""

from pathlib import Path

from core.data.packed import read_bytes
from core.datasets.npy import read_npy
from projects.vipformer.data.formats import meshes
from projects.vipformer.data.formats import ply
from projects.vipformer.data.formats import text
from projects.vipformer.data.formats.shape import Shape, from_columns, points_first
from third_party import pcd


def _read_pcd(content: bytes) -> Shape:
    return Shape(from_columns(pcd.read_fields(content)))


_PARSERS = {
    ".ply": ply.read_ply,
    ".off": meshes.read_off,
    ".obj": meshes.read_obj,
    ".stl": meshes.read_stl,
    ".glb": meshes.read_glb,
    ".pcd": _read_pcd,
}
TEXT_SUFFIXES = frozenset((".txt", ".xyz", ".pts"))
SHAPE_SUFFIXES = TEXT_SUFFIXES | {".npy", *_PARSERS}


def without_suffix(name: str) -> str:
    """A file's path without its suffix."""
    return name.rpartition(".")[0]


def holds_shape(path: Path) -> bool:
    """Whether a file with one of the `SHAPE_SUFFIXES` is meant as a shape. A .txt file may be notes."""
    return path.suffix.lower() != ".txt" or text.is_cloud_text(path)


def read_shape(path: Path) -> Shape:
    """Raises ValueError, or whatever the parser's library does, for a damaged file."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return Shape(points_first(read_npy(path)))
    if suffix in TEXT_SUFFIXES:
        return Shape(text.read_text(path))
    return _PARSERS[suffix](read_bytes(path))
