"""--mode=eval, and what all the modes that apply trained weights share."""

import torch

from core import distributed, tree
from core.data import Data
from core.distributed.gathered import as_wholes
from core.errors import UserError
from core.files import write_json
from core.inference import Runner
from core.launch.job import Job
from core.launch.loading import data_for, shared_fingerprint
from core.model import Variables
from core.model.variables import under_own_names
from core.reporting import logs
from core.reporting.results import format_results
from core.storage import Weights
from core.storage.records import PassedOver, Results, Scores
from core.task import Task
from core.train import evaluate
from core.train.initial import own_parts
from core.train.layout import gathered_cuts, sharded_cuts
from core.tree import Params

_MAX_NAMES = 100


def left_out(data: Data) -> Results:
    """The entries of summary.json and eval.json that count what was not read, and name the first of it."""
    passed_over = {}
    for reason, names in data.passed_over.items():
        passed_over[reason] = PassedOver(count=len(names), names=list(names[:_MAX_NAMES]))
    return Results(skipped_files=len(data.skipped), passed_over=passed_over)


def as_variables(task: Task, tensors: Params, device: torch.device) -> Variables:
    """Tensors that fit the task's model, in its dtypes and sorted into parameters and buffers."""
    shapes = task.blueprint.shapes()
    known = task.blueprint.unsaved | under_own_names(task.blueprint, tensors)

    def take(group: Params) -> Params:
        # Only batch counts can be missing, and evaluation does not read them.
        return {name: known.get(name, torch.zeros(())).to(device, like.dtype) for name, like in group.items()}

    return {"params": take(shapes["params"]), "buffers": take(shapes["buffers"])}


def make_runner(job: Job, task: Task, tensors: Params) -> Runner:
    """A runner with the job's device, batch size and workers.

    Processes that predict work apart, and so have whole parameters even if the task shards them.
    """
    is_sharded = job.request.mode != "predict"
    cuts = sharded_cuts(task) if is_sharded else {}
    by_alias = {alias: cuts[name] for alias, name in task.blueprint.names.items() if name in cuts}
    tensors = tree.map_leaves(torch.Tensor.contiguous, own_parts(tensors, by_alias))
    variables = as_variables(task, tensors, job.device)
    if is_sharded:
        variables["params"] = as_wholes(variables["params"], gathered_cuts(task))
    return Runner(task.blueprint, variables, job.config.eval.batch_size, job.config.data.workers)


def trained_task(job: Job) -> tuple[Weights, Task, Params]:
    """The job's weights, the task that they were trained for, and all of its tensors from them."""
    weights = job.trained_weights()
    task = job.build(weights.spec)
    return weights, task, job.fit_weights(task, weights, to_train=False)


def prepare_evaluation(job: Job, weights: Weights) -> tuple[Data, Task, Runner]:
    """The data as the weights need it, the task, and a runner of the weights."""
    data = data_for(job, weights, to_score=True)
    task = job.build(data.spec)
    tensors = job.fit_weights(task, weights, to_train=False)
    if task.evaluate is None or not data.reported:
        raise UserError("There is nothing to score: that takes an evaluator, and a val or test split.")
    return data, task, make_runner(job, task, tensors)


def evaluate_and_print(job: Job) -> None:
    """Scores weights on the validation and test splits, and writes eval.json."""
    with logs.warnings() as warnings:
        weights = job.trained_weights()
        data, task, runner = prepare_evaluation(job, weights)
        workdir = job.make_workdir()
        metrics = evaluate(task, runner, data, data.reported, workdir.eval_outputs)
    fingerprint = shared_fingerprint(data)
    if not distributed.is_main():
        return
    result = Scores(
        step=weights.step, finished=True, weights=weights.origin, metrics=metrics, warnings=warnings
    )
    result["provenance"] = job.provenance() | {"data_fingerprint": fingerprint}
    path = workdir.path / "eval.json"
    write_json(path, {**result, **left_out(data)})
    print(f"{format_results(metrics)}\nSaved in {path}")
