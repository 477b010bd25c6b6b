"""Clouds and meshes as scanners and exporters write them."""

import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from core.errors import CorruptFile
from projects.vipformer import configs
from projects.vipformer.data.formats import read_shape
from tests.projects.vipformer import writers
from tests.projects.vipformer.reading import read_cloud
from tests.projects.vipformer.writers import CLOUD_FORMATS, write_file

RAW = configs.defaults(data={"normalize": False})
WITH_NORMALS = configs.defaults(data={"normalize": False, "channels": 6})
CLOUDS = arrays(
    np.float32, st.tuples(st.integers(13, 40), st.just(3)), elements=st.floats(-1e4, 1e4, width=32)
)
VERTICES = "".join("v {} {} {}\n".format(*corner) for corner in writers.PYRAMID_CORNERS)
OBJ = VERTICES + "f 1 2 5\nf 2 3 5\nf 3 4 5\nf 4 1 5\nf 1 2 3 4\n"
OFF_BODY = writers.rows_as_text(writers.PYRAMID_CORNERS) + "3 0 1 4\n3 1 2 4\n3 2 3 4\n3 3 0 4\n4 0 1 2 3\n"
BINARY_STL = writers.exported(writers.pyramid(), "stl")
PYRAMIDS = {
    "latin1.obj": f"# Pièce modèle\n{OBJ}".encode("latin1"),
    "marked.obj": OBJ.encode("utf-8-sig"),
    "utf16.obj": OBJ.encode("utf-16"),
    "tabs.obj": OBJ.replace(" ", "\t").encode(),
    "old_mac.obj": OBJ.replace("\n", "\r").encode(),
    "backwards.obj": (VERTICES + "f -5 -4 -1\nf -4 -3 -1\nf -3 -2 -1\nf -2 -5 -1\nf -5 -4 -3 -2\n").encode(),
    "textured.obj": (OBJ.replace(" 5\n", " 5/1/1\n") + "vt 0 0\nvn 0 1 0\n").encode(),
    "continued.obj": OBJ.replace("f 1 2 3 4", "f 1 2 \\\n3 4").encode(),
    "commented.off": f"OFF\n# by hand\n\n5 5 0\n{OFF_BODY}".encode("utf-8-sig"),
    "binary.stl": BINARY_STL,
    "solid.stl": b"solid" + BINARY_STL[5:],
    "text.STL": writers.exported(writers.pyramid(), "stl_ascii").upper(),
    "binary.ply": writers.exported(writers.pyramid(), "ply"),
    "mixed_faces.ply": writers.ply_bytes(np.array(writers.PYRAMID_CORNERS)).replace(
        b"end_header", b"element face 5\nproperty list uchar int vertex_indices\nend_header"
    )
    + b"".join(struct.pack("<B3i", 3, *face) for face in writers.PYRAMID_TRIANGLES[:4])
    + struct.pack("<B4i", 4, 0, 1, 2, 3),
    "plain.glb": writers.exported(writers.pyramid(), "glb"),
}


@pytest.mark.parametrize("name", CLOUD_FORMATS)
@settings(max_examples=15)
@given(points=CLOUDS)
def test_a_generated_cloud_reads_back_the_same(tmp_path_factory, name, points):
    path = write_file(tmp_path_factory.mktemp("cloud") / name, CLOUD_FORMATS[name](points))
    np.testing.assert_array_equal(read_cloud(path, RAW)[: len(points)], points)


@pytest.mark.parametrize("name", PYRAMIDS)
def test_every_exporters_pyramid_is_the_same_surface(tmp_path, name):
    path = write_file(tmp_path / name, PYRAMIDS[name])
    assert trimesh.triangles.area(read_shape(path).triangles).sum() == pytest.approx(1 + 5**0.5)
    x, y, z = read_cloud(path, RAW).T
    is_base = y < 1e-6
    assert is_base.mean() == pytest.approx(1 / (1 + 5**0.5), abs=0.03)
    from_axis = np.maximum(np.abs(x - 0.5), np.abs(z - 0.5))
    np.testing.assert_allclose(y[~is_base], 1 - 2 * from_axis[~is_base], atol=1e-5)


def test_a_glb_scene_places_and_repeats_its_meshes(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(writers.pyramid(), geom_name="pyramid")
    moved = trimesh.transformations.scale_and_translate(2, (10, 0, 0))
    scene.graph.update("copy", geometry="pyramid", matrix=moved)
    x = read_cloud(write_file(tmp_path / "two.glb", writers.exported(scene, "glb")), RAW)[:, 0]
    assert (x >= 10).mean() == pytest.approx(4 / 5, abs=0.03)  # Twice the size is four times the area.
    assert 11.9 < x.max() <= 12


@pytest.mark.parametrize("name", ["a.txt", "a.pcd", "a.ply", "a.npy"])
def test_normals_follow_the_coordinates_whatever_the_files_order(tmp_path, name):
    points = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float32)
    normals_first = np.roll(points, 3, axis=1)
    contents = {
        "a.txt": b"nx ny nz x y z\n" + writers.rows_as_text(normals_first).encode(),
        "a.pcd": writers.pcd_bytes(normals_first, "binary", ("normal_x", "normal_y", "normal_z", *"xyz")),
        "a.ply": writers.ply_bytes(normals_first, ("nx", "ny", "nz", *"xyz")),
    }
    if name in contents:
        write_file(tmp_path / name, contents[name])
    else:
        np.save(tmp_path / name, points.T)
    np.testing.assert_array_equal(read_cloud(tmp_path / name, WITH_NORMALS)[:20], points)


def test_a_meshs_normals_are_those_of_its_faces(tmp_path):
    path = write_file(tmp_path / "box.stl", writers.exported(trimesh.creation.box((2, 2, 2)), "stl"))
    points, normals = np.split(read_cloud(path, WITH_NORMALS), 2, axis=1)
    np.testing.assert_allclose((points * normals).sum(1), 1, atol=1e-5)


def test_row_numbers_are_not_taken_for_x(tmp_path):
    points = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    np.savetxt(tmp_path / "a.txt", np.column_stack([np.arange(20), points]), delimiter=",")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.txt", RAW)[:20], points)


def test_a_list_among_the_values_of_a_text_plys_vertex_does_not_shift_them(tmp_path):
    properties = ["float x", "list uchar int views", "float y", "float z"]
    header = ["ply", "format ascii 1.0", "element vertex 2", *(f"property {x}" for x in properties)]
    content = "\n".join([*header, "end_header", "1 2 70 80 2 3", "4 0 5 6"]).encode()
    assert read_shape(write_file(tmp_path / "a.ply", content)).vertices.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_pcd_header_needs_no_count(tmp_path):
    content = writers.pcd_bytes(np.eye(3), "binary").replace(b"COUNT 1 1 1\n", b"")
    np.testing.assert_array_equal(read_shape(write_file(tmp_path / "a.pcd", content)).vertices, np.eye(3))


def test_a_depth_cameras_unmeasured_pixels_are_left_out(tmp_path):
    points = np.array([[1, 2, 3], [np.nan] * 3, [4, 5, 6]])
    path = write_file(tmp_path / "a.pcd", writers.pcd_bytes(points, "ascii"))
    assert read_cloud(path, RAW)[:4].tolist() == [[1, 2, 3], [4, 5, 6]] * 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pts", b"3\n1 2 3\n4 5 6\n", "promises 3 points"),
        ("a.xyz", b"1 2 3\n4 5\n", "line 2"),
        ("a.xyz", b"1 2\n4 5\n", "three or more"),
        ("a.xyz", b"1 2 3\n1.#QNAN 5 6\n", "line 2"),
        ("a.stl", BINARY_STL[:-20], "cut short"),
        ("a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 -9\n", "lacks"),
        ("a.pcd", writers.pcd_bytes(np.ones((2, 3)), "binary")[:-12], "cut short"),
        ("a.pcd", writers.pcd_bytes(np.ones((2, 3)), "ascii", "xyi"), "not x, y and z"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, cause):
    with pytest.raises(CorruptFile, match=f"{name}.*{cause}"):
        read_cloud(write_file(tmp_path / name, content), RAW)


def test_a_genuine_pcd_file_has_the_points_that_its_header_counts(real_data):
    [path] = real_data("pcd_cloud").glob("*.pcd")
    header = path.read_bytes().partition(b"DATA")[0]
    count = int(header.partition(b"POINTS")[2])
    vertices = read_shape(path).vertices
    assert len(vertices) == count and np.isfinite(vertices).all()
    assert 0.1 < np.ptp(vertices[:, :3], axis=0).max() < 2
