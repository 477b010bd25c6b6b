import dataclasses
import functools
import itertools

import pytest
import torch

from core import testing
from core.launch.config_files import load_config
from core.train import init_state, make_train_step
from tests.benchmarks.baselines import ModuleTrainer
from tests.helpers import read_json
from tests.projects.registry import PROJECTS, SMOKES, smoke_task, smokes

CHECKS = [
    testing.check_purity,
    testing.check_determinism,
    testing.check_matches_torch,
    testing.check_gradients,
    testing.check_no_host_sync,
    testing.check_overfits,
]


shared_task = functools.cache(smoke_task)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("name", "config"), SMOKES)
def test_every_smoke_task_is_sound(name, config, check):
    check(shared_task(name, config))


@pytest.mark.parametrize(("name", "config"), smokes("classification"))
def test_a_step_compiles_without_breaks(name, config):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    task = smoke_task(name, config)
    compiled = dataclasses.replace(task, recipe=dataclasses.replace(task.recipe, compile=True))
    state = init_state(task)
    batch = task.example_batch()
    torch.compiler.reset()
    found = make_train_step(compiled, backend=backend)(state, batch)[1]
    expected = make_train_step(task)(state, batch)[1]
    assert len(graphs) == 1  # The forward and the backward pass together.
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("name", "config"), smokes())
def test_profiling_and_the_benchmarks_baseline(cli, tmp_path, name, config):
    cli(PROJECTS[name], f"--config={config}", "--mode=profile", "--workdir=.")
    assert read_json(tmp_path / "profile.json")["flops"] > 0
    task = smoke_task(name, config)
    batch = task.example_batch()
    torch.testing.assert_close(
        ModuleTrainer(task).step(batch), make_train_step(task)(init_state(task), batch)[1]["loss"]
    )


@pytest.mark.parametrize(("name", "config"), SMOKES)
def test_frozen_layers_can_keep_their_statistics(name, config):
    statistics = [x for x in shared_task(name, config).blueprint.buffer_names if x.endswith(".running_mean")]
    for statistic, keep in itertools.product(statistics[:1], (False, True)):
        settings = load_config(PROJECTS[name], config)
        settings.train.freeze = (statistic.replace("running_mean", "*"),)
        settings.train.freeze_statistics = keep
        task = PROJECTS[name].build(settings, None)
        before = init_state(task)
        after, _ = make_train_step(task)(before, task.example_batch())
        assert torch.equal(after["buffers"][statistic], before["buffers"][statistic]) == keep
    assert statistics or name in ("parallelformer", "colored_mnist")
