"""Gives a task's training split the environments and the sampling that it asks for.

Inferred environments come from a first model, which is an ordinary run in the workdir's reference/, and so
resumes exactly. They are then saved in the spec, with every checkpoint.
"""

import base64
import dataclasses
import logging
import math
from collections.abc import Callable

import numpy as np

from core import distributed
from core.config import flatten
from core.data import Data, Spec
from core.data.environments import WithEnvironments, classes_of, environments_of, group_balanced
from core.data.sampling import weights_of
from core.errors import UserError
from core.launch.job import Job, resolve
from core.launch.modes.evaluate import make_runner
from core.launch.request import Request
from core.storage import Workdir, read_weights
from core.task import Task

_log = logging.getLogger(__name__)


def check_environments(job: Job, task: Task, data: Data) -> None:
    """Refuses keys that the task would pass over, and a training split that lacks what the task asks for."""
    values = flatten(job.config)
    for key, unset, is_used in (
        ("robust.method", "none", task.environments),
        ("robust.infer", "", task.inference),
        ("data.test_environment", "", "environments" in data.spec),
    ):
        if values.get(key, unset) != unset and not is_used:  # As in a stage without labels.
            raise UserError(f"{key} is set, but this task does not use it. It is for classifiers.")
    source = data.splits["train"]
    is_balanced = weights_of(source) is not None or values.get("train.balance") == "weights"
    if task.environments == "balanced" and is_balanced:
        raise UserError("robust.method balances the groups, and so the classes too. Set train.balance=none.")
    if task.whole_batches and next(task.recipe.update_sizes(0)) > 1:
        raise UserError(
            "This loss is not a sum over micro-batches. Set train.accumulate=1, and a larger batch."
        )
    known = environments_of(source)
    if task.environments and not task.inference and (known is None or known.min() < 0):
        raise UserError(
            "robust.method needs every training example's environment. Set data.environment_column or "
            "data.environment_level, or find them with robust.infer=mistakes."
        )
    if task.environments == "needed" and not task.inference and len(np.unique(known)) < 2:  # type: ignore[arg-type]
        raise UserError("The penalty compares environments, but the training split has only one.")


def inferred_spec(
    job: Job, task: Task, data: Data, workdir: Workdir, train: Callable[[Job], Workdir]
) -> Spec:
    """The spec's "inferred_environments": those of the run that goes on, or else new ones.

    Args:
        train: Carries out a job, on all processes.
    """
    if task.inference is None:
        return {}
    saved = job.saved_header.get("spec", {}).get("inferred_environments")
    if saved:
        return {"inferred_environments": saved}
    distributed.barrier()  # Rank 0 may have just removed an earlier attempt's folder.
    steps = math.ceil(task.inference.share * task.recipe.total_steps)
    _log.info("Training a first model for %s steps, to infer the environments from.", f"{steps:,}")
    # No validation score, which would use the known environments, has a part in choosing its weights.
    quiet = {"eval.every": 0, "eval.every_steps": 0, "log.writers": (), "train.patience": 0}
    # Or the first model would take these from init.weights again.
    own = {key: job.config[key] for key in (*job.project.inherited_keys, job.project.backbone_key) if key}
    overrides = {**own, **task.inference.reference, **quiet, "train.steps": steps, "train.stop_at_step": 0}
    request = Request(job.config, overrides, workdir=str(workdir.reference), device=job.request.device)
    weights = read_weights(str(train(resolve(job.project, request)).last_file))
    runner = make_runner(job, task, weights.unsaved | weights.tensors)
    judged = runner.collect(task.inference.judge, data.splits["train"])
    # EIIL maximises a² + b² for the environments' summed slopes, and a + b is fixed. This is that optimum.
    is_apart = (judged["slope"] > 0 if task.inference.method == "eiil" else judged["is_wrong"]).numpy()
    if is_apart.all() or not is_apart.any():
        raise UserError(
            f"The first model gets {'all' if is_apart.any() else 'none'} of the training examples wrong, "
            "so it divides nothing. Choose another robust.infer_share, in a new --workdir."
        )
    labels = classes_of(data.splits["train"])
    if labels is not None and labels.dtype.kind != "f":
        divides_a_class = np.isin(labels[is_apart], labels[~is_apart]).any()
        if not divides_a_class:
            raise UserError(
                "The first model gets each class all right or all wrong, so the environments would only be "
                "the classes. Raise robust.infer_share or shorten the warm-up, in a new --workdir."
            )
    sizes = f"{(~is_apart).sum():,} and {is_apart.sum():,}"
    _log.info("The inferred environments have %s examples.", sizes)
    return {"inferred_environments": base64.b64encode(np.packbits(is_apart).tobytes()).decode()}


def for_training(task: Task, data: Data, spec: Spec) -> Data:
    """The data with any inferred environments of the spec, and with balanced groups if the task asks."""
    source = data.splits["train"]
    if task.inference:
        if "inferred_environments" not in spec:
            raise UserError("The run has no checkpoint, which is where its inferred environments are kept.")
        bits = np.unpackbits(np.frombuffer(base64.b64decode(spec["inferred_environments"]), np.uint8))
        source = WithEnvironments(source, bits[: len(source)])
    if task.environments == "balanced":
        source = group_balanced(source)
    return dataclasses.replace(data, splits={**data.splits, "train": source})
