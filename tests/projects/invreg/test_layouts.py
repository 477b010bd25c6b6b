"""The layouts in which face sets are released, and the pairs that are made where there are none."""

import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from core import runs
from core.config import extended
from core.data.images import encode_png
from core.errors import UserError
from projects.invreg import data
from projects.invreg.configs import smoke
from projects.invreg.faces import labels_of
from projects.invreg.main import PROJECT
from projects.invreg.verification import Trials, score_groups
from tests.helpers import read_json
from third_party import lfw, recordio

NO_PAIRS = ("--config=smoke", "--config.data.val_pairs=", "--config.data.test_pairs=")


def face(path, seed):
    """Saves synthetic noise, which differs for each seed."""
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def people(root, names, images=3, seed=0):
    for person, name in enumerate(names):
        for number in range(1, images + 1):
            face(root / name / f"{Path(name).name}_{number:04d}.png", (seed, person, number))
    return root


def config_for(root, **options):
    return extended(smoke.get_config(), data={"root": str(root), "val_pairs": (), "test_pairs": ()} | options)


def rfw(root):
    for seed, group in enumerate(("African", "Asian")):
        names = [f"m.{group}{person}" for person in range(4)]
        people(root / "test/data" / group, names, seed=seed)
        genuine = [f"{name}\t1\t2" for name in names]
        impostors = [f"{name}\t1\t{other}\t3" for name, other in zip(names, reversed(names), strict=True)]
        (root / "test/txts" / group).mkdir(parents=True)
        (root / f"test/txts/{group}/{group}_pairs.txt").write_text("\n".join(genuine + impostors))
    return root


def calfw(root, seed=0):
    for person in range(6):
        for number in (1, 2):
            face(root / f"aligned images/Some_One_{person}_000{number}.jpg", (seed, person, number))
    genuine = [f"Some_One_{person}_000{number}.jpg {person + 1}" for person in range(6) for number in (1, 2)]
    impostors = [f"Some_One_{person}_0001.jpg 0" for person in range(6)]
    (root / "pairs_CALFW.txt").write_text("\r\n".join(genuine + impostors))
    return root


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("weights")
    runs.train(PROJECT, extended(smoke.get_config(), train={"steps": 2}), workdir)
    return ("--config=smoke", f"--config.init.weights={workdir}", "--config.data.val_pairs=")


def evaluated(cli, weights, root, pairs):
    flags = (f"--config.data.root={root}", f"--config.data.test_pairs={pairs}")
    workdir = root.with_name(f"scores of {root.name}")
    cli(PROJECT, *weights, *flags, "--mode=eval", f"--workdir={workdir}")
    return read_json(workdir / "eval.json")


def predicted_trials(cli, weights, pair_file):
    lines = cli(PROJECT, *weights, "--mode=predict", f"--pairs={pair_file}").lines
    return Trials(np.array([line["distance"] for line in lines]), np.array([line["same"] for line in lines]))


def test_groups_of_identities_are_not_taken_for_identities_in_silence(cli, tmp_path):
    people(tmp_path / "bupt", [f"{group}/m.{group}{person}" for group in "AB" for person in range(5)])
    flags = (*NO_PAIRS, "--config.data.root=bupt", "--mode=inspect")
    assert "data.label_level" in cli(PROJECT, *flags, "--workdir=shallow").err
    found = data.load(config_for(tmp_path / "bupt", label_level=2))
    assert (found.spec["identities"], found.spec["examples"]) == (10, 30)


def test_split_folders_are_no_identities(tmp_path):
    people(tmp_path / "train", [f"p{person}" for person in range(6)])
    people(tmp_path / "test", ["q0", "q1", "q2"], seed=1)
    found = data.load(config_for(tmp_path, holdout=0.1))
    assert (found.spec["identities"], found.spec["examples"]) == (6, 18)
    assert {Path(name).parent.parent.name for name in found.splits["test"].inputs()} == {"test"}


def test_rfw_is_scored_by_group_as_its_pairs_are_predicted(cli, weights, tmp_path):
    root = rfw(tmp_path / "rfw")
    scores = evaluated(cli, weights, root, "rfw_african,rfw_asian")["metrics"]
    trials = {
        f"rfw_{group.lower()}": predicted_trials(cli, weights, root / f"test/txts/{group}/{group}_pairs.txt")
        for group in ("African", "Asian")
    }
    expected = score_groups(trials, far=0.1)
    assert {"rfw_asian/accuracy", "accuracy_spread", "shared_threshold"} <= expected.keys()
    assert scores["test/count"] == 16
    for name, value in expected.items():
        assert scores[f"test/{name}"] == pytest.approx(value), name


def test_calfw_has_two_lines_for_a_pair_and_its_pixels_are_in_the_fingerprint(cli, weights, tmp_path):
    first = evaluated(cli, weights, calfw(tmp_path / "a"), "pairs_CALFW")
    second = evaluated(cli, weights, calfw(tmp_path / "b", seed=1), "pairs_CALFW")
    trials = predicted_trials(cli, weights, tmp_path / "a/pairs_CALFW.txt")
    assert trials.same.tolist() == [True] * 6 + [False] * 3
    assert first["metrics"]["test/accuracy"] == score_groups({"": trials}, far=0.1)["accuracy"]
    assert first["provenance"]["data_fingerprint"] != second["provenance"]["data_fingerprint"]


def test_a_calfw_list_that_is_cut_anywhere_gives_whole_pairs_or_our_error(tmp_path):
    path = calfw(tmp_path) / "pairs_CALFW.txt"
    whole = path.read_bytes()
    pairs = lfw.read_pairs(path)
    refusals = 0
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        try:
            found = lfw.read_pairs(path)
        except UserError as error:
            assert path.name in str(error)
            refusals += 1
        else:
            assert found == pairs[: len(found)]
    assert 0 < refusals < len(whole)


def test_pairs_are_made_from_identities_that_are_not_trained_on(cli, tmp_path):
    root = people(tmp_path / "faces", [f"p{person}" for person in range(12)])
    found = data.load(config_for(root, holdout=0.25))
    test = found.splits["test"]
    owners = np.array([Path(test.name(index)).parent.name for index in range(len(test))])
    trained = {Path(found.splits["train"].name(index)).parent.name for index in range(27)}
    assert len(trained) == 9 and len(set(owners)) == 3 and trained.isdisjoint(owners)
    pairs, same = test.groups["held_out"]
    assert (owners[pairs[:, 0]] == owners[pairs[:, 1]]).tolist() == same.astype(bool).tolist()
    assert np.bincount(same).tolist() == [9, 9] and (pairs[:, 0] != pairs[:, 1]).all()

    flags = (f"--config.data.root={root}", "--config.data.holdout=0.25", "--config.train.steps=1")
    cli(PROJECT, *NO_PAIRS, *flags, "--workdir=run")
    cli(PROJECT, "--workdir=run", "--mode=eval")
    scores = read_json(tmp_path / "run/eval.json")["metrics"]
    assert scores == read_json(tmp_path / "run/summary.json")["metrics"] and scores["test/count"] == 18


@pytest.mark.parametrize("end", [2**24 + 1, 2**24 + 3, 2**25 + 6])
def test_the_last_image_is_found_where_the_headers_float32_rounds(tmp_path, end):
    # Only the records near the end are written, since a whole index would take 200 MB.
    keys = range(end - 6, end + 6)
    path = tmp_path / "train.rec"
    recordio.write(path, [(key, [0], b"image" if key < end else b"") for key in keys])
    [stored] = struct.unpack("f", struct.pack("f", end))
    assert stored != end
    with path.open("rb") as file:
        assert recordio._exact_end(file, stored, *recordio.read_index(path.with_suffix(".idx"))) == end


def save_folders(root, images, labels, prefix=""):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = root / prefix / f"p{label}/{number:03d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_png(image))
    return root


def save_tar(root, images, labels):
    with tarfile.open(root / "faces.tar", "w") as archive:
        archive.add(save_folders(root / "loose", images, labels), "faces")
    return root / "faces.tar"


def save_records(root, images, labels):
    records = [(key, [labels[key]], encode_png(image)) for key, image in enumerate(images)]
    recordio.write(root / "train.rec", records)
    return root


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(counts=st.lists(st.integers(1, 4), min_size=2, max_size=5))
def test_a_set_reads_back_the_same_from_every_layout(counts):
    labels = np.repeat(np.arange(len(counts)), counts)
    images = np.random.default_rng(counts).integers(0, 256, (len(labels), 16, 16, 3), np.uint8)

    def save_wrapped(root, images, labels):
        return save_folders(root, images, labels, "release/images")

    for save in (save_folders, save_wrapped, save_tar, save_records):
        with tempfile.TemporaryDirectory() as folder:
            source = data.load(config_for(save(Path(folder), images, labels))).splits["train"]
            read = source.read(np.arange(len(source)), None)["image"]
            np.testing.assert_array_equal(read.permute(0, 2, 3, 1), images)
            np.testing.assert_array_equal(labels_of(source), labels)
