"""A small file that claims or expands to an absurd size is refused, in bounded memory."""

import resource
import struct
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io

from core.data.images import decode_image
from core.errors import UserError
from core.storage import load_pickle, load_torch
from tests.core.data.plain_png import png
from tests.processes import results
from tests.test_damaged_files import READERS, clip, cloud, tar_header, unpack, within_a_gigabyte_more, written
from third_party import cifar, recordio, shape_sets, svhn


def hdf5(shape):
    def write(file):
        with h5py.File(file, "w") as content:
            content.create_dataset("data", shape, "f4", chunks=(1, *shape[1:]))
            content.create_dataset("label", shape[:1], "u1")

    return written(write)


def zeros_zipped(*names):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                with archive.open(name, "w") as member:
                    member.writelines([bytes(2**20)] * (260 // len(names)))

    return lambda: written(write)


def pickled(path):
    with path.open("rb") as file:
        return load_pickle(file, str(path))


def mat(shape):
    content = written(lambda file: scipy.io.savemat(file, {"X": np.ones((7, 5), np.uint8), "y": 1}))
    return content.replace(struct.pack("<2i", 7, 5), struct.pack("<2i", *shape))


BOMBS = {
    "huge.png": (lambda: png(60_000, 60_000, 8, 2, bytes(99)), decode_image, "bomb"),
    "large.png": (lambda: png(12_000, 12_000, 8, 2, bytes(99)), decode_image, "bomb"),
    "x-ubyte": (lambda: struct.pack(">HBB3I", 0, 8, 3, 2**32 - 1, 28, 28), READERS["x-ubyte"][1], "bomb"),
    "x.h5": (lambda: hdf5((10**6, 2048, 3)), lambda path: list(shape_sets.read_chunks([path])), "bomb"),
    "x.mat": (lambda: mat((2**20, 2**20)), svhn.read, "bomb"),
    "x.zip": (zeros_zipped("a"), unpack, "bomb"),
    "x.npz": (zeros_zipped("x_train.npy", "y_train.npy"), READERS["x.npz"][1], "bomb"),
    "x.pt": (zeros_zipped("x/data.pkl"), load_torch, "bomb"),
    "x.tar": (lambda: tar_header("a", 2**32), unpack, "bomb"),
    "x.tgz": (lambda: tar_header("meta", 2**32), lambda x: cifar.read_class_names(x, cifar.CIFAR100), "bomb"),
    "x.off": (lambda: b"OFF\n4000000000 0 0\n0 0 0\n", cloud, "promises"),
    "x.ply": (
        lambda: (
            b"ply\nformat binary_little_endian 1.0\nelement vertex 4000000000\nproperty float x\nend_header\n"
        ),
        cloud,
        "",
    ),
    "x.skeleton": (lambda: b"4000000000\n0\n", clip, "ends early"),
    "x.rec": (lambda: struct.pack("<2I", 0xCED7230A, 2**29 - 1), recordio.image_offsets, "cut short"),
    "nested.json": (lambda: b"[" * 10**6, clip, "recursion"),
    "bytes.p": (lambda: b"cbuiltins\nbytearray\n(I4000000000\ntR.", pickled, "bytes-like"),
    "array.p": (lambda: b"\x80\x05\x96" + struct.pack("<Q", 2**32) + b".", pickled, "cut short"),
    "memo.p": (lambda: b"\x80\x02]r\xff\xff\xff\x7f", pickled, "cut short"),
    "call.p": (lambda: b"cos\ngetcwd\n(tR.", pickled, "os.getcwd, which is not on the allow-list"),
}


def refusal(path):
    within_a_gigabyte_more()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(UserError) as caught:
        BOMBS[path.name][1](path)
    return str(caught.value), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before


@pytest.mark.parametrize("name", BOMBS)
def test_an_absurd_claim_is_refused_in_bounded_memory(tmp_path, name):
    make, _, cause = BOMBS[name]
    (tmp_path / name).write_bytes(make())
    [(message, growth)] = results(1, refusal, tmp_path / name)
    assert name in message and cause in message
    assert growth < 1.5
