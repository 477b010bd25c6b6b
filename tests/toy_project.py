"""The toy task as a project outside the repository, which trains in a fraction of a second."""

import dataclasses

from core import optim
from core.config import base_config
from core.launch import Project
from core.task import Best
from tests import toy_configs
from tests.helpers import toy_data, toy_task


def defaults():
    train = {"epochs": 3, "batch_size": 4, "checkpoint_every": 4, "log_every": 1}
    return base_config(train=train, model={"dropout": 0.1}, optim={"lr": 0.3})


def load_data(config, spec=None):
    return toy_data(val=9, test=7)


def build(config, spec=None):
    optimizer = optim.sgd(config.optim.lr, momentum=0.9)
    lengths = {name: config.train[name] for name in ("epochs", "steps", "patience")}
    task = toy_task(norm=True, dropout=config.model.dropout, optimizer=optimizer, **lengths)
    return dataclasses.replace(task, best=(Best("loss", higher_is_better=False),))


PROJECT = Project("toy", toy_configs, defaults, load_data, build)
