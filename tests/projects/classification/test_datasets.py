"""The standard sets, on synthetic files in their official formats."""

import functools
import gzip
import hashlib
import http.server
import pickle
import shutil
import struct
import tarfile
import threading

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from core.errors import UserError
from core.storage import read_weights
from projects.classification import data
from projects.classification.configs import defaults
from projects.classification.data import standard_sets
from projects.classification.main import PROJECT
from tests.helpers import read_json
from third_party import idx

GENERATOR = np.random.default_rng(0)
GREY = GENERATOR.integers(0, 256, (12, 28, 28), dtype=np.uint8)
COLOUR = GENERATOR.integers(0, 256, (10, 32, 32, 3), dtype=np.uint8)


def read(dataset, root, split="train", **options):
    loaded = data.load(defaults(data={"dataset": dataset, "root": str(root), **options}))
    batch = loaded.splits[split].read(np.arange(len(loaded.splits[split])), None)
    return batch["image"].permute(0, 2, 3, 1).numpy(), batch["label"].tolist(), loaded.spec["classes"]


def write_idx(folder, zipped, labels=tuple(n % 10 for n in range(12))):
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "t10k"):
        for kind, array in (("images-idx3", GREY), ("labels-idx1", np.array(labels, np.uint8))):
            content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            if zipped:
                (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
            else:
                (folder / f"{split}-{kind}-ubyte").write_bytes(content)


@pytest.mark.parametrize(
    ("dataset", "folder", "zipped"), [("mnist", "MNIST/raw", False), ("fashion_mnist", "", True)]
)
def test_idx_sets(tmp_path, dataset, folder, zipped):
    write_idx(tmp_path / folder, zipped)
    images, labels, _ = read(dataset, tmp_path)
    assert np.array_equal(images[..., 0], GREY)
    assert labels == [*range(10), 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"), [([0] * 11 + [10], "record 11 has the label 10"), ([0], "12 images but 1 labels")]
)
def test_bad_labels_are_caught_before_training(tmp_path, labels, message):
    write_idx(tmp_path, False, labels)
    with pytest.raises(UserError, match=message):
        read("mnist", tmp_path)


def test_labels_follow_the_class_order_of_the_weights(tmp_path):
    write_idx(tmp_path, False)
    config = defaults(data={"dataset": "fashion_mnist", "root": str(tmp_path)})
    official = data.load(config).spec["classes"]
    alphabetical = sorted(official)
    labels = data.load(config, {"classes": alphabetical}).splits["test"].labels
    assert [alphabetical[label] for label in labels[:10]] == official != alphabetical
    with pytest.raises(UserError, match=r"data\.class_order"):
        data.load(config, {"classes": list("abcdefghij")})
    config.data.class_order = tuple(alphabetical)
    assert (data.load(config, {"classes": list("abcdefghij")}).splits["test"].labels == labels).all()


def test_a_class_order_is_used_or_refused_for_weights_that_name_no_classes(tmp_path):
    write_idx(tmp_path, False)
    config = defaults(data={"dataset": "fashion_mnist", "root": str(tmp_path)})
    official = data.load(config).spec["classes"]
    numbers = {"classes": list("0123456789")}
    config.data.class_order = ("sorted",)
    labels = data.load(config, numbers).splits["test"].labels
    assert [sorted(official)[label] for label in labels[:10]] == official
    assert data.load(config, {"classes": official}).spec["classes"] == official
    config.data.class_order = tuple(name.replace("Bag", "bag") for name in sorted(official))
    with pytest.raises(UserError, match=r"data\.class_order.*Bag"):
        data.load(config, numbers)


def test_another_set_under_the_same_file_names_is_noticed(tmp_path, caplog):
    write_idx(tmp_path / "fashion", False, [9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9, 5, 5, 7, 9])
    with pytest.raises(UserError, match=r"holds fashion_mnist.*not mnist"):
        read("mnist", tmp_path / "fashion")
    write_idx(tmp_path / "other", False)
    read("mnist", tmp_path / "other")
    assert "not those of the official mnist" in caplog.text


def test_the_official_mnist_gets_no_warning(real_data, caplog):
    [labels] = idx.read_chunks(next(real_data("mnist").rglob("train-labels*")))
    idx.check_set("mnist", labels, "here")
    assert not caplog.records


@pytest.mark.parametrize("dataset", ["mnist", "cifar100", "svhn"])
def test_predictions_on_the_test_images_as_files_reproduce_the_evaluation(cli, tmp_path, dataset):
    write_idx(tmp_path, False)
    rows = COLOUR.transpose(0, 3, 1, 2).reshape(10, 3072)
    (tmp_path / "meta").write_bytes(pickle.dumps({"fine_label_names": list("abcdefghij")}))
    for split in ("train", "test"):
        (tmp_path / split).write_bytes(pickle.dumps({"data": rows, "fine_labels": list(range(10))}))
        content = {"X": COLOUR.transpose(1, 2, 3, 0), "y": np.arange(1, 11, dtype=np.uint8)[:, None]}
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", content)
    settings = (f"data.dataset={dataset}", "data.root=.", "data.holdout=0", "train.epochs=1")
    cli(PROJECT, "--config=smoke", *(f"--config.{x}" for x in settings), "--workdir=run")
    images, labels, classes = read(dataset, tmp_path, "test")
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = tmp_path / "files" / classes[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(folder / f"{number}.png")

    trained = read_json(tmp_path / "run/summary.json")["metrics"]
    lines = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=files", "--embed").lines
    head = read_weights("run").tensors
    logits = torch.tensor([x["embedding"] for x in lines]) @ head["logits.weight"].T + head["logits.bias"]
    truth = torch.tensor([classes.index(line["input"].split("/")[1]) for line in lines])
    assert float(cross_entropy(logits, truth)) == pytest.approx(trained["test/loss"], rel=1e-6)
    cli(PROJECT, "--workdir=run", "--mode=eval", "--config.data.dataset=folder", "--config.data.root=files")
    assert read_json(tmp_path / "run/eval.json")["metrics"] == pytest.approx(trained, rel=1e-6)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dataset", ["cifar10", "cifar100"])
def test_cifar(tmp_path, dataset, packed):
    rows = COLOUR.transpose(0, 3, 1, 2).reshape(10, 3072)
    names = list("abcdefghij")
    if dataset == "cifar10":
        folder = tmp_path / "cifar-10-batches-py"
        files = {
            f"data_batch_{n + 1}": {"data": rows[2 * n :][:2], "labels": [2 * n, 2 * n + 1]} for n in range(5)
        }
        files |= {"test_batch": {"data": rows[:1], "labels": [0]}, "batches.meta": {"label_names": names}}
    else:
        folder = tmp_path / "cifar-100-python"
        batch = {b"data": rows, b"fine_labels": list(range(10)), b"coarse_labels": [0] * 10}
        files = {"train": batch, "test": batch, "meta": {b"fine_label_names": [n.encode() for n in names]}}
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content, 2))
    if packed:
        with tarfile.open(tmp_path / f"cifar-{dataset[5:]}-python.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
        shutil.rmtree(folder)
    images, labels, classes = read(dataset, tmp_path)
    assert np.array_equal(images, COLOUR)
    assert (labels, classes) == (list(range(10)), names)


def test_svhn(tmp_path):
    for split in ("train", "test"):
        content = {"X": COLOUR.transpose(1, 2, 3, 0), "y": np.arange(1, 11, dtype=np.uint8)[:, None]}
        scipy.io.savemat(tmp_path / f"{split}_32x32.mat", content)
    images, labels, _ = read("svhn", tmp_path)
    assert np.array_equal(images, COLOUR)
    assert labels == [*range(1, 10), 0]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves a small MNIST on loopback, in place of the official one. Yields the requests it got."""
    served = tmp_path / "served"
    write_idx(served, zipped=True)
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        sums = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in served.iterdir()}
        local = standard_sets.DATASETS["mnist"]._replace(
            address=f"http://127.0.0.1:{server.server_port}/", checksums=sums
        )
        monkeypatch.setitem(standard_sets.DATASETS, "mnist", local)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requests
        server.shutdown()


def test_downloading_is_opt_in_and_happens_once(cli, tmp_path, mirror):
    (tmp_path / "data").mkdir()
    arguments = [
        "--config=mnist_resnet20",
        "--config.data.root=data",
        "--config.train.epochs=1",
        "--workdir=run",
    ]
    assert "data.download=true" in cli(PROJECT, *arguments, code=2).err
    assert mirror == []
    cli(PROJECT, *arguments, "--config.data.download=true")
    assert read_json(tmp_path / "run/summary.json")["metrics"]["test/count"] == 12
    read("mnist", tmp_path / "data", download=True)
    assert len(mirror) == 4


@pytest.mark.parametrize(
    ("spoil", "message"), [(lambda path: path.write_bytes(b"x"), "MD5"), (lambda path: path.unlink(), "404")]
)
def test_a_failed_download_leaves_nothing(tmp_path, mirror, spoil, message):
    spoil(tmp_path / "served/train-images-idx3-ubyte.gz")
    with pytest.raises(UserError, match=message):
        read("mnist", tmp_path / "data", download=True)
    assert list((tmp_path / "data").iterdir()) == []
