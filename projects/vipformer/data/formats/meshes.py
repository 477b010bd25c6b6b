"""OBJ, OFF, STL and GLB files. Each is checked, and tidied into a form that trimesh reads correctly."""

import io
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from core.limits import check_expansion
from projects.vipformer.data.formats.shape import Shape, text_encoding

_OFF_HEADER = re.compile(rb"(?:ST)?C?N?OFF\s*(\d+)\s+(\d+).*\n")
_STL_HEADER_BYTES = 84
_STL_TRIANGLE_BYTES = 50
_GLB_JSON_LENGTH = slice(12, 16)
_GLB_JSON_START = 20
_GLB_COMPRESSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
_GLB_TRIANGLE_FAN = 6
_BYTES_PER_VERTEX = 24
_BYTES_PER_TRIANGLE = 72


def read_obj(content: bytes) -> Shape:
    """A mesh, whose polygons become fans of triangles. Without faces, it is a cloud, with any normals."""
    vertices: list[list[str]] = []
    normals: list[list[str]] = []
    tidied = []
    has_faces = False
    for line in _plain_lines(content):
        kind, *words = line.split()
        if kind == "v":
            if len(words) < 3:
                raise ValueError("a vertex has fewer than three coordinates")
            vertices.append(words[:3])
            tidied.append(" ".join(["v", *words[:3]]))
        elif kind == "vn":
            normals.append(words)
        elif kind == "f":
            tidied.append(_obj_face(words, len(vertices)))
            has_faces = True
        elif kind in ("usemtl", "o", "g"):  # These decide the order in which trimesh lists the faces.
            tidied.append(line)

    # trimesh regroups the vertices, but a predicted label for each must follow the file's order.
    points = np.array(vertices, np.float64).reshape(-1, 3)
    if has_faces:
        return Shape(points, _load(_as_bytes(tidied), "obj").triangles)
    if normals and len(normals) == len(points):
        return Shape(np.hstack([points, np.array(normals, np.float64)]))
    return Shape(points)


def _obj_face(corners: list[str], vertices_so_far: int) -> str:
    """A face's line with positive vertex numbers alone, and without those of textures and normals."""
    numbers = []
    for corner in corners:
        number = int(corner.partition("/")[0])
        if number < 0:  # That counts back from here. trimesh would count from the end of the file.
            number += vertices_so_far + 1
        if number < 1:
            raise ValueError("a face has a vertex that the file lacks")
        numbers.append(str(number))
    return " ".join(["f", *numbers])


def read_off(content: bytes) -> Shape:
    """A mesh, or without faces a cloud. The counts may follow "OFF" on its own line, as in ModelNet."""
    text = _as_bytes(_plain_lines(content))
    header = _OFF_HEADER.match(text)
    if header is None:
        raise ValueError("it does not start with OFF and the numbers of vertices and faces")
    vertex_count = int(header[1])
    face_count = int(header[2])
    # trimesh reads as much as there is, so a file that was cut short would go unnoticed.
    promised = vertex_count + face_count
    lines = text[header.end() :].splitlines()
    if len(lines) < promised:
        raise ValueError(f"its header promises {promised} lines, but {len(lines)} follow")
    if face_count == 0:
        return Shape(np.array([line.split()[:3] for line in lines[:vertex_count]], np.float64).reshape(-1, 3))
    return _load(text, "off")


def read_stl(content: bytes) -> Shape:
    """A text file or a binary one, which may start with "solid" too, and may be padded."""
    triangle_count = int.from_bytes(content[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    binary_size = _STL_HEADER_BYTES + _STL_TRIANGLE_BYTES * triangle_count
    if binary_size <= len(content) < binary_size + _STL_TRIANGLE_BYTES:
        return _load(content[:binary_size], "stl")

    lines = [line.lower() for line in _plain_lines(content)]
    if not any(line.startswith(("endsolid", "end solid")) for line in lines[-2:]):
        raise ValueError("it is cut short, or is no STL file")
    # trimesh gets the corners alone, since a solid's name could hold any of its keywords.
    corners = [line for line in lines if line.startswith("vertex ")]
    return _load(_as_bytes(["solid", *corners, "endsolid"]), "stl")


def read_glb(content: bytes) -> Shape:
    """The meshes of a binary glTF file, as its scene's nodes place, scale and repeat them."""
    _check_glb(content)
    scene = _load_scene(content, "glb")
    placed_bytes = 0  # Many nodes may repeat one mesh.
    for node in scene.graph.nodes_geometry:
        _, name = scene.graph[node]
        part = scene.geometry[name]
        faces = getattr(part, "faces", ())
        placed_bytes += _BYTES_PER_VERTEX * len(part.vertices) + _BYTES_PER_TRIANGLE * len(faces)
    check_expansion(content, placed_bytes, "it")
    return _joined(scene.dump())


def _check_glb(content: bytes) -> None:
    """Refuses what trimesh would read as nothing or as zeros, and what would not fit in memory."""
    if not content.startswith(b"glTF"):
        raise ValueError("it is no binary glTF file")
    length = int.from_bytes(content[_GLB_JSON_LENGTH], "little")
    description = json.loads(content[_GLB_JSON_START : _GLB_JSON_START + length])
    if _GLB_COMPRESSIONS & set(description.get("extensionsRequired", ())):
        raise ValueError("its meshes are compressed. Export it without Draco or meshopt")
    for mesh in description.get("meshes", ()):
        if any(primitive.get("mode") == _GLB_TRIANGLE_FAN for primitive in mesh["primitives"]):
            raise ValueError("it has triangle fans. Export it as plain triangles")
    claimed_rows = sum(abs(int(accessor["count"])) for accessor in description.get("accessors", ()))
    check_expansion(content, claimed_rows * _BYTES_PER_VERTEX, "it")


def _plain_lines(content: bytes) -> list[str]:
    """The lines of a text file with single spaces, and with no comments, blank lines or continued ones."""
    text = content.decode(text_encoding(content), "replace")
    text = re.sub(r"#[^\r\n]*", "", text)
    text = re.sub(r"\\[ \t]*\r?\n", " ", text)
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [line for line in lines if line]


def _as_bytes(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("ascii", "replace")


def _load_scene(content: bytes, file_type: str) -> Any:
    import trimesh

    return trimesh.load_scene(io.BytesIO(content), file_type, process=False, skip_materials=True)


def _load(content: bytes, file_type: str) -> Shape:
    return _joined(_load_scene(content, file_type).geometry.values())


def _joined(parts: Iterable[Any]) -> Shape:
    vertices = [np.empty((0, 3))]
    triangles = [np.empty((0, 3, 3))]
    for part in parts:
        vertices.append(part.vertices)
        if len(getattr(part, "faces", ())):  # trimesh's clouds and paths have none.
            if part.faces.min() < 0 or part.faces.max() >= len(part.vertices):
                raise ValueError("a face has a vertex that the file lacks")
            triangles.append(part.vertices[part.faces])
    return Shape(np.concatenate(vertices), np.concatenate(triangles))
