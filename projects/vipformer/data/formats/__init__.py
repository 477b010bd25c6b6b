"""Parsers of clouds and meshes. Each raises ValueError, or whatever its library does, for a damaged file."""

from pathlib import Path

from core.data.packed import read_bytes
from core.datasets.npy import read_npy
from projects.vipformer.data.formats import meshes, ply, text
from projects.vipformer.data.formats.shape import Shape, from_columns, points_first
from third_party import pcd

_PARSERS = {
    ".ply": ply.read_ply,
    ".off": meshes.read_off,
    ".obj": meshes.read_obj,
    ".stl": meshes.read_stl,
    ".glb": meshes.read_glb,
    ".pcd": lambda content: Shape(from_columns(pcd.read_fields(content))),
}
SHAPE_SUFFIXES = frozenset((".npy", ".txt", ".xyz", ".pts", *_PARSERS))


def without_suffix(name: str) -> str:
    """A file's path without its suffix."""
    return name.rpartition(".")[0]


def holds_shape(path: Path) -> bool:
    """Whether a file with one of the `SHAPE_SUFFIXES` is meant as a shape. A .txt file may be notes."""
    return path.suffix.lower() != ".txt" or text.is_cloud_text(path)


def read_shape(path: Path) -> Shape:
    """Reads a file with one of the `SHAPE_SUFFIXES`."""
    suffix = path.suffix.lower()
    if suffix in _PARSERS:
        return _PARSERS[suffix](read_bytes(path))
    return Shape(points_first(read_npy(path)) if suffix == ".npy" else text.read_text(path))
