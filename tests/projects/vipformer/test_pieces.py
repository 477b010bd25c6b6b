"""Shape files, augmentation and the evaluators."""

import numpy as np
import pytest
import torch

from core import rng
from core.config import extended
from core.errors import UserError
from core.state import replace
from core.testing import assert_identical
from core.train import init_state, make_train_step
from projects.vipformer import configs, data, task
from projects.vipformer.configs import psb_small, smoke
from projects.vipformer.data import augment
from projects.vipformer.data.formats import SHAPE_SUFFIXES
from projects.vipformer.evaluate import probes
from projects.vipformer.evaluate.probes import Labelled
from tests.helpers import quick_first
from tests.projects.vipformer.reading import read_cloud
from third_party import shape_sets

RAW = configs.defaults(data={"normalize": False})
POINTS = np.arange(12, dtype=np.float32).reshape(4, 3)
# Triangles of areas 1 (at z = 0) and 3 (at z = 1).
CORNERS = "0 0 0\n2 0 0\n0 1 0\n0 0 1\n2 0 1\n0 3 1\n"
MESHES = {
    "plain.off": f"OFF\n6 2 0\n{CORNERS}3 0 1 2\n3 3 4 5\n",
    "fused.OFF": f"OFF6 2 0\n{CORNERS}3 0 1 2\n3 3 4 5\n".replace("\n", "\r\n"),
    "parts.obj": "mtllib absent.mtl\n"
    + "".join(f"v {row}\n" for row in CORNERS.splitlines())
    + "usemtl a\nf 1 2 3\nusemtl b\nf 4 5 6\n",
}


@pytest.mark.parametrize("order", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_in_each_encoding_with_other_properties(tmp_path, order):
    properties = "".join(f"property float {name}\n" for name in ("confidence", "x", "y", "z"))
    rows = np.hstack([np.ones((4, 1)), POINTS])
    body = "\n".join(" ".join(map(str, row)) for row in rows).encode()
    body = body if order == "ascii" else rows.astype(">f4" if "big" in order else "<f4").tobytes()
    (tmp_path / "a.ply").write_bytes(
        f"ply\nformat {order} 1.0\nelement vertex 4\n{properties}end_header\n".encode() + body
    )
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.ply", RAW), np.tile(POINTS, (512, 1)))


@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_is_sampled_by_area(tmp_path, name):
    (tmp_path / name).write_bytes(MESHES[name].encode())
    x, y, z = read_cloud(tmp_path / name, RAW)[:1024].T
    assert z.mean() == pytest.approx(0.75, abs=0.04)
    assert x.mean() == pytest.approx(2 / 3, abs=0.04)
    assert (x / 2 + y / (1 + 2 * z) <= 1 + 1e-6).all()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("nan.npy", np.full((9, 3), np.nan)),
        ("empty.npy", np.zeros((0, 3))),
        ("flat.npy", np.zeros((9, 2))),
        ("junk.ply", b"hello"),
        ("nothing.obj", b""),
        ("faces.off", MESHES["plain.off"][:-8].encode()),
        ("short.off", b"OFF\n6 2 0\n0 0 0\n"),
        (
            "short.ply",
            b"ply\nformat ascii 1.0\nelement vertex 3\n"
            b"property float x\nproperty float y\nproperty float z\nend_header\n1 2 3\n",
        ),
    ],
)
def test_a_bad_shape_is_refused_by_name(tmp_path, name, content):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        np.save(tmp_path / name, content)
    with pytest.raises(UserError, match=name):
        read_cloud(tmp_path / name, RAW)


def test_real_files_of_every_format_open(real_data):
    folder = real_data("shape_formats")
    files = [path for path in folder.rglob("*") if path.suffix in SHAPE_SUFFIXES]
    assert len(files) == 7
    for cloud in (read_cloud(path, configs.defaults()) for path in files):
        assert len(np.unique(cloud, axis=0)) > 2000
        assert np.linalg.norm(cloud, axis=1).max() == pytest.approx(1)
    [chunk] = shape_sets.read_chunks([folder / "hdf5/test_model.h5"])
    assert (chunk["points"].shape, chunk["label"].shape) == ((6, 2048, 3), (6,))


def test_the_princeton_shapes_have_the_documented_split(real_data):
    splits = data.load(extended(psb_small.get_config(), data={"root": str(real_data("psb_pairs"))})).splits
    assert {name: len(x) for name, x in splits.items()} == {
        "train": 1018,
        "probe": 631,
        "val": 172,
        "test": 269,
        "test_pairs": 339,
    }
    assert splits["train"].renderings.files[1].name == "m1300_thumb.jpg"


def test_a_view_is_a_turn_about_y_at_a_scale_in_range():
    points = rng.normal(rng.key(0), (64, 50, 3))
    keys = rng.key(1, torch.arange(64))
    config = configs.defaults(augment={"shift": 0.0, "noise": 0.0, "thinning": 0.0})
    viewed = augment.view(points, keys, 50, config)
    unit = augment.to_unit_sphere(points)
    scales = viewed.norm(dim=2).amax(1)[:, None]
    assert 0.5 <= scales.min() < 0.7 and 1.8 < scales.max() <= 2
    torch.testing.assert_close(viewed[:, :, 1], scales * unit[:, :, 1])
    torch.testing.assert_close(viewed.norm(dim=2), scales * unit.norm(dim=2))
    thinned = augment.view(points, keys, 50, configs.defaults())
    assert (thinned[:, 1:] == thinned[:, :1]).all(2).float().mean() == pytest.approx(0.875 / 2, abs=0.08)


def test_c_is_chosen_on_validation_data_whatever_the_test_says():
    # With a tiny C the SVM gives every point the larger class.
    train = Labelled(np.array([[0.0], [0.1], [0.2], [0.3], [1.0]]), np.array([0, 0, 0, 0, 1]))
    val = Labelled(np.array([[1.0]]), np.array([1]))
    test = Labelled(np.array([[1.0]]), np.array([0]))
    on_val = probes.probe(configs.defaults(), {"probe": train, "val": val}, (1e-4, 100))
    on_test = probes.probe(configs.defaults(), {"probe": train, "val": val, "test": test}, (1e-4, 100))
    assert (on_val["top1"], on_val["svm_c"], on_test["top1"], on_test["svm_c"]) == (100, 100, 0, 100)


def test_few_shot_queries_are_not_in_the_support_set():
    labels = np.arange(300) % 6
    noise = np.random.default_rng(0).normal(size=(300, 64))
    assert np.mean(probes.few_shot(Labelled(noise, labels), 5, 10, 20, 10)) == pytest.approx(20, abs=5)
    assert probes.few_shot(Labelled(np.eye(6)[labels], labels), 5, 10, 20, 2) == [100, 100]
    assert probes.few_shot(Labelled(noise, labels), 10, 10, 20, 10) == []


def test_retrieval_by_hand():
    clouds = torch.eye(20)
    clouds[:5, 19] = 2  # Their own image comes second.
    clouds[5, 5] = -1  # Last.
    images = torch.eye(20) * torch.arange(20, 0, -1)
    assert probes.retrieval(clouds, images) == {"retrieval_top1": 70, "retrieval_top10": 95, "count": 20}


@pytest.mark.parametrize("precision", quick_first("bfloat16", "float32", "float16"))
def test_dropout_in_any_precision_is_the_same_when_recomputed(precision):
    states = []
    for recompute in (False, True):
        changes = {
            "model": {"dropout": 0.3, "attention_dropout": 0.2},
            "train": {"precision": precision, "recompute": recompute},
        }
        built = task.build(extended(smoke.get_config(), **changes))
        states.append(
            make_train_step(built)(replace(init_state(built), loss_scale={}), built.example_batch())[0]
        )
    assert states[0]["skipped"] == 0
    assert_identical(*states)
