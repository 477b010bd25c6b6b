"""Flags, overrides and config files, through the classification binary."""

import pytest

from core.config import apply_override, base_config
from projects.classification.main import PROJECT
from tests.helpers import read_json


@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [
        (True, "False", False),
        (False, None, True),
        (1, "1e3", 1000),
        (0.5, "2", 2.0),
        ("", "123", "123"),
        ((), "(30, 60)", (30, 60)),
        ((), "stem.*,layers.[01].*", ("stem.*", "layers.[01].*")),
        ((0.5,), "[1,2]", (1.0, 2.0)),
        ((1,), "()", ()),
    ],
)
def test_overrides_keep_the_type(default, text, expected):
    config = base_config(own={"key": default})
    apply_override(config, "own.key", text)
    assert repr(config.own.key) == repr(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.train.epoch=3", "Did you mean train.epochs?"),
        ("--config.train.lr=3", "Did you mean optim.lr?"),
        ("--config.train=3", "is a section"),
        ("--config.train.epochs=2.5", "train.epochs: '2.5' is not a whole number"),
        ("--config.train.epochs=0", "train.epochs is 0, but must be at least 1"),
        ("--config.optim.lr=nan", "optim.lr: 'nan' is not a finite number"),
        ("--config.optim.milestones=a,b", "optim.milestones is ('a', 'b')"),
        ("--config.train.sync_bn=maybe", "not true or false"),
        ("--config.train.sync_bn False", "--config.train.sync_bn=False"),
        ("--config.model.name=resnet_20", "Did you mean resnet20?"),
        ("--config.data.mean=0.1,0.2", "data.mean has 2 values"),
        ("--config.train.freeze=haed.*", "matches no parameter"),
        ("--config=smok", "Did you mean smoke?"),
        ("--mode=evl", "Did you mean eval?"),
        ("--wrkdir=x", "Did you mean --workdir?"),
        ("--epochs=3", "Did you mean --config.train.epochs?"),
        ("--device=tpu", "must be cpu, cuda or cuda:N"),
        ("--input=x.png", "--input belongs to --mode=predict"),
        ("--mode=eval", "needs weights"),
        ("--extend", "--extend needs the --workdir"),
        ("--resume_from=nowhere", "neither a checkpoint nor a run"),
        ("--config.init.weights=nowhere.pt", "nowhere.pt do not exist"),
        ("--config=folder", "FOLDER/train/<class>/"),
        ("--config=folder --config.data.root=nowhere", "nowhere does not exist"),
        ("--config=cifar10_resnet20 --config.data.root=.", "FOLDER/cifar-10-python.tar.gz"),
    ],
)
def test_a_mistake_exits_2_names_its_cause_and_writes_nothing(cli, tmp_path, arguments, message):
    assert message in cli(PROJECT, *arguments.split(), code=2).err
    assert list(tmp_path.iterdir()) == []


def test_a_users_own_config_file(cli, tmp_path):
    source = (
        "from projects.classification.configs import smoke\ndef get_config():\n    c = smoke.get_config()\n"
    )
    (tmp_path / "mine.py").write_text(source + "    c.train.epochs = 1\n    return c\n")
    cli(PROJECT, "--config=mine.py", "--config.seed=7")
    [workdir] = (tmp_path / "runs").iterdir()
    saved = read_json(workdir / "config.json")
    assert (saved["train"]["epochs"], saved["seed"]) == (1, 7)

    cli(PROJECT, f"--config={workdir}/config.json", "--workdir=again")
    assert (
        read_json(tmp_path / "again/summary.json")["metrics"]
        == read_json(workdir / "summary.json")["metrics"]
    )

    (tmp_path / "mine.py").write_text(source + "    c.train.epoch = 1\n    return c\n")
    assert "mine.py, line 4" in cli(PROJECT, "--config=mine.py", code=2).err


def test_help_lists_modes_configs_and_keys(cli):
    text = cli(PROJECT, "--help", "--config=smoke").out
    assert all(word in text for word in ("--resume_from", "profile", "cifar10_resnet56", "train.epochs=3"))
