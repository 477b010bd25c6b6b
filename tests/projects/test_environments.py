"""Environments from folders and tables, in the three classifiers."""

import csv

import numpy as np
import pytest

from core import runs
from core.config import apply_override, flatten
from core.data import name_of
from core.data.environments import environments_of
from core.errors import UserError
from tests.helpers import quick_first, read_json
from tests.projects.registry import PROJECTS
from tests.projects.test_folders import CLASSES, LAYOUTS, config_of, labelled, picture

IMAGES = LAYOUTS["image classes"]
SITES = ("East", "North", "West")


def by_site(root, name="image classes"):
    """<site>/<class>/, with 8 examples in each group."""

    def array(*shape):
        return lambda path, seed: np.save(f"{path}.npy", np.random.default_rng(seed).normal(size=shape))

    writers = {"clouds": array(64, 3), "clips": array(9, 25, 3)}
    labelled(writers.get(name, lambda path, seed: picture(path.with_suffix(".png"), seed)), SITES)(root, None)
    return root


def load(root, **keys):
    config = config_of(IMAGES, **{"data.root": str(root)}, **{f"data.{k}": str(x) for k, x in keys.items()})
    return PROJECTS["classification"].load_data(config, None)


def described(data):
    """Each example's split and environment, by its file."""
    return {
        name_of(source, index): (split, data.spec["environments"][number].lower())
        for split, source in data.splits.items()
        for index, number in enumerate(environments_of(source))
    }


@pytest.mark.parametrize("method", quick_first("fishr", "dro"))
@pytest.mark.parametrize("name", ["image classes", "clouds", "clips"])
def test_each_classifier_trains_without_an_environment_and_scores_its_groups(tmp_path, name, method):
    layout = LAYOUTS[name]
    keys = {"data.root": str(by_site(tmp_path / "data", name)), "data.environment_level": "1"}
    keys |= {"data.test_environment": "West", "data.holdout": "0.3", "robust.method": method}
    config = config_of(
        layout, **keys, **{"train.batch_size": "8", "train.steps": "6", "train.accumulate": "1"}
    )
    for key in {"augment.mixup", "augment.cutmix", "train.nominal_batch_size"} & flatten(config).keys():
        apply_override(config, key, "0")
    run = runs.train(PROJECTS[layout.project], config, tmp_path / "run")
    summary = read_json(tmp_path / "run/summary.json")
    found = summary["metrics"]
    assert summary["goal"]["metric"] == "worst_group_top1"
    assert not any("West" in key for key in found if key.startswith("val/"))
    groups = [found[f"test/{label}, West/top1"] for label in CLASSES]
    assert [found[f"test/{label}, West/count"] for label in CLASSES] == [8, 8]
    assert (found["test/worst_group_top1"], found["test/top1"]) == pytest.approx(
        (min(groups), np.mean(groups))
    )
    assert "too few to judge" in (tmp_path / "run/report.html").read_text()
    if name == "image classes":
        predicted = run.predict(tmp_path / "data/West/tea")
        assert groups[1] == pytest.approx(100 * np.mean([row["label"] == "tea" for row in predicted]))


def test_a_manifest_keeps_the_environments_and_a_column_may_have_any_name(cli, tmp_path):
    root = by_site(tmp_path / "data")
    expected = described(load(root, environment_level=1, holdout=0.3))
    assert all(f"/{site}/" in file.lower() for file, (_, site) in expected.items()) and len(expected) == 48
    flags = ["--config=smoke", "--config.data.dataset=folder", f"--config.data.root={root}"]
    flags += ["--config.data.environment_level=1", "--config.data.holdout=0.3"]
    cli(PROJECTS["classification"], *flags, "--mode=inspect", "--workdir=seen")
    manifest = tmp_path / "seen/manifest.csv"
    assert described(load(root, table=manifest)) == expected
    manifest.write_text(manifest.read_text().replace("environment", "Hospital"))
    assert described(load(root, table=manifest, environment_column="hospital")) == expected
    for name in ("West", "west"):
        held = described(load(root, table=manifest, environment_column="Hospital", test_environment=name))
        assert all((split == "test") == (site == "west") for split, site in held.values())


def test_what_is_missing_is_named(cli, tmp_path):
    root = by_site(tmp_path / "data")
    with pytest.raises(UserError, match="one of East, North, West"):
        load(root, environment_level=1, test_environment="South")
    rows = [[x.relative_to(root), x.parent.name, "", "val"] for x in sorted(root.glob("East/*/*"))]
    rows += [[x.relative_to(root), x.parent.name, "west", "train"] for x in root.glob("West/*/*")]
    with (tmp_path / "t.csv").open("w") as table:
        csv.writer(table).writerows([["file", "label", "site", "split"], *rows])
    with pytest.raises(UserError, match="is in val, and has no environment"):
        load(root, table=tmp_path / "t.csv", environment_column="site")
    message = cli(PROJECTS["classification"], "--config=digits_mlp", "--config.robust.method=dro", code=2).err
    assert "data.environment_column" in message and "robust.infer" in message
    flags = ["--config=smoke", "--config.robust.method=dro"]
    assert "does not use it" in cli(PROJECTS["parallelformer"], *flags, code=2).err
    flags = ["--config=smoke", "--config.data.test_environment=West"]
    assert "does not use it" in cli(PROJECTS["parallelformer"], *flags, code=2).err


def test_only_examples_that_stay_in_training_may_lack_an_environment(tmp_path):
    labelled(lambda path, seed: picture(path.with_suffix(".png"), seed), ["train", "val/East", "val/West"])(
        tmp_path, None
    )
    data = load(tmp_path, environment_level=1)
    assert data.spec["environments"] == ["East", "West"] and data.spec["classes"] == list(CLASSES)
    assert [set(environments_of(data.splits[x])) for x in ("train", "val")] == [{-1}, {0, 1}]
    (tmp_path / "val").rename(tmp_path / "test")
    with pytest.raises(UserError, match="is in val, and has no environment"):
        load(tmp_path, environment_level=1, holdout=0.3)


def test_environments_above_the_splits(tmp_path):
    places = [f"{site}/{split}" for site in SITES for split in ("train", "test")]
    labelled(lambda path, seed: picture(path.with_suffix(".png"), seed), places)(tmp_path / "data", None)
    found = described(load(tmp_path / "data", environment_level=1, holdout=0))
    assert len(found) == 96 and all(
        f"/{site}/{split}/" in file.lower() for file, (split, site) in found.items()
    )


def test_patients_as_environments_stay_on_one_side(tmp_path):
    rows = [[x, x.parent.name, x.stem[-1]] for x in by_site(tmp_path).glob("*/*/*")]
    with (tmp_path / "t.csv").open("w") as table:
        csv.writer(table).writerows([["file", "label", "patient_id"], *rows])
    sides = set(
        described(load(tmp_path, table="t.csv", environment_column="patient_id", holdout=0.3)).values()
    )
    assert len(sides) == 8 and {split for split, _ in sides} == {"train", "val"}


def table_of(root, header, cells):
    with (root / "t.csv").open("w") as table:
        rows = [[x, x.parent.name, *cells(x)] for x in sorted(root.glob("*/*/*"))]
        csv.writer(table).writerows([["file", "label", *header], *rows])
    return "t.csv"


@pytest.mark.parametrize("key", ["environment_column", "group_column"])
def test_a_misspelt_column_of_a_manifest_is_refused(tmp_path, key):
    header = ["split", "environment", "group", "donor", "class_order"]
    table = table_of(by_site(tmp_path), header, lambda x: ["train", "a", x.stem, x.stem, ""])
    assert load(tmp_path, table=table, **{key: "column of the first table"}).spec["environments"] == ["a"]
    with pytest.raises(UserError, match="Did you mean donor"):
        load(tmp_path, table=table, **{key: "donnor"})


def test_a_mark_for_a_missing_value_is_no_environment(tmp_path):
    def cells(file):
        return {"East": ["#N/A", "train"], "North": ["NaN", "train"], "West": ["NA", "val"]}[file.parts[-3]]

    table = table_of(by_site(tmp_path), ["site", "split"], cells)
    data = load(tmp_path, table=table, environment_column="site")
    assert data.spec["environments"] == ["NA"] and set(environments_of(data.splits["train"])) == {-1}


def test_a_single_training_environment_is_no_wrapper(tmp_path):
    for place in ("train/East", "val/East", "val/West"):
        for label in CLASSES:
            (tmp_path / place / label / "day").mkdir(parents=True)
            picture(tmp_path / place / label / "day/0.png", len(list(tmp_path.rglob("*.png"))))
    spec = load(tmp_path, environment_level=1).spec
    assert (spec["classes"], spec["environments"]) == (list(CLASSES), ["East", "West"])


def test_an_environment_that_the_weights_were_trained_on_cannot_be_held_out(cli, tmp_path):
    flags = [
        "--config=smoke",
        "--config.data.dataset=folder",
        f"--config.data.root={by_site(tmp_path / 'data')}",
    ]
    flags += ["--config.data.environment_level=1", "--config.data.holdout=0.3", "--config.train.steps=1"]
    flags += ["--config.train.batch_size=8", "--config.train.accumulate=1"]
    project = PROJECTS["classification"]
    cli(project, *flags, "--config.data.test_environment=West", "--workdir=first")
    cli(project, "--workdir=first", "--mode=eval")
    flags += ["--config.init.weights=first", "--config.data.test_environment=east", "--workdir=second"]
    assert "trained on east" in cli(project, *flags, code=2).err
    cli(project, *flags, "--config.data.overlap=groups")


def flags_of(root, *settings):
    usual = "data.dataset=folder data.holdout=0.3 train.steps=1 train.batch_size=8 train.nominal_batch_size=0"
    settings = (*usual.split(), "augment.mixup=0", "augment.cutmix=0", f"data.root={root}", *settings)
    return [PROJECTS["classification"], "--config=smoke", *(f"--config.{x}" for x in settings)]


def test_balanced_groups_refuse_class_weights_which_would_correct_twice(cli, tmp_path):
    keys = ("data.environment_level=1", "robust.method=balance", "train.balance=weights")
    assert "train.balance=none" in cli(*flags_of(by_site(tmp_path / "data"), *keys), code=2).err


def test_an_environment_that_was_trained_on_without_its_name_cannot_be_held_out(cli, tmp_path):
    root = by_site(tmp_path / "data")
    cli(*flags_of(root, "data.label_level=2"), "--workdir=plain")
    flags = flags_of(root, "data.environment_level=1", "data.test_environment=West", "init.weights=plain")
    assert "trained on West" in cli(*flags, code=2).err


def test_a_group_that_validation_lacks_counts_as_the_smallest(tmp_path, caplog):
    def cells(file):
        return ["val" if file.stem[-1] < "4" and file.parts[-3:-1] != ("West", "tea") else "train"]

    keys = {"data.table": table_of(by_site(tmp_path), ["split"], cells), "data.environment_level": "1"}
    config = config_of(IMAGES, **keys, **{"data.root": str(tmp_path), "eval.best": "worst_group_top1"})
    PROJECTS["classification"].load_data(config, None)
    assert "(tea, West) has only 0 examples" in caplog.text


def test_multi_label_data_refuses_environments_when_it_is_only_scored(cli, tmp_path):
    for name, site in (("old", "East"), ("new", "West")):
        rows = [f"{n}.png,{('a', 'b', 'a;b')[n % 3]},{site}" for n in range(12)]
        for n in range(12):
            picture(tmp_path / name / f"{n}.png", n + 12 * (name == "new"))
        (tmp_path / name / "t.csv").write_text("\n".join(["file,labels,site", *rows]))
    cli(*flags_of(tmp_path / "old", "data.label_separator=;"), "--workdir=run")
    flags = ["--mode=eval", f"--config.data.root={tmp_path / 'new'}", "--config.data.environment_column=site"]
    assert "one label each" in cli(PROJECTS["classification"], "--workdir=run", *flags, code=2).err


def test_a_sweep_over_methods_says_why_it_is_unranked(cli, tmp_path):
    flags = flags_of(by_site(tmp_path / "data"), "data.environment_level=1")
    assert "different metrics chose" in cli(*flags, "--mode=sweep", "--sweep=robust.method=none,dro").out


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("smoke", "robust.method=dro"),
        ("smoke", "robust.infer=eiil"),
        ("smoke_parts", "robust.method=irm"),
        ("smoke_parts", "data.environment_level=1"),
        ("smoke_parts", "data.environment_column=site"),
        ("smoke_parts", "data.test_environment=West"),
    ],
)
def test_a_stage_that_would_ignore_a_key_refuses_it(cli, name, setting):
    result = cli(PROJECTS["vipformer"], f"--config={name}", f"--config.{setting}", code=2)
    assert setting.split("=")[0] in result.err
