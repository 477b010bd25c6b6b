"""Hold-outs follow the examples' own identities, and nothing is both trained on and scored."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.config import base_config
from core.data import ArraySource, Data, Screen, identity, with_validation
from core.data.file_list import FileList
from core.data.history import History, encode_record, following
from core.data.sampling import base_rows
from core.data.splitting import Holdout, with_holdout
from core.datasets import leaks
from core.errors import UserError


class Numbered(ArraySource):
    """An example's content is its number, from which its class and its patient follow."""

    def __init__(self, numbers, is_grouped=False):
        self.numbers = np.array(numbers)
        super().__init__(x=self.numbers[:, None], label=self.numbers % 3)
        self.is_grouped = is_grouped

    def inputs(self):
        return self.columns["x"]

    def groups(self):
        return np.array([f"p{number // 4}" for number in self.numbers]) if self.is_grouped else None


def numbers_of(source):
    base, rows = base_rows(source)
    return set(base.numbers[rows].tolist())


def split(numbers, holdout, is_grouped=False, record=""):
    source = Numbered(numbers, is_grouped)
    with following(History(record)):
        return with_holdout({"train": source}, holdout, source.columns["label"])


EDITS = st.lists(
    st.tuples(st.sampled_from(["add", "remove", "copy", "reorder"]), st.integers(0, 999)), max_size=5
)
HOLDOUTS = st.sampled_from(
    [Holdout(0.1), Holdout(0.3), Holdout(0.1, stratify=True), Holdout(folds=3), Holdout(folds=3, fold=2)]
)


def edited(numbers, kind, seed):
    noise = np.random.default_rng(seed)
    if kind == "add":
        return [*numbers, *noise.integers(2000, size=20)]
    if kind == "copy":
        return [*numbers, *noise.choice(numbers, 20)]
    return list(noise.permutation(numbers))[: len(numbers) - 10 * (kind == "remove")]


@settings(max_examples=60)
@given(st.integers(0, 1000), EDITS, HOLDOUTS, st.booleans(), st.data())
def test_no_history_of_edits_and_runs_leaks(first, edits, holdout, is_grouped, data):
    numbers = list(range(first, first + 120))
    record = ""
    ever_trained = set()
    for kind, seed in [("reorder", 0), *edits]:
        numbers = edited(numbers, kind, seed)
        try:
            splits = split(numbers, holdout, is_grouped, record)
        except UserError as error:  # The last run trained on all that another hold-out would take.
            assert record and "data.overlap=any" in str(error)
            continue
        ever_trained |= numbers_of(splits["train"])
        unit = 4 if is_grouped else 1
        assert {x // unit for x in numbers_of(splits["val"])}.isdisjoint(x // unit for x in ever_trained)
        assert len(splits["train"]) + len(splits["val"]) == len(numbers)

        record = leaks.record_of(Data(splits), record)
        resumed = split(numbers, holdout, is_grouped, record)
        assert resumed["val"].indices.tolist() == splits["val"].indices.tolist()
        holdout = data.draw(HOLDOUTS)


@settings(max_examples=30)
@given(EDITS, HOLDOUTS, st.booleans())
def test_an_example_keeps_its_side_when_others_come_and_go(edits, holdout, is_grouped):
    numbers = list(range(800))
    before = numbers_of(split(numbers, holdout, is_grouped)["val"])
    assert len(before) / 800 == pytest.approx(holdout.fraction or 1 / 3, abs=0.07)
    for kind, seed in edits:
        numbers = edited(numbers, kind, seed)
    after = numbers_of(split(numbers, holdout, is_grouped)["val"])
    assert {x for x in after if x < 800} == before & set(numbers)


@pytest.mark.parametrize("count", [5, 200])
def test_folds_cover_everything_once(count):
    folds = [numbers_of(split(range(count), Holdout(folds=5, fold=fold))["val"]) for fold in range(5)]
    assert sorted(number for fold in folds for number in fold) == list(range(count))


def test_small_classes_are_on_both_sides_of_a_stratified_hold_out():
    for fraction in (0.01, 0.99):
        for part in split(range(6), Holdout(fraction, stratify=True)).values():
            assert sorted(number % 3 for number in numbers_of(part)) == [0, 1, 2]


def test_two_groups_that_share_a_picture_stay_together():
    source = Numbered(np.repeat(np.arange(40), 2))
    source.groups = lambda: np.array([f"p{row}" for row in range(80)])
    splits = with_validation({"train": source}, 0.5)
    assert numbers_of(splits["train"]).isdisjoint(numbers_of(splits["val"]))


def test_copies_in_a_users_own_arrays_stay_together():
    rows = np.random.default_rng(0).random((50, 3))
    val = with_validation({"train": ArraySource(x=np.tile(rows, (2, 1)))}, 0.2)["val"]
    assert (np.bincount(val.indices % 50) != 1).all()


def separated(splits, overlap="none", record=""):
    screen = Screen(base_config(data={"overlap": overlap}))
    with following(History(record, overlap=overlap)):
        found = screen.separate(splits)
    return {name: numbers_of(source) for name, source in found.items()}, screen.passed_over


def test_training_copies_of_scored_examples_are_left_out_and_counted():
    splits = {"train": Numbered([0, 1, 2, 3, 3]), "val": Numbered([3, 4]), "test": Numbered([1, 5])}
    found, passed_over = separated(splits)
    assert found == {"train": {0, 2}, "val": {3, 4}, "test": {1, 5}}
    assert len(passed_over["training copies of scored examples"]) == 3
    assert separated(splits, "any")[0]["train"] == {0, 1, 2, 3}


def test_no_test_example_helps_to_choose_the_best_epoch():
    splits = {"train": Numbered([0, 1]), "val": Numbered([2, 3]), "test": Numbered([3, 4])}
    found, passed_over = separated(splits)
    assert found == {"train": {0, 1}, "val": {2}, "test": {3, 4}}
    assert len(passed_over["validation copies of scored examples"]) == 1
    with pytest.raises(UserError, match="val split has nothing but"):
        separated(splits | {"val": splits["test"]})


def test_a_group_in_two_splits_or_in_the_weights_past_needs_a_key():
    splits = {"train": Numbered([0, 1, 4], True), "test": Numbered([5, 8], True)}
    record = leaks.record_of(Data(splits), "")
    for given_splits, past in ((splits, ""), ({"test": splits["test"]}, record)):
        with pytest.raises(UserError, match=r"p1\.\n.*data\.overlap=groups"):
            separated(given_splits, record=past)
        assert separated(given_splits, "groups", past)[0]["test"] == {5, 8}


def test_a_large_sets_files_are_read_again_only_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_UNCACHED_FILES", 1)
    for name in "abc":
        (tmp_path / name).write_text(name)
    read = []
    monkeypatch.setattr(
        identity.packed, "read_bytes", lambda path: read.append(path) or (tmp_path / path).read_bytes()
    )
    a, b, c = identity.of_files(FileList(tmp_path, "abc"), tmp_path / "cache")
    before = (tmp_path / "b").stat()
    while (tmp_path / "b").stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        (tmp_path / "b").write_text("c")
    os.utime(tmp_path / "b", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identity.of_files(FileList(tmp_path, "abc"), tmp_path / "cache").tolist() == [a, c, c] and b != c
    assert [path[-1] for path in read] == list("abcb")


def test_a_large_record_takes_no_stranger_for_a_training_example():
    trained, strangers = np.random.default_rng(0).integers(2**64, size=(2, 2_000_000), dtype=np.uint64)
    past = History(encode_record(trained))
    assert np.flatnonzero(past.was_trained_on(np.append(trained[:2], strangers))).tolist() == [0, 1]
