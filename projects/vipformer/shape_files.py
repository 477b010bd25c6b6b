"""Parses clouds and meshes.

Each parser raises ValueError, or whatever its library does, for a damaged file.
"""

import codecs
import io
import itertools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.data import tables
from core.data.npy import read_npy
from core.data.packed import open_file, read_bytes
from core.errors import UserError
from third_party import pcd

TEXT_SUFFIXES = frozenset((".txt", ".xyz", ".pts"))
SHAPE_SUFFIXES = TEXT_SUFFIXES | {".ply", ".off", ".obj", ".npy", ".pcd", ".stl", ".glb"}
_MOST_CHANNELS, _FEWEST_ROWS = 12, 8
_NO_FACES = np.empty((0, 3), np.int64)


class Shape(NamedTuple):
    """Vertices [V, 3 + extra channels], and triangles [F, 3], of which a cloud has none."""

    vertices: np.ndarray
    faces: np.ndarray = _NO_FACES


def read_shape(path: Path) -> Shape:
    """The file, by its suffix."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return Shape(_points_first(read_npy(path)))
    if suffix in TEXT_SUFFIXES:
        return Shape(_read_text(path))
    if suffix == ".pcd":
        return Shape(_named_columns(pcd.read_fields(read_bytes(path))))
    return _read_mesh(read_bytes(path), suffix[1:])


def _points_first(array: np.ndarray) -> np.ndarray:
    """[N, C] from that, from [C, N] or from a batch of one."""
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim == 2 and 3 <= len(array) <= _MOST_CHANNELS and array.shape[1] > max(9, len(array)):
        array = array.T
    if array.ndim != 2 or not 3 <= array.shape[1] <= _MOST_CHANNELS or array.dtype.kind not in "fiu":
        raise ValueError(f"it is {array.dtype} {list(array.shape)}, not numbers [N, 3] or [3, N]")
    return np.array(array, np.float64)


def _named_columns(columns: dict[str, np.ndarray]) -> np.ndarray:
    """x, y and z, then the others in their order."""
    columns = {name.lower(): x for name, x in columns.items()}
    if not {"x", "y", "z"} <= columns.keys():
        raise ValueError(f"it has the fields {', '.join(columns)}, and not x, y and z")
    first = [columns.pop(name) for name in "xyz"]
    with np.errstate(invalid="ignore"):  # A packed colour may be any bits, those of a NaN too.
        return np.column_stack([*first, *columns.values()]).astype(np.float64)


def _numbers(line: str) -> list[float] | None:
    try:
        return [float(cell.replace(",", ".")) for cell in tables.fields(line)]
    except ValueError:
        return None


def is_cloud_text(path: Path) -> bool:
    """Whether a .txt file starts as rows of coordinates do, and not as notes, lists or a matrix."""
    try:
        rows = [_numbers(line) for _, line in itertools.islice(tables.lines(path), _FEWEST_ROWS + 4)]
    except UserError:
        return False
    return sum(row is not None and len(row) >= 3 for row in rows) >= _FEWEST_ROWS


def _read_text(path: Path) -> np.ndarray:
    """A point a line, after any comments, a header of names or a count of points."""
    names, promised, lines = list[str](), None, tables.lines(path)
    for number, line in lines:
        row = _numbers(line)
        if row is not None and len(row) >= 3:
            break
        if row is None:
            names = [name.lower() for name in tables.fields(line.lstrip("#/ "))]
        elif len(row) == 1:
            promised = row[0]
        else:
            raise ValueError(f"line {number} has {len(row)} numbers, and a point has three or more")
    else:
        raise ValueError("it has no line of three or more numbers")
    points = _quickly(path, number - 1, line, len(row))
    if points is None:
        points = np.array([row, *(_row(line, number, len(row)) for number, line in lines if line[0] != "#")])
    if promised not in (None, len(points)):
        raise ValueError(f"its first line promises {promised:g} points, but {len(points)} follow")
    is_named = len(set(names)) == len(row) and {"x", "y", "z"} <= set(names)
    return _named_columns(dict(zip(names, points.T, strict=True))) if is_named else points


def _quickly(path: Path, skipped: int, first: str, width: int) -> np.ndarray | None:
    """numpy's parser is a hundred times faster, for the files that it can read."""
    separator = "," if first.count(",") == width - 1 else None
    try:
        with (
            io.TextIOWrapper(open_file(path), tables.encoding_of(path)) as file,
            warnings.catch_warnings(action="ignore"),
        ):
            points = np.loadtxt(file, delimiter=separator, skiprows=skipped, ndmin=2)
    except ValueError:
        return None
    return points if points.shape[1] == width else None


def _row(line: str, number: int, width: int) -> list[float]:
    row = _numbers(line)
    if row is None or len(row) != width:
        raise ValueError(f"line {number} does not have {width} numbers, as those before it do")
    return row


def _plain_text(content: bytes) -> bytes:
    """OBJ or OFF text as trimesh takes it: ASCII and single spaces, without comments or broken lines."""
    encoding = "utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    text = re.sub(r"\\[ \t]*\r?\n", " ", content.decode(encoding, "replace"))
    lines = (" ".join(line.partition("#")[0].split()) for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line).encode("ascii", "replace")


def _plain_header(content: bytes) -> bytes:
    """A PLY file without its comments, which exporters write in any encoding."""
    header, end, body = content.removeprefix(codecs.BOM_UTF8).partition(b"end_header")
    kept = (b" ".join(line.split()) for line in header.splitlines())
    return b"".join(x + b"\n" for x in kept if x and not x.startswith((b"comment", b"obj_info"))) + end + body


def _check_length(content: bytes) -> None:
    """trimesh reads as much of a text file as there is, so one that was cut short would go unnoticed."""
    header, _, body = content.partition(b"end_header")
    if content.startswith(b"ply") and b"format ascii" in header:
        counts = re.findall(rb"element\s+\w+\s+(\d+)", header)
    elif match := re.match(rb"\w*OFF\s*(\d+)\s+(\d+)\s+\d+", content):
        counts, body = list(match.groups()), content[match.end() :]
    else:
        return
    promised, found = sum(map(int, counts)), sum(bool(line.strip()) for line in body.splitlines())
    if found < promised:
        raise ValueError(f"its header promises {promised} lines, but {found} follow")


def _prepared(content: bytes, kind: str) -> bytes:
    if kind == "glb" and re.search(rb"KHR_draco_mesh_compression|EXT_meshopt_compression", content):
        raise ValueError("its meshes are compressed. Export it without Draco or meshopt")
    is_binary_stl = len(content) == 84 + 50 * int.from_bytes(content[80:84], "little")
    if kind in ("obj", "off") or (kind == "stl" and not is_binary_stl):
        content = _plain_text(content)
        if kind == "stl" and b"endsolid" not in content[-1000:].lower():
            raise ValueError("it is cut short, or is no STL file")
    elif kind == "ply":
        content = _plain_header(content)
    _check_length(content)
    return content


def _read_mesh(content: bytes, kind: str) -> Shape:
    import trimesh

    scene = trimesh.load_scene(io.BytesIO(_prepared(content, kind)), kind, process=False, skip_materials=True)
    # A GLB's nodes place, scale and repeat its meshes.
    parts = scene.dump() if kind == "glb" else list(scene.geometry.values())
    if kind == "ply" and len(parts) == 1 and not len(getattr(parts[0], "faces", ())):
        table = parts[0].metadata["_ply_raw"]["vertex"]["data"]
        names = table.keys() if isinstance(table, dict) else table.dtype.names
        return Shape(_named_columns({name: np.asarray(table[name]) for name in names}))
    starts = np.cumsum([0, *(len(part.vertices) for part in parts)])
    faces = [
        np.reshape(getattr(x, "faces", _NO_FACES), (-1, 3)) + start
        for x, start in zip(parts, starts, strict=False)
    ]
    vertices = np.concatenate([np.empty((0, 3)), *(part.vertices for part in parts)])
    return Shape(vertices, np.concatenate([_NO_FACES, *faces]).astype(np.int64))
