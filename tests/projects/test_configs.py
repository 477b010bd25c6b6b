"""Every packaged config of every project."""

import json
import re

import pytest

from core.config import apply_override, differences, flatten
from core.config.keys import meanings
from core.config.overrides import examples
from core.files import to_json
from core.launch import flags
from core.launch.config_files import load_config, saved_config
from core.launch.modes import MODES
from core.train import init_state, make_train_step
from tests import tiny_models
from tests.projects.registry import PROJECTS, SMOKES


@pytest.mark.parametrize("name", PROJECTS)
def test_each_config_is_listed_and_can_be_given_as_flags(cli, name):
    project = PROJECTS[name]
    usage = cli(PROJECTS[name], "--help").out
    assert all(f"  {mode} " in usage for mode in MODES)
    described = meanings(project.defaults())
    assert described.keys() == flatten(project.defaults()).keys()
    assert all(meaning in usage for meaning in described.values())
    for label in project.config_names():
        config = load_config(project, label)
        assert f"  {label} " in usage
        assert not differences(config, saved_config(project, json.loads(json.dumps(config.to_dict())), label))
        overridden = project.defaults()
        for key, value in flatten(config).items():
            apply_override(overridden, key, str(value))
        assert not differences(config, overridden)


def another(value):
    """A different value of the same type."""
    if isinstance(value, tuple):
        return (*value, value[0]) if value else (3,)
    if isinstance(value, bool | None):
        return not value
    if isinstance(value, str):
        return value + "é x"
    return value + 1


@pytest.mark.parametrize("name", PROJECTS)
def test_every_key_can_be_changed_by_a_flag_and_survives_saving(name):
    project = PROJECTS[name]
    for label in project.config_names():
        config = load_config(project, label)
        wanted = {key: another(value) for key, value in examples(config).items()}
        with flags.restored():
            request = flags.parse(project, [f"--config.{key}={x}" for key, x in wanted.items()])
        for key, text in request.overrides.items():
            apply_override(config, key, text)
        reloaded = saved_config(project, json.loads(to_json(config.to_dict())), label)
        assert repr(sorted(flatten(reloaded).items())) == repr(sorted(wanted.items()))


SMALL_INPUTS = {
    "classification": {"data.image_size": 32},
    "invreg": {"data.image_size": 32},
    "parallelformer": {"data.frames": 40},
    "simrec": {"data.image_size": 96, "augment.multi_scale": ()},
    "vipformer": {"data.points": 256, "model.groups": 16},
}


def recipes():
    """A recipe is `thorough` if its network is very deep, or an earlier one has the same `model` section."""
    seen = set()
    for name, project in PROJECTS.items():
        for label in project.config_names():
            if (name, label) not in SMOKES:
                model = repr((name, flatten(load_config(project, label).model)))
                is_costly = model in seen or re.search(r"r(esnet)?(50|56|1\d\d)\b", model)
                seen.add(model)
                yield pytest.param(name, label, marks=pytest.mark.thorough if is_costly else ())


@pytest.mark.parametrize(("name", "label"), list(recipes()))
def test_every_recipe_takes_a_step(name, label, tmp_path):
    config = tiny_models.replace_hub_models(load_config(PROJECTS[name], label), tmp_path)
    # Small inputs keep this quick, and leave the networks as they are.
    for key, smallest in SMALL_INPUTS.get(name, {}).items():
        apply_override(config, key, min(config[key], smallest))
    task = PROJECTS[name].build(config, None)
    state, metrics = make_train_step(task)(init_state(task), task.example_batch(size=2))
    assert state["skipped"] == 0 and metrics["loss"] > 0 and metrics["grad_norm"] > 0
