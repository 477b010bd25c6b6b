"""Rank-1 and open-set identification, and --gallery, on synthetic faces and embeddings."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from core import runs
from core.config import extended
from core.data.cache import mapped
from core.data.folders import FileList
from projects.invreg import data
from projects.invreg.configs import smoke
from projects.invreg.evaluate import Searches, score_searches, search
from projects.invreg.main import PROJECT
from projects.invreg.predict import Gallery
from tests.projects.invreg.synthetic_sets import config_for, files_of, write_face, write_people, write_rfw


def test_rates_by_hand():
    own, other = np.array([0.9, 0.45, 0.3, 0.8]), np.array([0.1, 0.2, 0.5, 0.7])
    scores = score_searches([Searches(np.arange(4), own, other)], np.array(list("aabb")), fpir=0.25)
    # The threshold is 0.5, which one stranger of four passes.
    assert [scores[f"{group}rank1"] for group in ("", "a/", "b/")] == [75, 100, 50]
    assert [scores[f"{group}open_set_tpir"] for group in ("", "a/", "b/")] == [50, 50, 50]
    assert [scores[f"{group}open_set_fpir"] for group in ("", "a/", "b/")] == [25, 0, 50]
    assert scores["rank1_worst"] == 50


def test_embeddings_that_are_all_alike_identify_nobody():
    searches = search(np.ones((4, 2)), np.arange(4), np.array(list("abab")))
    assert score_searches([searches], np.full(4, ""), 0.01)["rank1"] == 0


@pytest.mark.parametrize("layout", ["pair files", "folders"])
def test_each_groups_rank1_is_what_a_gallery_gives(run, tmp_path, layout):
    groups = ("African", "Asian")
    if layout == "folders":
        write_people(tmp_path / "faces", [f"{group}/{group}{n}" for group in groups for n in range(3)], 5)
        config = config_for(tmp_path / "faces", label_level=2, groups="folders", overlap="any")
    else:
        config = config_for(write_rfw(tmp_path / "faces"), test_pairs=groups)
    overrides = {f"data.{key}": value for key, value in config.data.items()}
    metrics = runs.load(run.path, overrides=overrides).evaluate()
    files = files_of(data.load(config, {}).splits["test"])
    enrolled = {file.parent: file for file in reversed(files)}
    for group in groups:
        for folder, file in enrolled.items():
            if layout == "folders" or folder.parent.name == group:
                (tmp_path / group).mkdir(exist_ok=True)
                shutil.copy(file, tmp_path / group / f"{folder.name}.png")
        probes = [x for x in files if x.parts[-3] == group and x not in enrolled.values()]
        rows = run.predict(probes, gallery=tmp_path / group, threshold=-1)
        hits = [row["identity"] == Path(row["input"]).parent.name for row in rows]
        assert metrics[f"test/{group}/rank1"] == pytest.approx(100 * np.mean(hits))


def test_the_synthetic_pairs_people_agree_with_their_labels(run):
    source = data.load(smoke.get_config()).splits["test"]
    for group, (pairs, same) in source.pairs.items():
        rows, names = source.people[group]
        first, second = names[pairs - rows[0]].T
        np.testing.assert_array_equal(first == second, same)
        assert f"test/{group}/open_set_tpir" in run.metrics


def test_a_gallery_names_faces_from_the_runs_threshold_on(cli, run, tmp_path):
    write_people(tmp_path / "people/wrapper", ["ann", "bo"], images=2)
    write_people(tmp_path / "in", ["stranger"], images=4, seed=1)
    shutil.copy(tmp_path / "people/wrapper/bo/bo_0002.png", tmp_path / "in/known.png")
    flags = (f"--config.init.weights={run.path}", "--mode=predict", "--input=in", "--gallery=people")
    result = cli(PROJECT, *flags)
    threshold = run.metrics["val/score_threshold"]
    assert f"from a score of {threshold:.4f}" in result.err
    enrolled = run.embed(tmp_path / "people")
    for row in result.lines:
        cosines = enrolled @ row["embedding"]
        assert row["score"] == pytest.approx(cosines.max(), abs=1e-5)
        assert row["identity"] == (
            ["ann", "bo"][cosines.argmax() // 2] if row["score"] >= threshold else None
        )

    strict = (*flags, f"--threshold={np.mean(sorted(row['score'] for row in result.lines)[-2:])}")
    result = cli(PROJECT, *strict)
    assert [row["identity"] for row in result.lines] == ["bo", None, None, None, None]
    assert "Enrolling" not in result.err
    write_face(tmp_path / "people/wrapper/bo/bo_0002.png", 7)
    assert cli(PROJECT, *flags).lines[0]["score"] < result.lines[0]["score"]

    other = runs.train(PROJECT, extended(smoke.get_config(), train={"steps": 1}), tmp_path / "other")
    [row] = other.predict(tmp_path / "people/wrapper/bo/bo_0002.png", gallery=tmp_path / "people")
    assert row["score"] == pytest.approx(1, abs=1e-5)  # Not the first run's cached embeddings.


def test_a_gallery_without_a_threshold_or_faces_is_refused(cli, run, tmp_path):
    write_people(tmp_path / "people", ["ann"])
    shutil.copy(run.path / "best.safetensors", tmp_path)
    flags = ("--config.init.weights=best.safetensors", "--mode=predict", "--input=people")
    assert "--threshold=COSINE" in cli(PROJECT, *flags, "--gallery=people", code=2).err
    assert "from -1 to 1" in cli(PROJECT, *flags, "--gallery=people", "--threshold=1.5", code=2).err
    (tmp_path / "empty").mkdir()
    assert "has no faces" in cli(PROJECT, *flags, "--gallery=empty", "--threshold=0.5", code=2).err


def test_a_million_faces_are_searched_in_little_memory(tmp_path):
    count, planted = 1_000_000, [0, 8191, 8192, 999_999]
    units = np.random.default_rng(0).standard_normal((count, 16), np.float32)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    units.tofile(tmp_path / "units")
    files = FileList(tmp_path, (f"{row}.jpg" for row in range(count)))
    gallery = Gallery(files, mapped(tmp_path / "units", np.float32, units.shape), 0.99)
    tracemalloc.start()
    rows = gallery.identify(units[planted])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [row["identity"] for row in rows] == list(map(str, planted))
    assert peak < units.nbytes / 20
