"""OBJ, OFF, STL and GLB files, put into the form that trimesh reads rightly."""

import codecs
import io
import json
import re
from typing import Any

import numpy as np

from core.limits import check_expansion
from projects.vipformer.formats.shape import Shape

_STL_HEADER, _STL_TRIANGLE = 84, 50
_GLB_COMPRESSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
_GLB_TRIANGLE_FAN = 6
_BYTES_A_VERTEX, _BYTES_A_TRIANGLE = 24, 72


def _scene(content: bytes, kind: str) -> Any:
    import trimesh

    return trimesh.load_scene(io.BytesIO(content), kind, process=False, skip_materials=True)


def _joined(parts: list[Any]) -> Shape:
    vertices = [part.vertices for part in parts]
    triangles = [part.vertices[part.faces] for part in parts if len(getattr(part, "faces", ()))]
    return Shape(
        np.concatenate([np.empty((0, 3)), *vertices]), np.concatenate([np.empty((0, 3, 3)), *triangles])
    )


def _loaded(content: bytes, kind: str) -> Shape:
    return _joined(list(_scene(content, kind).geometry.values()))


def _plain_lines(content: bytes) -> list[str]:
    """Single spaces, and no comments, blank lines or continued ones."""
    encoding = "utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    text = re.sub(r"\\[ \t]*\r?\n", " ", re.sub(r"#[^\r\n]*", "", content.decode(encoding, "replace")))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [line for line in lines if line]


def _encoded(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("ascii", "replace")


def read_obj(content: bytes) -> Shape:
    """Polygons become fans of triangles. Without faces, it is a cloud, with any normals."""
    vertices, normals, kept = [], [], []
    for line in _plain_lines(content):
        kind, *words = line.split()
        if kind == "v":
            vertices.append(words[:3])
            kept.append(" ".join(["v", *words[:3]]))
        elif kind == "vn":
            normals.append(words)
        elif kind == "f":
            corners = [int(word.partition("/")[0]) for word in words]
            # A negative index counts back from here. trimesh would count from the end of the file.
            corners = [x if x >= 0 else len(vertices) + 1 + x for x in corners]
            if min(corners, default=0) < 1:
                raise ValueError("a face has a vertex that the file lacks")
            kept.append(" ".join(["f", *map(str, corners)]))
        elif kind in ("usemtl", "o", "g"):
            kept.append(line)
    if any(len(vertex) < 3 for vertex in vertices):
        raise ValueError("a vertex has fewer than three coordinates")
    # trimesh regroups the vertices, but a label for each must follow the file's order.
    points = np.array(vertices, np.float64).reshape(-1, 3)
    if any(line.startswith("f ") for line in kept):
        return Shape(points, _loaded(_encoded(kept), "obj").triangles)
    if normals and len(normals) == len(points):
        return Shape(np.hstack([points, np.array(normals, np.float64)]))
    return Shape(points)


def read_off(content: bytes) -> Shape:
    """Also with the counts on the first line, as ModelNet has them, and with colours or normals."""
    text = _encoded(_plain_lines(content))
    header = re.match(rb"\w*OFF\s*(\d+)\s+(\d+).*\n", text)
    if header is None:
        raise ValueError("it does not start with OFF and the numbers of vertices and faces")
    # trimesh reads as much as there is, so a file that was cut short would go unnoticed.
    promised = int(header[1]) + int(header[2])
    found = text.count(b"\n", header.end())
    if found < promised:
        raise ValueError(f"its header promises {promised} lines, but {found} follow")
    return _loaded(text, "off")


def read_stl(content: bytes) -> Shape:
    """Binary, even if it starts with "solid" or is padded; or text."""
    size = _STL_HEADER + _STL_TRIANGLE * int.from_bytes(content[_STL_HEADER - 4 : _STL_HEADER], "little")
    if size <= len(content) < size + _STL_TRIANGLE:
        return _loaded(content[:size], "stl")
    lines = [line.lower() for line in _plain_lines(content)]
    if not any(line.startswith(("endsolid", "end solid")) for line in lines[-2:]):
        raise ValueError("it is cut short, or is no STL file")
    # A solid's name could hold any of the keywords.
    corners = [line for line in lines if line.startswith("vertex ")]
    return _loaded(_encoded(["solid", *corners, "endsolid"]), "stl")


def read_glb(content: bytes) -> Shape:
    """The scene's meshes, as its nodes place, scale and repeat them."""
    if not content.startswith(b"glTF"):
        raise ValueError("it is no binary glTF file")
    description = json.loads(content[20 : 20 + int.from_bytes(content[12:16], "little")])
    if _GLB_COMPRESSIONS & set(description.get("extensionsRequired", ())):
        raise ValueError("its meshes are compressed. Export it without Draco or meshopt")
    primitives = [x for mesh in description.get("meshes", ()) for x in mesh["primitives"]]
    if any(x.get("mode") == _GLB_TRIANGLE_FAN for x in primitives):
        raise ValueError("it has triangle fans. Export it as plain triangles")
    claimed = sum(abs(int(x["count"])) for x in description.get("accessors", ()))
    check_expansion(content, claimed * _BYTES_A_VERTEX, "it")
    scene = _scene(content, "glb")
    placed = [scene.geometry[scene.graph[node][1]] for node in scene.graph.nodes_geometry]
    sizes = (
        _BYTES_A_VERTEX * len(x.vertices) + _BYTES_A_TRIANGLE * len(getattr(x, "faces", ())) for x in placed
    )
    check_expansion(content, sum(sizes), "it")
    return _joined(scene.dump())
