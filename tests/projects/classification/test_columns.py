"""What tables, Parquet files and shards say of groups and splits is used, or else refused."""

import io
import json
import tarfile

import pytest

from core.data.history import History, following
from core.data.split_names import group_fields
from core.errors import UserError
from tests.projects.classification.writers import (
    EXAMPLES,
    examples_of,
    load,
    only,
    read_back,
    write_images,
    write_picture,
    write_table,
)

UNSPLIT = examples_of(["a", "b"], train=20, scored=0)


def with_columns(root, header, cells):
    write_images(root, UNSPLIT, "{number}.png")
    rows = "".join(f"{x.number}.png,{cells(x)}\n" for x in UNSPLIT)
    (root / "labels.csv").write_text(f"file,{header}\n{rows}")
    return root


def picture(tmp_path, example):
    write_picture(tmp_path / "one.png", example.number)
    return (tmp_path / "one.png").read_bytes()


def test_names_of_groups():
    names = ["anon_patient_id", "id_patient", "subj", "source_video", "video_file", "StudyInstanceUID"]
    assert set(group_fields([*names, "patient_age", "age_group", "age_group_id", "has_lesion"])) == set(names)


def test_among_columns_of_0_and_1_person_and_train_are_classes(tmp_path):
    root = with_columns(tmp_path, "person,train,dog", lambda x: f"{x.number % 2},{x.number % 3 // 2},1")
    assert load(root).spec["classes"] == ["person", "train", "dog"]


@pytest.mark.parametrize(
    ("header", "cells", "key"),
    [
        ("case,video", lambda x: f"{x.number},{x.number // 4}", "group_column"),
        ("Usage", lambda x: "Training" if x.number % 5 else "PublicTest", "split_column"),
        ("data_split", lambda x: x.number % 3, "split_column"),
        ("train", lambda x: x.number % 2, "split_column"),
    ],
)
def test_columns_with_two_readings_are_refused(tmp_path, header, cells, key):
    root = with_columns(tmp_path, f"label,{header}", lambda x: f"{x.label},{cells(x)}")
    with pytest.raises(UserError, match=f"data.{key}"):
        load(root)
    assert len(read_back(load(root, **{key: "none"}))) == len(UNSPLIT)
    with following(History(is_legacy=True)):  # A stored run goes on as it began.
        assert len(read_back(load(root))) == len(UNSPLIT)


def test_a_long_unused_cell_is_no_error(tmp_path):
    root = with_columns(tmp_path, "label,mask", lambda x: f"{x.label},{'1' * 200_000 * (x.number == 3)}")
    assert len(read_back(load(root))) == len(UNSPLIT)


def test_edits_to_a_manifest_are_not_passed_over(tmp_path):
    write_images(tmp_path, EXAMPLES, "{number}.png")
    table = tmp_path / "manifest.csv"
    write_table(
        table, EXAMPLES, "file,label,split,class_order,patient\n", "{number},{label},{split},,{label}"
    )
    with pytest.raises(UserError, match="share 3 groups"):
        load(tmp_path, table=table)
    table.write_text(table.read_text().replace(",ant,", ',"[""ant"", ""bee""]",', 1))
    with pytest.raises(UserError, match="a list in every row"):
        load(tmp_path, table=table)


def test_a_table_for_each_split_divides_class_folders(tmp_path):
    write_images(tmp_path, EXAMPLES, "images/{label}/{number}.png")
    for split in {x.split for x in EXAMPLES}:
        write_table(tmp_path / f"{split}.csv", only(split, EXAMPLES), "file,label\n", "{number},{label}")
    assert read_back(load(tmp_path)) == EXAMPLES


def test_tables_of_one_split_beside_the_class_folders_of_all(tmp_path):
    write_images(tmp_path, EXAMPLES, "{split}/{label}/{number}.png")
    training = only("train", EXAMPLES)
    write_table(tmp_path / "train.csv", training, "file,label,patient\n", "{number},{label},p{number}")
    assert read_back(load(tmp_path)) == EXAMPLES
    (tmp_path / "train.csv").unlink()
    corrected = [x._replace(label="bee") if x.label == "ant" else x for x in only("test", EXAMPLES)]
    write_table(tmp_path / "test.csv", corrected, "file,label\n", "{number},{label}")
    with pytest.raises(UserError, match="do not agree"):
        load(tmp_path)


def test_the_hubs_class_names_are_whole_and_its_one_file_may_have_splits(tmp_path):
    import pyarrow.parquet

    names = ["apple", "apple pie", "pie", "tench, Tinca"]
    examples = examples_of(names)
    rows = [
        {"image": {"bytes": picture(tmp_path, x)}, "labels": names.index(x.label), "split": x.split}
        for x in examples
    ]
    described = {"info": {"features": {"labels": {"names": names, "_type": "ClassLabel"}}}}
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(described)})
    write_picture(tmp_path / "set/teaser.png")
    pyarrow.parquet.write_table(table, tmp_path / "set/train-00000-of-00001.parquet")
    assert read_back(load(tmp_path / "set")) == examples


def test_a_shards_json_gives_splits_and_groups(tmp_path):
    with tarfile.open(tmp_path / "shard-0.tar", "w") as shard:
        for x in EXAMPLES:
            fields = json.dumps({"label": x.label, "split": x.split, "patient_id": f"of/{x.label}"})
            for suffix, content in (("png", picture(tmp_path, x)), ("json", fields.encode())):
                member = tarfile.TarInfo(f"{x.number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    with pytest.raises(UserError, match="share 3 groups"):
        load(tmp_path / "shard-0.tar")
    assert read_back(load(tmp_path / "shard-0.tar", overlap="groups")) == EXAMPLES
