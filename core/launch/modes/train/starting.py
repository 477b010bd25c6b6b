"""The state that a run trains from, and the checks of it that need the data or the model."""

import logging
import re

from core import distributed, rng
from core.data import Data
from core.distributed.group import node_leader_first
from core.errors import UserError, abridge
from core.features import with_cached_features
from core.inference import Runner
from core.isolation import isolated
from core.launch import code_labels
from core.launch.config_files import saved_config
from core.launch.job import Job
from core.launch.loading import data_difference, data_header
from core.launch.plan import Action, check_code
from core.state import State
from core.storage import Checkpoint, Header, Workdir
from core.storage.checkpoints import Checkpoints
from core.task import Task
from core.train import init_state
from core.train.evaluation import check_patience, is_out_of_patience, is_over
from core.train.initial import trainable_names
from core.train.layout import layout_of

_log = logging.getLogger(__name__)


def make_header(job: Job, task: Task, data: Data, earlier_record: str) -> Header:
    """What checkpoints and weights carry besides tensors."""
    average = task.recipe.average
    functions = {"build": job.project.build, "model": task.model, "loss": task.loss}
    return {
        "project": job.project.name,
        "code": {role: code_labels.label(job.project, function) for role, function in functions.items()},
        "config": job.config.to_dict(),
        **data_header(job, data, earlier_record),
        "averaged": average is not None and average.for_inference,
    }


def check_duration(job: Job, task: Task, data: Data) -> None:
    """Refuses a task that would not keep to the config's length or patience."""
    config = job.config
    recipe = task.recipe
    for name in ("steps", "patience"):
        if config.train[name] and not getattr(recipe, name) and not job.contents.has_trained:
            raise UserError(f"train.{name} is set, but the task's Recipe lacks it. Use Recipe.from_config.")
    check_patience(task, data, evaluates=bool(config.eval.every or config.eval.every_steps))
    if recipe.is_full_batch and config.eval.every == 1 and not config.eval.every_steps and task.evaluate:
        _log.info("An epoch is one step, so every step is evaluated. eval.every_steps makes that less often.")


def initial_state(job: Job, task: Task) -> State:
    """A new state, with any initial weights."""
    config = job.config
    with isolated(rng.key(config.seed, "initial"), None, task.blueprint.default_dtype):
        weights = task.initial() if task.initial else {}
    if config.init.weights:
        weights |= job.fit_weights(task, job.read_weights(config.init.weights), to_train=True)
    return init_state(task, config.seed, device=job.device, weights=weights)


def starting_state(job: Job, task: Task, data: Data, header: Header) -> State:
    """The initial state, or the one that the plan goes on from."""
    config = job.config
    action = job.plan.action
    if action is Action.START:
        return initial_state(job, task)

    checkpoint = _checkpoint(job)
    difference = data_difference(checkpoint.header, data, header)
    if difference:
        raise UserError(
            f"The data has changed since {checkpoint.path} was saved ({difference}).\n"
            "Point data.root at the original data, or start a new workdir with init.weights."
        )
    if action is Action.RESUME:
        check_code(job.contents.path, checkpoint.header, header["code"])
        _check_evaluations(job, task, checkpoint)
    state = checkpoint.restore(
        init_state(task, config.seed, device=job.device),
        branch=action is Action.BRANCH,
        cuts_of=layout_of(task, trainable_names(task)).cuts,
    )
    is_newly_extended = job.plan.description["extended_to"] != job.contents.description.get("extended_to")
    if is_newly_extended and is_out_of_patience(task.recipe, state):
        raise UserError(
            f"{job.contents.path} ended early, at step {int(state['step'])}, so a greater length changes "
            f"nothing.\nTo train on, also raise train.patience above {task.recipe.patience}, or set it to 0."
        )
    branch = job.plan.description["branch"]
    if action is Action.BRANCH and branch:
        _check_branch(job, task, checkpoint, state)
        _log.info("Branching from %s, at step %d.", branch["checkpoint"], state["step"])
    else:
        _log.info("Resuming from %s, at step %d.", checkpoint.path, state["step"])
    return state


def _check_evaluations(job: Job, task: Task, checkpoint: Checkpoint) -> None:
    """When evaluations come is harmless only to a run that does not act on their results."""
    if not (task.recipe.patience or task.after_epoch):
        return
    then = saved_config(job.project, checkpoint.header["config"], str(checkpoint.path)).eval
    for name in ("every", "every_steps"):
        if then[name] != job.config.eval[name]:
            reader = "train.patience counts" if task.recipe.patience else "hook between epochs is given"
            raise UserError(
                f"{job.contents.path} was trained with eval.{name}={then[name]}, and its {reader} those "
                f"evaluations.\nKeep it, or use a new --workdir with --resume_from={job.contents.path}."
            )


def _check_branch(job: Job, task: Task, checkpoint: Checkpoint, state: State) -> None:
    # The state's place in the data is a count of batches.
    batch_size = checkpoint.header["config"]["train"]["batch_size"]
    if batch_size != job.config.train.batch_size:
        raise UserError(
            f"A branch keeps its run's train.batch_size, {batch_size}. Use init.weights to change it."
        )
    has_inferred = task.inference and "inferred_environments" in checkpoint.header["spec"]
    for name in ("infer", "infer_share") if has_inferred else ():
        then = checkpoint.header["config"].get("robust", {}).get(name)
        if then != job.config.get("robust", {}).get(name):
            raise UserError(
                f"A branch keeps the environments that its run inferred, so robust.{name}={then}."
            )
    if is_over(task.recipe, state):
        unit = "steps" if job.config.train.steps else "epochs"
        done = state["step"] if job.config.train.steps else state["epoch"]
        raise UserError(f"{checkpoint.path} has done {int(done)} {unit}. Set a larger train.{unit} to go on.")


def with_features(job: Job, task: Task, data: Data, state: State) -> Data:
    """The data to train on: with the task's frozen features in place of its images, if it caches them."""
    if task.features is None:
        return data
    tensors = state["params"] | state["buffers"]
    frozen = {name: tensors[name] for name in task.features.frozen(tensors)}
    trained = [name for name in trainable_names(task) if name in frozen]
    if trained:
        patterns = dict.fromkeys(re.sub(r"\..*", ".*", name) for name in trained)  # One for each top module.
        raise UserError(
            f"train.cache_features needs a frozen backbone, but {abridge(trained)} would train.\n"
            f"Turn it off, or set --config.train.freeze='{','.join(patterns)}'."
        )
    runner = Runner(task.blueprint, state)
    with node_leader_first():
        return with_cached_features(data, task.features, runner, frozen, job.config.data.cache_dir)


def _checkpoint(job: Job) -> Checkpoint:
    """The branch's source, or the newest whole checkpoint. Rank 0 chooses, so that all take the same one."""
    chosen = None
    if distributed.is_main() and job.plan.source:
        chosen = Checkpoint(job.plan.source.path)
    elif distributed.is_main():
        chosen = Checkpoints(Workdir(job.contents.path).checkpoints).newest()
    path = distributed.gather_objects(chosen.path if chosen else job.contents.path)[0]
    return chosen or Checkpoint(path, verify=False)
