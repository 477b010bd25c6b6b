"""PLY files. trimesh cannot read a binary one whose faces differ in size, which is what Blender exports.

A header lists elements, such as "vertex" and "face", each with its number of rows and its properties.
"""

import codecs
import io
import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from projects.vipformer.data.formats.shape import Shape, from_columns

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_C_TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f"}
"""numpy knows the format's other names, such as "double" and "float32"."""
_PADDING = b"\0\x1a\r\n\t "

_Columns: TypeAlias = dict[str, Any]
"""An element's values by property: an array [rows] or, for lists, [rows, length] or a list of rows."""


class _Property(NamedTuple):
    """A value or, if it has a `length_dtype`, a list of values that follows its length."""

    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


def read_ply(content: bytes) -> Shape:
    """A cloud with all its properties or, if there are faces, a mesh."""
    header_end = re.search(rb"end_header[ \t]*(\r\n|\n|\r)", content)
    if header_end is None:
        raise ValueError("it has no PLY header")
    encoding, elements = _read_header(content[: header_end.start()])
    read_body = _read_text_body if encoding == "ascii" else _read_binary_body
    columns = read_body(content[header_end.end() :], elements)
    if "vertex" not in columns:
        raise ValueError("it has no points")
    vertices = from_columns(columns["vertex"])
    if "face" not in columns:
        return Shape(vertices)
    xyz = vertices[:, :3]
    return Shape(xyz, xyz[_triangulate(columns["face"], len(xyz))])


def _triangulate(faces: _Columns, vertex_count: int) -> np.ndarray:
    """Vertex indices [F, 3]."""
    from trimesh.geometry import triangulate_quads

    polygons = faces.get("vertex_indices", faces.get("vertex_index"))
    if polygons is None:
        raise ValueError("its faces have no vertex_indices")
    corners = np.reshape(triangulate_quads(polygons), (-1, 3)).astype(np.int64)
    if ((corners < 0) | (corners >= vertex_count)).any():
        raise ValueError("a face has a vertex that the file lacks")
    return corners


def _read_header(text: bytes) -> tuple[str, list[_Element]]:
    """The encoding, and the elements that have rows."""
    lines = [line.decode("latin1").split() for line in text.removeprefix(codecs.BOM_UTF8).splitlines()]
    encoding = next((words[1] for words in lines if words[:1] == ["format"]), "")
    if encoding not in _BYTE_ORDERS:
        raise ValueError("its header names no known format")
    order = _BYTE_ORDERS[encoding]

    elements: list[_Element] = []
    for words in lines:
        match words:
            case ["element", name, rows] if rows.isdecimal():
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", length_type, value_type, name] if elements:
                listed = _Property(name, _dtype(value_type, order), _dtype(length_type, order))
                elements[-1].properties.append(listed)
            case ["property", value_type, name] if elements:
                elements[-1].properties.append(_Property(name, _dtype(value_type, order), None))
            case ["element" | "property", *_]:
                raise ValueError(f"its header has the line {' '.join(words)[:60]!r}")
    return encoding, [element for element in elements if element.rows and element.properties]


def _dtype(name: str, order: str) -> np.dtype:
    dtype = np.dtype(_C_TYPES.get(name, name))
    if dtype.kind not in "fiu":
        raise ValueError(f"its header has the type {name}")
    return np.dtype(order + dtype.char)


def _read_text_body(body: bytes, elements: list[_Element]) -> dict[str, _Columns]:
    lines = [line for line in body.splitlines() if line.strip(_PADDING)]
    promised = sum(element.rows for element in elements)
    if len(lines) != promised:
        raise ValueError(f"its header promises {promised} lines, but {len(lines)} follow")
    columns = {}
    start = 0
    for element in elements:
        rows = [line.split() for line in lines[start : start + element.rows]]
        start += element.rows
        if element.name == "vertex":
            columns["vertex"] = _text_vertices(rows, element.properties)
        elif element.name == "face":
            columns["face"] = _text_rows(rows, element.properties)
    return columns


def _text_vertices(rows: list[list[bytes]], properties: list[_Property]) -> _Columns:
    if any(prop.length_dtype is not None for prop in properties):  # A list shifts the values that follow it.
        values = _text_rows(rows, properties)
        properties = [prop for prop in properties if prop.length_dtype is None]
        rows = np.hstack([values[prop.name] for prop in properties]).tolist()
    if min(map(len, rows)) < len(properties):
        raise ValueError(f"a vertex has fewer than its {len(properties)} values")
    table = np.array([row[: len(properties)] for row in rows], np.float64)
    columns = {}
    for prop, column in zip(properties, table.T, strict=True):
        # Rounds to the declared precision, as a binary file would. The caller refuses what overflows.
        with np.errstate(over="ignore"):
            columns[prop.name] = column.astype(prop.dtype) if prop.dtype.kind == "f" else column
    return columns


def _text_rows(rows: list[list[bytes]], properties: list[_Property]) -> _Columns:
    columns: _Columns = {prop.name: [] for prop in properties}
    for row in rows:
        for name, _, length_dtype in properties:
            length = 1 if length_dtype is None else int(row.pop(0))
            if not 0 <= length <= len(row):
                raise ValueError("a face or a vertex is cut short")
            columns[name].append([float(cell) for cell in row[:length]])
            del row[:length]
    return columns


def _read_binary_body(body: bytes, elements: list[_Element]) -> dict[str, _Columns]:
    stream = io.BytesIO(body)
    columns = {element.name: _read_binary_element(stream, element) for element in elements}
    if stream.read().strip(_PADDING):
        raise ValueError("it has more data than its header describes")
    return columns


def _read_binary_element(stream: io.BytesIO, element: _Element) -> _Columns:
    """Reads all the rows at once if each list is as long as in the first row, and otherwise one at a time."""
    start = stream.tell()
    first_row = _read_rows(stream, element._replace(rows=1))
    fields: list[Any] = []
    lengths = {}
    for name, dtype, length_dtype in element.properties:
        if length_dtype is None:
            fields.append((name, dtype))
        else:
            lengths[f"{name} length"] = length = len(first_row[name][0])
            fields += [(f"{name} length", length_dtype), (name, dtype, (length,))]
    stream.seek(start)
    if not lengths or element.rows * np.dtype(fields).itemsize <= len(stream.getvalue()) - start:
        table = _take(stream, np.dtype(fields), element.rows)
        if all((table[name] == length).all() for name, length in lengths.items()):
            return {prop.name: table[prop.name] for prop in element.properties}
    stream.seek(start)
    return _read_rows(stream, element)


def _read_rows(stream: io.BytesIO, element: _Element) -> _Columns:
    columns: _Columns = {prop.name: [] for prop in element.properties}
    for _ in range(element.rows):
        for name, dtype, length_dtype in element.properties:
            length = 1 if length_dtype is None else max(0, int(_take(stream, length_dtype, 1)[0]))
            columns[name].append(_take(stream, dtype, length))
    return columns


def _take(stream: io.BytesIO, dtype: np.dtype, count: int) -> np.ndarray:
    content = stream.read(count * dtype.itemsize)
    if len(content) < count * dtype.itemsize:
        raise ValueError("it is cut short: its header promises more data")
    return np.frombuffer(content, dtype)
