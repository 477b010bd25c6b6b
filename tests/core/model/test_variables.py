import dataclasses

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch import nn

from core.config import base_config
from core.data import ArraySource, Data
from core.errors import UserError
from core.inference import Runner
from core.model import Skeleton, call
from core.storage import Weights, read_weights, save_weights
from core.testing import check_no_host_sync
from core.train import fit, init_state, make_train_step
from projects.classification.main import PROJECT
from tests.core.model import zoo
from tests.helpers import read_json, vector


def test_a_teacher_takes_keywords_and_leaves_modes_and_tensors_alone():
    class Scaled(nn.Sequential):
        def forward(self, x, *, module=1):
            return super().forward(x) * module

    student = Scaled(nn.Embedding(2, 2, max_norm=1), nn.BatchNorm1d(2, eps=1e-12), nn.Dropout()).train()
    student[1].eval()
    teacher = {"0.weight": torch.tensor([[3.0, 4.0], [0.0, 0.0]])}
    assert call(student, teacher, torch.tensor([0]), module=10).tolist() == [pytest.approx([6, 8])]
    assert [layer.training for layer in student.modules()] == [True, True, False, True]
    assert teacher["0.weight"][0].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"tabel.weight": torch.ones(11, 4)}, "no tensor named tabel.weight. Did you mean table.weight"),
        ({"table.weight": torch.ones(4)}, r"table.weight is \[4\], but should be \[11, 4\]"),
        ({"table.weight": torch.ones(11, 4), "output.weight": torch.zeros(11, 4)}, "two values"),
    ],
)
def test_initial_weights_that_do_not_fit_are_refused(weights, message):
    with pytest.raises(UserError, match=message):
        init_state(zoo.task_of(zoo.Tied), weights=weights)


def test_initial_weights_may_be_a_state_dict():
    module = zoo.Tied()
    state = init_state(zoo.task_of(zoo.Tied), weights=module.state_dict())
    assert torch.equal(state["params"]["table.weight"], module.output.weight)


def test_a_runner_hands_out_the_states_values():
    task = zoo.task_of(zoo.Net)
    state = init_state(task, seed=1)
    found = Runner(task.model, state)(lambda model: dict(model.named_parameters()))
    assert torch.equal(vector(found), vector(state["params"]))


def test_lazy_layers_take_their_sizes_from_variables_where_there_is_no_task():
    task = zoo.task_of(zoo.lazy_layers)
    state = init_state(task)
    x = task.example_batch()["x"]
    apart = Runner(lambda: zoo.lazy_layers(), state)
    for _ in range(2):
        assert torch.equal(apart(lambda model: model(x)), Runner(task.model, state)(lambda model: model(x)))


def test_a_skeleton_is_differentiable_in_its_variables_after_the_call():
    task = zoo.task_of(zoo.norm_under_two_names)
    state = init_state(task)
    x = task.example_batch()["x"]
    found = []
    for recompute in (False, ("1",)):
        leaves = {name: param.clone().requires_grad_() for name, param in state["params"].items()}
        skeleton = Skeleton(task.model, training=True, recompute=recompute)
        output, _ = skeleton.apply({"params": leaves, "buffers": state["buffers"]}, lambda model: model(x))
        found.append(torch.autograd.grad(output.square().sum(), list(leaves.values())))
    torch.testing.assert_close(*found)


def test_the_loop_seeds_pythons_and_numpys_generators():
    task = zoo.task_of(zoo.DrawsFromPython)
    batch = task.example_batch(size=24)
    data = Data({"train": ArraySource(x=batch["x"].numpy(), y=batch["y"].numpy())})
    resumed = fit(task, fit(task, init_state(task), data, stop_at_step=3), data)
    assert torch.equal(vector(resumed["params"]), vector(fit(task, init_state(task), data)["params"]))


def test_the_step_takes_constants_to_the_states_device_and_dtype():
    task = zoo.task_of(zoo.PlainTensors)
    state = init_state(task)
    state["params"] = {name: param.double() for name, param in state["params"].items()}
    assert make_train_step(task)(state, task.example_batch())[1]["loss"].isfinite()
    check_no_host_sync(task)


class Unusual(zoo.NonPersistent):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(8, 8, bias=False)
        self.kernel = torch.randn(8, 8)
        self.twin.weight = self.stem.weight

    def middle(self, h):
        return super().middle(self.twin(h) @ self.kernel)


def unusual_project():
    def load_data(config, spec):
        batch = zoo.task_of(Unusual).example_batch(size=24)
        source = ArraySource(x=batch["x"].numpy(), y=batch["y"].numpy())
        return Data({"train": source, "val": source})

    def evaluate(runner, data, split):
        return runner.means(lambda model, batch: zoo.loss(model, batch, None), data.splits[split])

    return dataclasses.replace(
        PROJECT,
        defaults=base_config,
        load_data=load_data,
        build=lambda config, spec: dataclasses.replace(zoo.task_of(Unusual), evaluate=evaluate),
        import_weights=lambda path: Weights(load_file(path)),
    )


def test_a_runs_weights_are_a_state_dict_and_score_as_its_state_did(cli, tmp_path):
    def score(weights):
        cli(
            project, "--config=base.json", "--mode=eval", f"--config.init.weights={weights}", "--workdir=eval"
        )
        return read_json(tmp_path / "eval/eval.json")["metrics"]["val/loss"]

    project = unusual_project()
    (tmp_path / "base.json").write_text('{"seed": 5, "train": {"epochs": 2}}')
    cli(project, "--config=base.json", "--workdir=run")
    load_model(Unusual(), "run/last.safetensors", strict=True)
    in_training = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1]
    assert f'"val/loss": {score("run")}' in in_training

    # Format version 1 began with each tensor under its first name alone, and with non-persistent buffers.
    weights = read_weights("run")
    first_names = {
        name: x for name, x in (weights.tensors | weights.unsaved).items() if name != "twin.weight"
    }
    header = {"project": weights.project, "config": weights.config, "spec": {}, "step": 8}
    save_weights(tmp_path / "old.safetensors", {"params": first_names, "buffers": {}}, header)
    assert score("old.safetensors") == score("run")

    save_file({name: x.clone() for name, x in Unusual().state_dict().items()}, "theirs.safetensors")
    assert score("theirs.safetensors") != score("run")
