"""PLY files. trimesh cannot read a binary one whose faces differ in size, which is what Blender exports."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from projects.vipformer.formats.shape import Shape, from_columns

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_OLD_TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f"}
_Columns = dict[str, Any]
"""By property: an array [rows] or, for lists, [rows, length] or a list of rows."""


class _Property(NamedTuple):
    """A value, or a list of them after its length."""

    name: str
    dtype: np.dtype
    length: np.dtype | None


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def read_ply(content: bytes) -> Shape:
    """A cloud with all its properties or, if there are faces, a mesh."""
    end = re.search(rb"end_header[ \t]*(\r\n|\n|\r)", content)
    if end is None:
        raise ValueError("it has no PLY header")
    encoding, elements = _header(content[: end.start()])
    read = _text_columns if encoding == "ascii" else _binary_columns
    found = dict(read(content[end.end() :], elements))
    if "vertex" not in found:
        raise ValueError("it has no points")
    vertices = from_columns(found["vertex"])
    if "face" not in found:
        return Shape(vertices)
    return Shape(vertices[:, :3], vertices[:, :3][_triangles(found["face"], len(vertices))])


def _triangles(faces: _Columns, vertices: int) -> np.ndarray:
    from trimesh.geometry import triangulate_quads

    polygons = faces.get("vertex_indices", faces.get("vertex_index"))
    if polygons is None:
        raise ValueError("its faces have no vertex_indices")
    corners = np.reshape(triangulate_quads(polygons), (-1, 3)).astype(np.int64)
    if ((corners < 0) | (corners >= vertices)).any():
        raise ValueError("a face has a vertex that the file lacks")
    return corners


def _header(text: bytes) -> tuple[str, list[_Element]]:
    """The encoding, and the elements that have rows."""
    lines = [line.decode("latin1").split() for line in text.removeprefix(codecs.BOM_UTF8).splitlines()]
    encoding = next((words[1] for words in lines if words[:1] == ["format"]), "")
    if encoding not in _ORDERS:
        raise ValueError("its header names no known format")

    def dtype(name: str) -> np.dtype:
        found = np.dtype(_OLD_TYPES.get(name, name))
        if found.kind not in "fiu":
            raise ValueError(f"its header has the type {name}")
        return found.newbyteorder(_ORDERS[encoding])

    elements: list[_Element] = []
    for words in lines:
        match words:
            case ["element", name, rows] if rows.isdecimal():
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length, kind, name] if elements:
                elements[-1].properties.append(_Property(name, dtype(kind), dtype(length)))
            case ["property", kind, name] if elements:
                elements[-1].properties.append(_Property(name, dtype(kind), None))
            case ["element" | "property", *_]:
                raise ValueError(f"its header has the line {' '.join(words)[:60]!r}")
    return encoding, [element for element in elements if element.rows and element.properties]


def _text_columns(body: bytes, elements: list[_Element]) -> Iterator[tuple[str, _Columns]]:
    lines = [line for line in body.splitlines() if line.strip()]
    promised = sum(element.rows for element in elements)
    if len(lines) < promised:
        raise ValueError(f"its header promises {promised} lines, but {len(lines)} follow")
    start = 0
    for element in elements:
        rows = [line.split() for line in lines[start : start + element.rows]]
        start += element.rows
        if element.name == "vertex":
            yield element.name, _text_vertices(rows, element.properties)
        elif element.name == "face":
            cells = zip(*(_text_face(row, element.properties) for row in rows), strict=True)
            yield element.name, {x.name: list(own) for x, own in zip(element.properties, cells, strict=True)}


def _text_vertices(rows: list[list[bytes]], properties: list[_Property]) -> _Columns:
    if min(map(len, rows)) < len(properties):
        raise ValueError(f"a vertex has fewer than its {len(properties)} values")
    table = np.array([row[: len(properties)] for row in rows], np.float64)
    with np.errstate(over="ignore"):  # The caller refuses what is not finite.
        return {
            x.name: column.astype(x.dtype) if x.dtype.kind == "f" else column
            for x, column in zip(properties, table.T, strict=True)
        }


def _text_face(row: list[bytes], properties: list[_Property]) -> Iterator[list[float]]:
    place = 0
    for each in properties:
        length = 1
        if each.length is not None:
            length = int(row[place])
            place += 1
        if not 0 <= length <= len(row) - place:
            raise ValueError("a face is cut short")
        yield [float(cell) for cell in row[place : place + length]]
        place += length


def _binary_columns(body: bytes, elements: list[_Element]) -> Iterator[tuple[str, _Columns]]:
    place = 0
    for element in elements:
        least = sum((x.dtype if x.length is None else x.length).itemsize for x in element.properties)
        if element.rows * least > len(body) - place:
            raise ValueError(f"its header promises {element.rows} of {element.name}, but it is cut short")
        columns, place = _even_rows(body, place, element) or _uneven_rows(body, place, element)
        yield element.name, columns
    if body[place:].strip(b"\0\r\n "):
        raise ValueError("it has more data than its header describes")


def _even_rows(body: bytes, start: int, element: _Element) -> tuple[_Columns, int] | None:
    """All rows at once, and where they end, if each list is as long as in the first row."""
    first, _ = _uneven_rows(body, start, element._replace(rows=1))
    fields: list[Any] = []
    lengths = {}
    for each in element.properties:
        if each.length is None:
            fields.append((each.name, each.dtype))
        else:
            length = len(first[each.name][0])
            lengths[f"{each.name} length"] = length
            fields += [(f"{each.name} length", each.length), (each.name, each.dtype, (length,))]
    row = np.dtype(fields)
    end = start + element.rows * row.itemsize
    if end > len(body):
        return None
    table = np.frombuffer(body, row, element.rows, start)
    if any((table[name] != length).any() for name, length in lengths.items()):
        return None
    return {each.name: table[each.name] for each in element.properties}, end


def _uneven_rows(body: bytes, place: int, element: _Element) -> tuple[_Columns, int]:
    columns: _Columns = {each.name: [] for each in element.properties}
    try:
        for _ in range(element.rows):
            for each in element.properties:
                length = 1
                if each.length is not None:
                    length = max(0, int(np.frombuffer(body, each.length, 1, place)[0]))
                    place += each.length.itemsize
                columns[each.name].append(np.frombuffer(body, each.dtype, length, place))
                place += length * each.dtype.itemsize
    except ValueError as error:
        raise ValueError(f"it is cut short in a {element.name}") from error
    return columns, place
