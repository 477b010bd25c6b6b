"""The protocol, the benchmarks' layouts, and the pairs that are made where there are none.

Each reader's evaluation is compared with what `--mode=predict` gives for the same files.
"""

import collections
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from core import runs
from core.config import extended
from core.data.folders import FileList
from core.errors import UserError
from projects.invreg import data
from projects.invreg.configs import smoke
from projects.invreg.data import crops
from projects.invreg.data.faces import Files
from projects.invreg.data.identities import People
from projects.invreg.data.pairs import make_pairs, open_pairs
from projects.invreg.evaluate import Trials, score_groups
from projects.invreg.main import PROJECT
from tests.helpers import read_json
from tests.projects.invreg.synthetic_sets import (
    config_for,
    files_of,
    write_calfw,
    write_face,
    write_people,
    write_rfw,
)
from third_party import insightface

FAR = smoke.get_config().eval.far
OPTIONS = smoke.get_config().data


def test_groups_by_hand():
    same = np.arange(40) % 2 == 0
    easy = np.tile([0.5, 2.0], 20)
    hard = np.tile([1.2, 0.9, 1.2, 2.0], 10)
    scores = score_groups({"easy": Trials(easy, same), "hard": Trials(hard, same)}, far=0.1)
    assert (scores["easy/accuracy"], scores["hard/accuracy"], scores["count"]) == (100, 75, 80)
    assert (scores["accuracy"], scores["accuracy_worst"]) == (87.5, 75)
    assert scores["accuracy_spread"] == pytest.approx(25 / 2**0.5)
    # A quarter of all impostors lie at 0.9, so the shared threshold is just past it.
    assert scores["shared_threshold"] == pytest.approx(0.9004)
    assert (scores["easy/shared_far"], scores["easy/shared_frr"]) == (0, 0)
    assert (scores["hard/shared_far"], scores["hard/shared_frr"]) == (50, 100)


def test_a_list_sorted_by_kind_scores_as_an_alternating_one_does():
    same = np.arange(200) % 2 == 0
    distances = np.random.default_rng(0).normal(np.where(same, 1.8, 2.0), 0.3)
    order = np.argsort(same, kind="stable")
    alternating = score_groups({"": Trials(distances, same)}, far=0.1)
    assert score_groups({"": Trials(distances[order], same[order])}, far=0.1) == alternating


@pytest.fixture(scope="module")
def weights(trained):
    """The flags that apply the smoke run's weights."""
    return ("--config=smoke", f"--config.init.weights={trained}", "--config.data.val_pairs=")


def evaluated(cli, weights, root, pairs):
    flags = (f"--config.data.root={root}", f"--config.data.test_pairs={pairs}")
    workdir = root.with_name(f"scores of {root.name}")
    cli(PROJECT, *weights, *flags, "--mode=eval", f"--workdir={workdir}")
    return read_json(workdir / "eval.json")


def predicted_trials(cli, weights, pair_file):
    lines = cli(PROJECT, *weights, "--mode=predict", f"--pairs={pair_file}").lines
    return Trials(np.array([line["distance"] for line in lines]), np.array([line["same"] for line in lines]))


def predicted_embeddings(cli, weights, folder):
    lines = cli(PROJECT, *weights, "--mode=predict", f"--input={folder}").lines
    return {line["input"]: np.array(line["embedding"]) for line in lines}


def assert_scores_of(trials, metrics):
    for name, value in score_groups(trials, FAR).items():
        assert metrics[f"test/{name}"] == pytest.approx(value), name


def test_rfw_is_scored_by_group_as_its_pairs_are_predicted(cli, weights, tmp_path):
    root = write_rfw(tmp_path / "rfw")
    metrics = evaluated(cli, weights, root, "rfw_african,rfw_asian")["metrics"]
    assert {"test/rfw_asian/accuracy", "test/accuracy_spread", "test/shared_threshold"} <= metrics.keys()
    assert metrics["test/count"] == 16
    trials = {
        f"rfw_{group.lower()}": predicted_trials(cli, weights, root / f"test/txts/{group}/{group}_pairs.txt")
        for group in ("African", "Asian")
    }
    assert_scores_of(trials, metrics)


@pytest.mark.parametrize("given", ["", "test", "test/data", "test/data/Asian"])
def test_a_copy_of_rfws_faces_that_the_user_names_comes_before_the_lists_own(tmp_path, given):
    pair_file = write_rfw(tmp_path / "raw") / "test/txts/Asian/Asian_pairs.txt"
    shutil.copytree(tmp_path / "raw/test/data", tmp_path / "aligned/test/data")
    store = open_pairs(pair_file, OPTIONS, tmp_path / "aligned" / given).store
    assert store.files.root == tmp_path / "aligned/test/data/Asian"


def test_alignment_undoes_a_rotation_a_scale_and_a_shift():
    # A quarter turn and a doubling: crop pixel (x, y) lies at (300 − 2y, 50 + 2x) in the photograph.
    photograph = np.random.default_rng(0).integers(0, 256, (3, 400, 380), np.uint8)
    landmarks = np.array([(300 - 2 * y, 50 + 2 * x) for x, y in insightface.TEMPLATE])
    y, x = np.indices((112, 112))
    found = crops.aligned(torch.from_numpy(photograph), landmarks)
    np.testing.assert_array_equal(found, photograph[:, 50 + 2 * x, 300 - 2 * y])


def test_rfws_photographs_are_aligned_by_their_landmarks_wherever_they_are_read(cli, weights, tmp_path):
    cropped = write_rfw(tmp_path / "cropped")
    released = write_rfw(tmp_path / "released")
    rows = []
    for number, file in enumerate(sorted(cropped.glob("test/data/Asian/*/*"))):
        name = f"{file.parent.name}/{file.name}"
        write_face(file, number, shape=(112, 112))
        photograph = Image.new("RGB", (400, 400))
        photograph.paste(Image.open(file), (100 + number, 150))
        photograph.save(released / "test/data/Asian" / name)
        landmarks = np.add(insightface.TEMPLATE, (100 + number, 150))
        rows.append("\t".join([name, "0", *map(str, landmarks.flat)]))
    for root in (cropped, released):  # Faces that are crops already are left as they are.
        (root / "test/txts/Asian/Asian_lmk.txt").write_text("\n".join(rows))

    expected = evaluated(cli, weights, cropped, "Asian")["metrics"]
    assert evaluated(cli, weights, released, "Asian")["metrics"] == expected
    of_crops = predicted_embeddings(cli, weights, cropped / "test/data/Asian")
    of_photographs = predicted_embeddings(cli, weights, released / "test/data/Asian")
    np.testing.assert_array_equal(list(of_photographs.values()), list(of_crops.values()))

    (released / "test/txts/Asian/Asian_lmk.txt").write_text("\n".join(rows[:-1]))
    with pytest.raises(UserError, match=f"has no landmarks for {name}"):
        crops.Cropper(OPTIONS).crop(released / "test/data/Asian" / name)


def test_calfw_has_two_lines_for_a_pair_and_its_pixels_are_in_the_fingerprint(cli, weights, tmp_path):
    first = evaluated(cli, weights, write_calfw(tmp_path / "a"), "pairs_CALFW")
    second = evaluated(cli, weights, write_calfw(tmp_path / "b", seed=1), "pairs_CALFW")
    trials = predicted_trials(cli, weights, tmp_path / "a/pairs_CALFW.txt")
    assert trials.same.tolist() == [True] * 6 + [False] * 3
    assert (trials.distances > 0).all()  # The photographs in images/ are all alike.
    assert_scores_of({"": trials}, first["metrics"])
    assert first["provenance"]["data_fingerprint"] != second["provenance"]["data_fingerprint"]


def test_a_bin_file_and_a_list_of_the_same_pairs_score_as_they_are_predicted(cli, weights, tmp_path):
    root = write_people(tmp_path / "faces", ["ann", "bo", "cy"])
    (root / "listed.txt").write_text("ann 1 2\nann 1 bo 3\nbo 1 2\nbo 2 cy 1\n")
    store, pairs, same, *_ = open_pairs(root / "listed.txt", OPTIONS)
    images = [store.fetch(index).read_bytes() for index in pairs.flat]
    (root / "packed.bin").write_bytes(pickle.dumps((images, same.astype(bool).tolist())))
    trials = predicted_trials(cli, weights, root / "listed.txt")
    np.testing.assert_allclose(predicted_trials(cli, weights, root / "packed.bin"), trials, atol=1e-6)
    for name in ("listed", "packed"):
        assert_scores_of({"": trials}, evaluated(cli, weights, root, name)["metrics"])


def test_the_identities_of_a_test_folder_give_the_pairs(tmp_path):
    write_people(tmp_path / "train", [f"p{person}" for person in range(6)])
    write_people(tmp_path / "test", ["q0", "q1", "q2"], seed=1)
    found = data.load(config_for(tmp_path, holdout=0.1))
    assert (found.spec["identities"], found.spec["examples"]) == (6, 18)
    assert {file.parent.parent.name for file in files_of(found.splits["test"])} == {"test"}
    assert not found.passed_over


def test_pairs_are_made_from_identities_that_are_not_trained_on(cli, tmp_path):
    root = write_people(tmp_path / "faces", [f"p{person}" for person in range(12)])
    config = extended(config_for(root, holdout=0.25), train={"steps": 1}, penalty={"weight": 0.0})
    splits = data.load(config).splits
    trained = {file.parent.name for file in splits["train"].inputs()}
    tested = {file.parent.name for file in files_of(splits["test"])}
    assert len(trained | tested) == 12 and trained.isdisjoint(tested)

    metrics = runs.train(PROJECT, config, tmp_path / "run").metrics
    assert metrics["test/count"] == 6 * len(tested)
    cli(PROJECT, "--workdir=run", "--mode=eval")
    assert read_json(tmp_path / "run/eval.json")["metrics"] == metrics

    by_file = predicted_embeddings(cli, ["--workdir=run"], root)
    units = np.array([by_file[str(file)] for file in files_of(splits["test"])])
    pairs, same = splits["test"].pairs["held_out"]
    distances = np.square(units[pairs[:, 0]] - units[pairs[:, 1]]).sum(1)
    assert_scores_of({"": Trials(distances, same == 1)}, metrics)

    # With more people and another share, still nobody is scored who was trained on.
    newcomers = {f"new{person}" for person in range(4)}
    write_people(root, sorted(newcomers), seed=1)
    cli(PROJECT, "--workdir=run", "--mode=eval", "--config.data.holdout=0.6")
    count = read_json(tmp_path / "run/eval.json")["metrics"]["test/count"]
    assert metrics["test/count"] < count <= 6 * len(tested | newcomers)


@settings(max_examples=30)
@given(image_counts=st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_made_pairs_are_rightly_labelled_balanced_and_capped(image_counts):
    labels = np.repeat(np.arange(len(image_counts)), image_counts)
    people = People(
        Files(FileList(Path(), map(str, labels))), labels, None, [str(count) for count in image_counts]
    )
    pair_list = make_pairs(people)
    if max(image_counts) < 2 or len(set(labels)) < 2:
        assert pair_list is None
        return
    first, second = pair_list.pairs.T
    np.testing.assert_array_equal(labels[first] == labels[second], pair_list.same)
    assert pair_list.same.tolist() == [1, 0] * (len(first) // 2)
    genuine = {frozenset(pair) for pair in pair_list.pairs[::2]}
    assert len(genuine) == len(first) // 2 and all(len(pair) == 2 for pair in genuine)
    by_identity = collections.Counter(labels[first[::2]])
    for label, count in enumerate(image_counts):
        assert by_identity[label] == min(15, count * (count - 1) // 2)
