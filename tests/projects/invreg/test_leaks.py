"""Nobody is both trained on and scored, and a manifest gives back the data that it was written from."""

import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core import runs
from core.config import extended
from core.data.history import History, following
from core.datasets import fingerprints, leaks
from core.errors import UserError
from core.testing import assert_identical
from projects.invreg import data
from projects.invreg.main import PROJECT
from tests.projects.invreg.synthetic_sets import NO_PAIRS, config_for, files_of, write_people, write_rfw
from tests.runs import final_state
from third_party import recordio

COPIES = "training copies of scored examples"


def names(prefix, count):
    return [f"{prefix}{person}" for person in range(count)]


def people_of(found, split):
    return {file.parent.name for file in files_of(found.splits[split])}


def after(found, overlap="none"):
    """The history of weights that were trained on this data."""
    return following(History(leaks.record_of(found, ""), found.spec["examples"], overlap))


@settings(max_examples=8)
@given(
    removed=st.sets(st.sampled_from(names("p", 30)), max_size=5),
    added=st.integers(0, 8),
    copied=st.sets(st.sampled_from(names("p", 30)), max_size=2),
)
def test_people_keep_their_sides_as_others_come_and_go(removed, added, copied):
    with tempfile.TemporaryDirectory() as folder:
        root = write_people(Path(folder), names("p", 30), images=2)
        config = config_for(root, holdout=0.4)
        before = data.load(config)
        trained, held = people_of(before, "train"), people_of(before, "test")
        seen = {file.read_bytes() for file in files_of(before.splits["train"])}
        with after(before):
            for name in removed:
                shutil.rmtree(root / name)
            write_people(root, names("new", added), images=2, seed=1)
            with following(History()):
                assert people_of(data.load(config), "test") & (trained | held) == held - removed

            for name in copied - removed:
                shutil.copytree(root / name, root / f"alias of {name}")
            assert seen.isdisjoint(
                x.read_bytes() for x in files_of(data.load(config, before.spec).splits["test"])
            )
        splits = data.load(config).splits
        pictures = [{file.read_bytes() for file in files_of(source)} for source in splits.values()]
        assert pictures[0].isdisjoint(pictures[1])


def test_the_smallest_share_still_gives_pairs(tmp_path):
    found = data.load(config_for(write_people(tmp_path, names("p", 10)), holdout=1e-9))
    assert len(people_of(found, "test")) == 2


def test_pairs_that_choose_the_best_epoch_are_not_test_pairs(tmp_path):
    write_people(tmp_path / "train", names("p", 4), seed=9)
    write_rfw(tmp_path)
    african, asian = (f"test/txts/{group}/{group}_pairs.txt" for group in ("African", "Asian"))
    apart = config_for(tmp_path, val_pairs=(african,), test_pairs=(asian,))
    assert set(data.load(apart).splits) == {"train", "val", "test"}
    shared = config_for(tmp_path, val_pairs=(african,), test_pairs=(african, asian))
    with pytest.raises(UserError, match="8 test pairs are also validation pairs"):
        data.load(shared)
    shared.data.overlap = "any"
    assert "test" in data.load(shared).splits


def test_a_training_copy_of_a_scored_picture_is_left_out_and_counted(tmp_path):
    write_people(tmp_path / "train", names("p", 3))
    write_people(tmp_path / "test", names("q", 2), seed=1)
    for copy in ("train/p0/copy.png", "test/q0/z.png"):
        shutil.copy(tmp_path / "test/q0/q0_0001.png", tmp_path / copy)
    found = data.load(config_for(tmp_path))
    assert (found.spec["examples"], len(found.splits["test"])) == (9, 6)
    assert found.passed_over[COPIES] == [str(tmp_path / "train/p0/copy.png")]
    assert data.load(config_for(tmp_path, overlap="any")).spec["examples"] == 10


@pytest.mark.parametrize("pair_file", ["named.txt", "packed.bin"])
@pytest.mark.parametrize("as_records", [False, True])
def test_a_person_of_the_pairs_is_trained_on_only_with_a_key(tmp_path, pair_file, as_records):
    write_people(tmp_path, names("p", 3))
    (tmp_path / "named.txt").write_text("p0 1 2\np0 1 p1 1\n")
    images = [file.read_bytes() for file in sorted(tmp_path.glob("*/*.png"))]
    (tmp_path / "packed.bin").write_bytes(pickle.dumps(([images[x] for x in (0, 1, 0, 3)], [True, False])))
    if as_records:
        recordio.write(tmp_path / "train.rec", [(key, [key // 3], x) for key, x in enumerate(images)])
    with pytest.raises(UserError, match=r"data\.overlap=groups"):
        data.load(config_for(tmp_path, test_pairs=(pair_file,)))
    found = data.load(config_for(tmp_path, test_pairs=(pair_file,), overlap="groups"))
    assert (found.spec["examples"], len(found.passed_over[COPIES])) == (6, 3)


def test_weights_are_not_scored_on_what_they_were_trained_on(tmp_path):
    trained = data.load(config_for(write_people(tmp_path, names("p", 2), images=1)))
    with after(trained):
        write_people(tmp_path, names("p", 2), images=3)
        (tmp_path / "pairs.txt").write_text("p0 1 2\np0 2 3\np0 2 p1 1\np0 2 p1 2\n")
        with pytest.raises(UserError, match="weights were trained on 2 people"):
            data.load(config_for(tmp_path, test_pairs=("pairs",)), trained.spec)
    with after(trained, "groups"):
        found = data.load(config_for(tmp_path, test_pairs=("pairs",), overlap="groups"), trained.spec)
    assert {file.stem[-1] for file in files_of(found.splits["test"])} == {"2", "3"}


def test_weights_without_a_record_are_not_scored_on_everyone(tmp_path):
    write_people(tmp_path, names("p", 3))
    with following(History(recognises=lambda files: False)):
        with pytest.raises(UserError, match=r"data\.overlap=any"):
            data.load(config_for(tmp_path), {})
        assert len(data.load(config_for(tmp_path, overlap="any"), {}).splits["test"]) == 9


def test_a_run_of_an_earlier_release_keeps_its_hold_out(tmp_path):
    write_people(tmp_path / "images", names("p", 12))
    (tmp_path / "images/empty").mkdir()
    with following(History(is_legacy=True)):
        found = data.load(config_for(tmp_path, holdout=0.25))
    # As release 91e60be gives them.
    assert sorted(people_of(found, "test")) == ["p0", "p5", "p7"]
    assert (found.spec["roster"], fingerprints.quick_fingerprint(found.splits)) == (
        "cedb0c98b3e792d6",
        "0e27183ec5ec85c5",
    )


def test_an_unedited_manifest_trains_to_the_same_bits_and_an_edit_counts(cli, tmp_path):
    root = write_people(tmp_path / "faces", [f"{'AB'[n % 2]}/{n}" for n in range(12)])
    options = {"label_level": 2, "holdout": 0.25, "groups": "folders"}
    flags = [f"--config.data.{key}={value}" for key, value in (options | {"root": root}).items()]
    cli(PROJECT, *NO_PAIRS, *flags, "--mode=inspect", "--workdir=look")
    manifest = tmp_path / "look/manifest.csv"
    scores = []
    for name, table in (("folders", ""), ("table", str(manifest))):
        config = extended(config_for(root, table=table, **options), train={"steps": 2})
        scores.append(runs.train(PROJECT, config, tmp_path / name).metrics)
    assert_identical(final_state(tmp_path / "table"), final_state(tmp_path / "folders"))
    assert scores[0] == scores[1]

    manifest.write_text(manifest.read_text().replace(",train", ",test", 1))
    with pytest.raises(UserError, match="share 1 people"):
        data.load(config)
