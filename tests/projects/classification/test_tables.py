"""Labels from tables, one or several to an image."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from core.data import name_of
from core.errors import UserError
from projects.classification.main import PROJECT
from tests.helpers import read_json
from tests.projects.classification.writers import QUICK, load


def bits(number):
    return [(number >> bit) & 1 for bit in range(3)]


def write(root, table, name="labels.csv", count=4, shade=0):
    """A table, and images/<n>.png, whose red, green and blue are the lowest bits of n."""
    (root / "images").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colour = tuple(200 * bit + shade + number for bit in bits(number))
        Image.new("RGB", (8, 8), colour).save(root / f"images/{number}.png")
    (root / name).write_text(table)


def number_of(path):
    return int(Path(path).stem)


def labels_by_file(data):
    """Each image's class or set of classes, in the order of the files' numbers."""
    classes = np.array(data.spec["classes"])
    found = {}
    for source in data.splits.values():
        labels = source.read(np.arange(len(source)), None)["label"].numpy()
        for row, label in enumerate(labels):
            found[number_of(name_of(source, row))] = set(classes[label > 0]) if label.ndim else classes[label]
    return [found[number] for number in sorted(found)]


ONE = ["golden retriever", "=cat", "golden retriever", "=cat"]
SEVERAL = [{"Cat", "Dog"}, {"Cat"}, {"Dog"}, {"Cat"}]
CASES = {
    "paths": ("file,label\n" + "".join(f"images/{n}.png,{x}\n" for n, x in enumerate(ONE)), ONE),
    "ids": ("id;Breed\n" + "".join(f"{n};{x}\n" for n, x in enumerate(ONE)), ONE),
    "an index column": (
        ",Image Name,class,age\n" + "".join(f"{n},{n}.png,{x},7\n" for n, x in enumerate(ONE)),
        ONE,
    ),
    "class numbers": (
        "Width,Height,ClassId,Path\n8,8,1,0\n8,8,0,1\n8,8,1,2\n8,8,0,3\n",
        ["1", "0", "1", "0"],
    ),
    "one-hot": ("file,A,B\n0,1,0\n1,0,1\n2,1.0,0.0\n3,0,1\n", ["A", "B", "A", "B"]),
    "columns that are not used": (
        "file,label,price,set,note,note\n"
        + "".join(f'{n},{x},"1,200",Base,a,b\n' for n, x in enumerate(ONE)),
        ONE,
    ),
    "one flag": ("id,has_cactus\n0,1\n1,0\n2,1\n3,0\n", ["1", "0", "1", "0"]),
    "flags": ("file,Cat,Dog\n0,1,1\n1,1,0\n2,0,1\n3,True,False\n", SEVERAL),
    "bars": ("file,label\n0,Cat|Dog\n1,Cat\n2,Dog\n3,Cat\n", SEVERAL),
    "semicolons": ("file,label\n0,Cat; Dog\n1,Cat\n2,Dog\n3,Cat\n", SEVERAL),
    "spaces": ("image_name,tags\n0,Cat Dog\n1,Cat\n2,Dog\n3,Cat\n", SEVERAL),
    "commas": ('file,labels\n0,"Cat, Dog"\n1,Cat\n2,Dog\n3,Cat\n', SEVERAL),
    "lists": ("""file,label\n0,"['Cat', 'Dog']"\n1,['Cat']\n2,"[""Dog""]"\n3,[Cat]\n""", SEVERAL),
    "none": ("file,label\n0,Cat|Dog\n1,Cat\n2,\n3,Cat\n", [{"Cat", "Dog"}, {"Cat"}, set(), {"Cat"}]),
}


@pytest.mark.parametrize("case", CASES)
def test_labels(tmp_path, case):
    table, expected = CASES[case]
    write(tmp_path / "set", table)
    assert labels_by_file(load(tmp_path)) == expected


def test_json_lines_and_a_row_for_each_label(tmp_path):
    lines = (json.dumps({"file_name": f"{n}.png", "labels": sorted(x)}) for n, x in enumerate(SEVERAL))
    write(tmp_path / "a", "\n".join(lines), "metadata.jsonl")
    assert labels_by_file(load(tmp_path / "a")) == SEVERAL
    write(tmp_path / "b", "file,label\n0,Cat\n0,Dog\n1,Cat\n2,Dog\n3,Cat\n")
    assert labels_by_file(load(tmp_path / "b", multi_label="true")) == SEVERAL


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\n0,a b\n1,a\n2,b\n3,b\n", r"'a b' may be one label or several.*data\.label_separator"),
        ("file,kind,age\n0,a,7\n1,b,8\n", r"data\.label_columns"),
        ("file,label\n0,a\n1,\n2,b\n", "line 3, column label is empty"),
        ("file,label\n0,a\n0,b\n", r"another label.*data\.multi_label"),
        ("file,label,split\n0,a,train\n1,b,train\n0,a,test\n", "in another split"),
        ("file,label,split\n0,a,train\n1,b,train\n2,c,test\n", "'c' is not among the training classes"),
        ("file,label,split\n0,a,train\n1,b,later\n", "neither train, val nor test"),
        ("file,label,split\n0,a,train\n1,b,\n2,b,test\n", "line 3, column split is empty"),
        ("file,label,phase\n0,a,train\n1,b,later\n2,b,test\n", "neither train, val nor test"),
        ("file,label,is_val,is_test\n0,a,0,0\n1,b,1,1\n", "line 3 has both is_val and is_test"),
        ("file,label\n0,a\n9,b\n", "line 3: there is no file 9"),
        ("file,a,b\n0,1,0\n1,,1\n", r"line 3, column a is empty.*data\.uncertain_labels"),
        ("file,a,b\n0,1,0\n1,2,1\n", r"data\.label_columns"),
        ("file,label\n0,a;b\n1,c\n", r"column label, 'a;b' may be one label or several"),
        ("file,label\n0,a\n1,b\n2,N/A\n", r"N/A, which may mean no label"),
        ("id,picture,label\n1,0.png,a\n2,1.png,b\n", r"either id or picture.*data\.file_column"),
        ("file,label,label\n0,a,b\n1,b,a\n", "two columns named label"),
        ("file,label,patient\n0,a,7\n1,b,\n", "line 3, column patient is empty"),
        ("file,age\n" + "".join(f"{n},{n % 15}.5\n" for n in range(20)), "20 rows have 15 different"),
    ],
)
def test_what_is_unclear_or_wrong_is_refused(tmp_path, table, message):
    write(tmp_path, table, count=20 if "age" in table else 4)
    with pytest.raises(UserError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("saved_as", "key"), [("cp1252", ""), ("utf-16", ""), ("cp1250", "cp1250")])
def test_a_table_in_another_encoding_still_gives_the_labels(tmp_path, saved_as, key):
    names = ["kočka" if key else "lièvre", "owl"] * 2
    write(tmp_path, "")
    for number in range(4):  # Folders that could be taken for the classes.
        (tmp_path / f"batch_{number // 2}").mkdir(exist_ok=True)
        (tmp_path / f"images/{number}.png").rename(tmp_path / f"batch_{number // 2}/{number}.png")
    rows = "file,label\r\n" + "".join(f"{n}.png,{x}\r\n" for n, x in enumerate(names))
    (tmp_path / "labels.csv").write_bytes(rows.encode(saved_as))
    assert labels_by_file(load(tmp_path, encoding=key)) == names
    (tmp_path / "labels.csv").write_bytes(rows.encode("utf-16-le"))
    with pytest.raises(UserError, match=r"data\.encoding"):
        load(tmp_path)


def test_a_key_says_what_empty_and_uncertain_findings_mean(tmp_path):
    write(tmp_path, "Path,Age,Edema,Mass\n0,50,1.0,\n1,51,-1.0,1.0\n2,52,,\n3,53,0.0,1.0\n")
    with pytest.raises(UserError, match=r"Edema, Mass are the classes, set data\.uncertain_labels"):
        load(tmp_path)
    for meaning, second in (("negative", {"Mass"}), ("positive", {"Edema", "Mass"})):
        found = labels_by_file(load(tmp_path, uncertain_labels=meaning))
        assert found == [{"Edema"}, second, set(), {"Mass"}]


def test_tables_whose_names_settle_nothing_are_chosen_by_a_key(tmp_path):
    write(tmp_path, "file,label\n0,a\n1,b\n")
    (tmp_path / "test_labels.csv").write_text("file,label\n2,b\n3,a\n")
    with pytest.raises(UserError, match=r"with data\.table"):
        load(tmp_path)
    splits = load(tmp_path, table="labels.csv,test_labels.csv").splits
    assert {name: source.labels.tolist() for name, source in splits.items()} == {
        "train": [0, 1],
        "test": [1, 0],
    }


def test_a_test_table_that_lacks_a_class_column_is_refused(tmp_path):
    write(tmp_path, "file,a,b\n0,1,0\n1,0,1\n", "train.csv")
    (tmp_path / "test.csv").write_text("file,a\n2,1\n3,0\n")
    with pytest.raises(UserError, match="has no column 'b'"):
        load(tmp_path)


def test_a_table_for_each_split_with_files_of_one_name(tmp_path):
    for split, order in (("train", "abab"), ("test", "bbaa")):
        write(tmp_path / split, "", ".unused", shade=4 * len(split))
        (tmp_path / f"{split}.csv").write_text(
            "id,label\n" + "".join(f"{n},{x}\n" for n, x in enumerate(order))
        )
    (tmp_path / "sample_submission.csv").write_text("id,label\n0,a\n")
    test = load(tmp_path).splits["test"]
    assert "test/images/0.png" in name_of(test, 0) and test.labels.tolist() == [1, 1, 0, 0]


def test_folds_keep_groups_whole_and_a_sweep_averages_them(cli, tmp_path):
    table = "file,label,patient\n" + "".join(f"{n},{'ab'[n // 3 % 2]},p{n // 3}\n" for n in range(18))
    write(tmp_path / "data", table, count=18)
    held = []
    for fold in "012":
        val = load(tmp_path / "data", folds="3", fold=fold).splits["val"]
        numbers = [number_of(name_of(val, row)) for row in range(len(val))]
        assert len(numbers) == 3 * len({number // 3 for number in numbers})
        held += numbers
    assert sorted(held) == list(range(18))
    sweep = ("--mode=sweep", "--sweep=data.fold=0,1,2", "--config.data.folds=3", "--config.train.epochs=1")
    printed = cli(PROJECT, *QUICK, *sweep, "--workdir=sweep").out
    scores = [run["metrics"]["val/top1"] for run in read_json(tmp_path / "sweep/sweep.json")["runs"]]
    assert "3/3" in printed and not list(tmp_path.glob("sweep/*/best.safetensors"))
    assert f"± {np.std(scores, ddof=1):.2g}" in printed


def test_a_run_with_several_labels_learns_and_its_csv_agrees_with_scikit_learn(cli, tmp_path):
    names = ["=red", "@green", "blue"]
    truth = np.array([bits(n) for n in range(32)])
    lines = [f"{n},{','.join(map(str, x))},{'test' if n < 8 else 'train'}" for n, x in enumerate(truth)]
    write(tmp_path / "data", "\n".join([f"file,{','.join(names)},split", *lines]), count=32)
    settings = ("train.epochs=12", "train.batch_size=8", "train.balance=weights", "data.holdout=0.2")
    cli(PROJECT, *QUICK, *(f"--config.{x}" for x in settings), "--workdir=run")
    printed = cli(PROJECT, "--workdir=run", "--mode=predict", "--input=data/images", "--output=out.csv").out
    predicted = {number_of(x["input"]): x for x in map(json.loads, printed.splitlines())}
    scores = [list(predicted[n]["probabilities"].values()) for n in range(8)]
    chosen = [[name in predicted[n]["labels"] for name in names] for n in range(8)]
    found = read_json(tmp_path / "run/summary.json")["metrics"]
    assert found["test/map"] == pytest.approx(100 * metrics.average_precision_score(truth[:8], scores))
    assert found["test/micro_f1"] == pytest.approx(100 * metrics.f1_score(truth[:8], chosen, average="micro"))
    assert found["test/map"] > 90

    with (tmp_path / "out.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert len(table) == 32 and table[1]["labels"] == "'=red"
    assert float(table[1]["probabilities_blue"]) == predicted[1]["probabilities"]["blue"]
