"""Every packaged config of every project."""

import json

import pytest

from core.config import apply_override, differences, flatten
from core.launch.job import load_config, saved_config
from core.train.initial import trainable_names
from tests.projects.registry import PROJECTS


@pytest.mark.parametrize("name", PROJECTS)
def test_each_config_builds_and_survives_saving_and_overriding(cli, name):
    project, usage = PROJECTS[name], cli(PROJECTS[name], "--help").out
    for label in project.config_names():
        config = load_config(project, label)
        assert f"  {label} " in usage
        assert trainable_names(project.build(config, None))
        assert not differences(config, saved_config(project, json.loads(json.dumps(config.to_dict())), label))
        overridden = project.defaults()
        for key, value in flatten(config).items():
            apply_override(overridden, key, str(value))
        assert not differences(config, overridden)
