"""Every reader, given a damaged or hostile file, ends quickly with a result or with our error."""

import gzip
import io
import json
import os
import pickle
import random
import re
import resource
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image

from core.data.folders import walk
from core.data.images import IMAGE_SUFFIXES, decode_image, encode_png
from core.datasets.archives import unpacked
from core.errors import UserError
from core.launch.config_files import load_config
from core.storage import load_torch, read_weights, save_weights
from projects.classification import configs as image_configs
from projects.classification import data as image_data
from projects.parallelformer import configs as skeleton_configs
from projects.simrec import configs as scene_configs
from projects.simrec import data as scene_data
from projects.simrec.main import PROJECT
from projects.vipformer import configs as shape_configs
from tests.processes import results
from tests.projects.parallelformer.sets import read_clip
from tests.projects.vipformer import writers as shape_writers
from tests.projects.vipformer.reading import read_cloud
from tests.test_text_files import FORMATS
from third_party import cifar, darknet, idx, insightface, ntu, recordio, skeleton_sets

MUTATIONS = int(os.environ.get("MUTATIONS", "50"))
NOISE = np.random.default_rng(0).integers(1, 256, (9, 8, 3), dtype=np.uint8)
PNG = encode_png(NOISE[:2, :2])
CLIP = np.random.default_rng(0).normal(size=(2, 25, 3)).round(1)
ODD_TOKENS = [b"", b"-1", b"0", b"1e999", b"NaN", b"9" * 30, b"null", b"[]", b"{}", b'"x"', b"\0", b"x" * 300]


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zipped(**members):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)

    return written(write)


def tar_header(name, size):
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf()


def records(folder):
    recordio.write(folder / "x.rec", [(0, (3, 3), b""), (1, [0], b"ab\n#\xd7\xce" * 2), (2, [1], b"cd")])
    return (folder / "x.rec").read_bytes()


def weights(folder):
    header = {"project": "p", "config": {}, "spec": {}, "step": 1}
    save_weights(folder / "x.safetensors", {"params": {"w": torch.ones(2)}, "buffers": {}}, header)
    return (folder / "x.safetensors").read_bytes()


def unpack(path):
    return unpacked(path, tempfile.mkdtemp(dir=path.parent))


def in_place(path):
    folder = unpacked(path, tempfile.mkdtemp(dir=path.parent), IMAGE_SUFFIXES)
    return [decode_image(folder / name) for name in walk(folder, IMAGE_SUFFIXES)]


def tarred(members):
    blocks = (tar_header(name, len(x)) + x + bytes(-len(x) % 512) for name, x in members.items())
    return b"".join(blocks) + bytes(512)


def labelled_images(*names):
    """Reads a tiny set with these images, whose labels are in the file under test."""

    def read(path):
        for name in names:
            if not (path.parent / name).exists():
                (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                (path.parent / name).write_bytes(PNG + name.encode())
        config = image_configs.defaults(data={"dataset": "folder", "root": str(path.parent)})
        return [x.read_labels(np.arange(len(x)), None) for x in image_data.load(config, {}).splits.values()]

    return read


def clip(path):
    return read_clip(path, skeleton_configs.defaults())


STGCN_CLIPS = np.ones((2, 3, 2, 5, 1), np.float32)
PYSKL = {
    "split": {"train": ["a"]},
    "annotations": [
        {
            "frame_dir": "a",
            "label": 0,
            "keypoint": np.ones((1, 2, 3, 2)),
            "keypoint_score": np.ones((1, 2, 3)),
        }
    ],
}


def stgcn(path):
    """Reads a pair of files, of which the one that is not under test is sound."""
    clips = path.with_name("train_data.npy")
    labels = path.with_name("train_label.pkl")
    if not clips.exists():
        np.save(clips, STGCN_CLIPS)
    if not labels.exists():
        labels.write_bytes(pickle.dumps((["a", "b"], [0, 1])))
    return list(skeleton_sets.read_stgcn(clips, labels))


def cloud(path):
    return read_cloud(path, shape_configs.defaults(data={"stored_points": 8}, eval={"points": 8}))


REFS = pickle.dumps([{"ann_id": 1, "image_id": 2, "split": "testA", "sentences": [{"sent": "a cup"}]}], 2)
MASKS = [[1, 1, 5, 1, 5, 6], {"size": [9, 8], "counts": [10, 3, 59]}, {"size": [9, 8], "counts": ":3k1"}]
INSTANCES = {
    "images": [{"id": 2, "file_name": "a.png", "height": 9, "width": 8}],
    "annotations": [{"id": 1, "image_id": 2, "bbox": [1, 1, 4, 5], "segmentation": MASKS}],
}


def scenes(dataset, model="simrec"):
    """Reads every example of a tiny set, of which the file under test is a part."""

    def read(path):
        root = path.parent.parent if path.parent.name == "anns" else path.parent
        if not (root / "a.png").exists():
            Image.fromarray(NOISE).save(root / "a.png")
            for name, content in (("refs(unc).p", REFS), ("instances.json", json.dumps(INSTANCES).encode())):
                if dataset == "refcoco" and name != path.name:
                    (root / name).write_bytes(content)
        data = {"dataset": dataset, "root": str(root), "image_size": 32, "box_format": "xywh"}
        config = scene_configs.defaults(data=data, model={"name": model})
        return [x.read(np.arange(len(x)), None) for x in scene_data.load(config, {}).splits.values()]

    return read


ROW = {"image": "a.png", "expression": "a cup", "bbox": [1, 1, 4, 5], "split": "val", "mask": MASKS}
FLAT = labelled_images("images/1.png", "images/2.png", "images/3.png")
FLAT_VAL = labelled_images("train/n1/1.png", "train/n2/2.png", "val/v1.png", "val/v2.png")
PROPERTIES = b"property float x\nproperty float y\nproperty float z\n"
IDX = struct.pack(">HBBII6h", 0, 0x0B, 2, 3, 2, *range(6))
# By file name: a sound file (or a function that makes one in a folder), and its reader.
READERS = {
    **{name: (text.encode(), read) for name, (text, read) in FORMATS.items()},
    **{
        f"x.{kind}": (written(lambda file, kind=kind: Image.fromarray(NOISE).save(file, kind)), decode_image)
        for kind in ("png", "jpeg", "tiff", "webp", "gif", "bmp", "ppm")
    },
    "x.skeleton": (FORMATS["clip.skeleton"][0].encode(), clip),
    "clip.json": (json.dumps({"skeletons": CLIP.tolist()}).encode(), clip),
    "clip.npy": (written(lambda file: np.save(file, CLIP)), clip),
    "x.npz": (
        written(lambda f: np.savez(f, x_train=CLIP, y_train=np.eye(2))),
        lambda x: list(ntu.read_npz(x, "train")),
    ),
    "x.ply": (b"ply\nformat ascii 1.0\nelement vertex 1\n" + PROPERTIES + b"end_header\n0 1 2\n", cloud),
    "old.pt": (
        written(lambda f: torch.save({"w": torch.ones(2)}, f, _use_new_zipfile_serialization=False)),
        load_torch,
    ),
    "x.mat": (
        written(
            lambda f: scipy.io.savemat(f, {"d_skel": CLIP.transpose(1, 2, 0)[..., :1]}, do_compression=True)
        ),
        clip,
    ),
    "x.off": (b"OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n", cloud),
    **{name: (write(CLIP[0, :9]), cloud) for name, write in shape_writers.CLOUD_FORMATS.items()},
    **{
        f"{kind}.{kind[:3]}": (shape_writers.exported(shape_writers.pyramid(), kind), cloud)
        for kind in ("stl", "stl_ascii", "glb", "obj", "ply")
    },
    "pyskl.pkl": (pickle.dumps(PYSKL), skeleton_sets.read_pyskl),
    "train_label.pkl": (pickle.dumps((["a", "b"], [0, 1])), stgcn),
    "train_data.npy": (written(lambda file: np.save(file, STGCN_CLIPS)), stgcn),
    "x-ubyte": (IDX, lambda path: list(idx.read_chunks(path))),
    "x-ubyte.gz": (gzip.compress(IDX, mtime=0), lambda path: list(idx.read_chunks(path))),
    "x.rec": (records, recordio.image_offsets),
    "x.bin": (pickle.dumps(([b"ab", np.frombuffer(b"cd", np.uint8)], [True]), 2), insightface.read_bin),
    "meta": (
        pickle.dumps({"fine_label_names": ["a", b"b"]}, 4),
        lambda x: cifar.read_class_names(x.parent, cifar.CIFAR100),
    ),
    "test": (
        pickle.dumps({"fine_labels": [3], "data": np.zeros((1, 3072), np.uint8)}, 5),
        lambda path: list(cifar.read_batches(path.parent, cifar.CIFAR100, "test")),
    ),
    "x.weights": (
        struct.pack("<5i6f", 0, 2, *[0] * 9),
        lambda x: darknet.read_units(x, {"unit": (1, 2, 1, 1)}),
    ),
    "x.pt": (written(lambda file: torch.save({"w": torch.ones(2)}, file)), insightface.read_checkpoint),
    "x.safetensors": (weights, lambda path: read_weights(str(path))),
    "x.zip": (zipped(a=b"packed" * 9), unpack),
    "x.tar.gz": (
        gzip.compress(tar_header("a", 6) + b"packed".ljust(1536, b"\0"), mtime=0),
        unpack,
    ),
    "images.zip": (zipped(**{"a/1.png": PNG, "b/2.png": PNG}), in_place),
    "shard.tar": (tarred({"1.png": PNG, "1.json": b'{"label": 1}', "2.png": PNG, "2.cls": b"0"}), in_place),
    "images.tar.gz": (gzip.compress(tarred({"a/1.png": PNG}), mtime=0), in_place),
    "labels.csv": (b'file,label,split,group\n1.png,"cat",val,7\n2,dog,train,8\n3,cat,train,9\n', FLAT),
    "flags.csv": (b"id,cat,dog,is_valid\n1,1,1,0\n2,0,1,1\n", FLAT),
    "labels.jsonl": (
        b'{"file": "1.png", "labels": ["a", "b"], "split": "val"}\n'
        b'{"file": 2, "labels": ["b", "a"], "split": "train"}\n',
        FLAT,
    ),
    "val_annotations.txt": (b"v1.png\tn1\t0\t0\t1\t1\nv2.png\tn2\t0\t0\t1\t1\n", FLAT_VAL),
    "LOC_val_solution.csv": (b"ImageId,PredictionString\nv1,n1 0 0 1 1\nv2,n2 0 0 1 1\n", FLAT_VAL),
    "config.json": (
        b'{"seed": 1, "model": {"anchors": [1.5, 2]}}',
        lambda path: load_config(PROJECT, str(path)),
    ),
    "x.csv": (b'image,text,x,y,w,h,split\na.png,"a cup",1,1,4.5,5,val\n', scenes("table")),
    "x.jsonl": (json.dumps(ROW).encode(), scenes("table", "mcn")),
    "refs(unc).p": (REFS, scenes("refcoco")),
    "instances.json": (json.dumps(INSTANCES).encode(), scenes("refcoco", "mcn")),
    "anns/own.json": (b'{"val": [{"iid": "a.png", "bbox": [1, 1, 4, 5], "refs": ["a cup"]}]}', scenes("own")),
}


def damaged(whole, generator):
    """Cut short at places, with a byte changed, and with a number or a quoted word exchanged."""
    yield from (
        whole[:length] for length in generator.sample(range(len(whole)), min(len(whole), MUTATIONS // 5))
    )
    for _ in range(MUTATIONS):
        place = generator.randrange(len(whole))
        yield whole[:place] + bytes([generator.randrange(256)]) + whole[place + 1 :]
    tokens = list(re.finditer(rb'[\d.]+|"\w+"|\[[^][]*\]', whole))
    for token in generator.choices(tokens, k=MUTATIONS // 2) if tokens else ():
        yield whole[: token.start()] + generator.choice(ODD_TOKENS) + whole[token.end() :]


def within_a_gigabyte_more():
    status = Path("/proc/self/status")
    if status.exists():
        used = 1024 * int(status.read_text().split("VmSize:")[1].split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.RLIM_INFINITY))


def count_refusals(folder, name):
    whole, read = READERS[name]
    whole = whole(folder) if callable(whole) else whole
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(whole)
    assert read(path) is not None
    within_a_gigabyte_more()
    refusals = 0
    for content in damaged(whole, random.Random(int(os.environ.get("DAMAGE_SEED", "0")))):
        path.write_bytes(content)
        try:
            read(path)
        except UserError as error:
            is_of_the_data = "split" in str(error) or "data.overlap" in str(error)  # The file is still sound.
            assert str(folder) in str(error) or is_of_the_data, f"{error} does not name the file."
            refusals += 1
        except Exception as error:
            raise AssertionError(f"{content!r} is not handled.") from error
    return refusals


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_gives_a_result_or_our_error(tmp_path, name):
    # In a process of its own, so that a hang, a crash or a huge allocation is a failure too.
    assert results(1, count_refusals, tmp_path, name)[0] > 0
