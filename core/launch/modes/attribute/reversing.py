"""The derivative of a run's end in its examples' weights (Engstrom et al., 2025; Ilyas and Engstrom, 2025).

Example i has the weight w_i = 1 in every loss that it enters, over a divisor that does not depend on w. One
reverse pass carries the adjoint ∂φ/∂state from the last step to the first, and adds up ∂φ/∂w_i on the way.
"""

import contextlib
import functools
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from core import tree
from core.data import Batch
from core.errors import RunError, UserError, first_line
from core.launch.replaying import Replay, Taken
from core.optim.applying import hyperparameter_paths
from core.state import State, device_of, replace
from core.storage import Checkpoint, tensor_files
from core.storage.checkpoints import Checkpoints
from core.task import Task, TrainStep
from core.train import make_train_step
from core.train.gradients import FIXED_SIZE
from core.train.initial import trainable_names
from core.train.recording import Recorded
from core.train.step import make_unseeded_step
from core.tree import Params

SEGMENT_BYTES = 2**28
"""The memory for the states and batches of the steps that are reversed together."""
MAX_SEGMENT_STEPS = 64
SPLITS = 64
"""A stretch of the run that is longer than a segment is cut into up to so many parts, by checkpoints."""
HOOK_REFUSAL = "The task's hook between epochs changes {path}, and a hook cannot be differentiated."
_TOLERANCE = {"float32": 1e-3, "auto": 5e-2, "bfloat16": 5e-2, "float16": 5e-2}


def varying(task: Task, state: State) -> Params:
    """The floating tensors of a state through which an example can reach its later ones, by path."""
    trainable = {name: state["params"][name] for name in trainable_names(task)}
    weights = {"params": trainable, "buffers": state["buffers"]}
    leaves = tree.flatten({**weights, "opt": state["opt"], "ema": state["ema"], "extras": state["extras"]})
    settings = set(hyperparameter_paths(state["opt"], "opt/"))
    return {path: x for path, x in leaves.items() if x.is_floating_point() and path not in settings}


def loss_size(before: State, after: State) -> Tensor:
    """What the step between two states divided its loss by."""
    return after["epoch_loss"]["size"] - before["epoch_loss"]["size"]


def weighted(
    step: TrainStep, state: State, batches: Sequence[Batch], weights: Sequence[Tensor], size: Tensor
) -> tuple[State, dict[str, Tensor]]:
    """The step with these factors [B] on each micro-batch's weights, and with `size` as its divisor."""
    scaled = [batch | {"weight": batch["weight"] * x} for batch, x in zip(batches, weights, strict=True)]
    after, metrics = step(replace(state, **{FIXED_SIZE: size}), scaled)
    return cast(State, {name: x for name, x in after.items() if name != FIXED_SIZE}), metrics


class PullBack:
    """(a step, the adjoint after it) → the adjoint before it, and the derivative in each row's weight [R]."""

    def __init__(self, task: Task) -> None:
        self._precision = task.recipe.precision
        self._eager = functools.partial(self._pull, make_train_step(task))
        # Most of a small step's derivative is Python. A record would draw other masks for dropout.
        self._recorded = Recorded(
            functools.partial(self._pull, make_unseeded_step(task)),
            fallback="The derivative is not recorded, and so is slower.",
            may_draw=False,
        )

    def __call__(self, taken: Taken, adjoint: Params) -> tuple[Params, Tensor]:
        if taken.after["skipped"] > taken.before["skipped"]:
            return adjoint, torch.zeros(sum(len(batch["index"]) for batch in taken.batches))
        arguments = (taken.before, taken.batches, loss_size(taken.before, taken.after), adjoint)
        try:
            adjoint, slopes, loss = self._recorded(*arguments) or self._eager(*arguments)
        except (RuntimeError, NotImplementedError) as error:
            raise UserError(f"The task's step cannot be differentiated: {first_line(error)}") from error
        expected = taken.metrics.get("loss", loss)
        tolerance = _TOLERANCE["float32" if self._precision == "auto" and loss.is_cpu else self._precision]
        if not torch.isclose(loss, expected, rtol=tolerance, atol=tolerance / 10):
            raise UserError(
                f"Step {taken.number} has the loss {float(expected):.6g}, but {float(loss):.6g} when it is "
                "differentiated. The task computes something else under torch.func."
            )
        return adjoint, slopes.cpu()

    @staticmethod
    def _pull(
        step: TrainStep, state: State, batches: Sequence[Batch], size: Tensor, adjoint: Params
    ) -> tuple[Params, Tensor, Tensor]:
        def product(leaves: Params, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
            after, metrics = weighted(step, tree.with_leaves(state, leaves), batches, weights, size)
            new = tree.flatten(after)
            total = sum((new[path] * x).sum() for path, x in adjoint.items())
            return torch.as_tensor(total), metrics.get("loss", size)

        flat = tree.flatten(state)
        ones = [torch.ones_like(batch["weight"]) for batch in batches]
        gradient = torch.func.grad(product, argnums=(0, 1), has_aux=True)
        (earlier, slopes), loss = gradient({path: flat[path] for path in adjoint}, ones)
        return tree.map_leaves(Tensor.contiguous, earlier), torch.cat(slopes), loss


class Reversal:
    """The reverse pass over the steps from a first state up to number `last`.

    It keeps checkpoints and its progress in `folder`, and goes on from there if it was stopped.
    """

    def __init__(self, run: Replay, first: State, last: int, folder: Path) -> None:
        self._run = run
        self._first = first
        self._last = last
        self._folder = folder
        self._progress_file = folder / "progress.safetensors"
        self._trainable = set(trainable_names(run.task))
        self.pull_back = PullBack(run.task)

    def segment_steps(self, taken: Taken) -> int:
        """How many steps like this one are held in memory at once."""
        state_bytes = sum(x.nbytes for x in varying(self._run.task, taken.after).values())
        batch_bytes = sum(x.nbytes for batch in taken.batches for x in batch.values())
        return max(1, min(MAX_SEGMENT_STEPS, SEGMENT_BYTES // (state_bytes + batch_bytes)))

    def remaining_steps(self) -> int:
        """Those that are yet to be reversed."""
        return tensor_files.peek(self._progress_file).get("step", self._last) - int(self._first["step"])

    def scores(self, segment: int, target: Callable[[State], Params]) -> Tensor:
        """∂φ/∂w_i [N], in float64. `target` gives ∂φ/∂state for the last state, by `varying`'s paths."""
        adjoint: Params = {}
        scores = torch.zeros(len(self._run.data.splits["train"]), dtype=torch.float64)
        end = self._last
        if self._progress_file.exists():
            adjoint, header = tensor_files.read(self._progress_file)
            assert header is not None
            end, scores = header["step"], adjoint.pop("scores")
            adjoint = {path: x.to(device_of(self._first)) for path, x in adjoint.items()}

        with tqdm(total=self.remaining_steps(), unit=" steps", disable=None, leave=False) as bar:
            while end > self._first["step"]:
                state = self._start_of_segment(end, segment)
                # One step more shows what any hook did after the segment's last.
                steps = list(self._run.steps(state, min(end + 1, self._last)))
                following = steps.pop().before if end < self._last else None
                if not steps or steps[-1].number != end:
                    raise UserError(
                        f"The replay ended before step {end}, so the run cannot be repeated here."
                    )
                adjoint = adjoint or target(steps[-1].after)
                for taken in reversed(steps):
                    if following is not None:
                        self._check_hook(taken, following, adjoint)
                    adjoint, slopes = self.pull_back(taken, adjoint)
                    indices = torch.cat([batch["index"] for batch in taken.batches]).cpu()
                    scores.index_add_(0, indices, slopes.double())
                    following = taken.before
                bar.update(len(steps))
                del steps, taken, following
                if not scores.isfinite().all():
                    raise RunError(
                        f"The derivative is not finite before step {end}: the run is too chaotic.\n"
                        "A lower rate, larger batches, a smooth activation and a larger optim.eps all help."
                    )
                end = int(state["step"])
                tensor_files.write(self._progress_file, adjoint | {"scores": scores}, {"step": end})
                self._checkpoint_file(end).unlink(missing_ok=True)
        return scores

    def clean_up(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start_of_segment(self, end: int, segment: int) -> State:
        """A state at most `segment` steps before step `end`. It saves checkpoints on the way there."""
        while True:
            paths = Checkpoints(self._folder).paths()
            start = max((step for step in paths if step < end), default=0)
            state = self._read(paths[start]) if start else self._first
            start = int(state["step"])
            if end - start <= segment:
                return state
            stride = segment * math.ceil((end - start) / (segment * SPLITS))
            last_cut = start + (end - start - 1) // stride * stride
            reached = start
            with contextlib.closing(self._run.steps(state, last_cut + 1)) as steps:
                for taken in steps:
                    reached = int(taken.before["step"])
                    if reached > start and (reached - start) % stride == 0:
                        tensors = tree.flatten(self._changing(taken.before))
                        tensor_files.write(self._checkpoint_file(reached), tensors, {"kind": "checkpoint"})
            if reached < last_cut:
                raise UserError(f"The replay ended at step {reached}, so the run cannot be repeated here.")

    def _checkpoint_file(self, step: int) -> Path:
        return self._folder / f"step-{step:09d}.safetensors"

    def _changing(self, state: State) -> State:
        trained = {name: x for name, x in state["params"].items() if name in self._trainable}
        return replace(state, params=trained)

    def _read(self, path: Path) -> State:
        state = Checkpoint(path).restore(self._changing(self._first))
        return replace(state, params=self._first["params"] | state["params"])

    def _check_hook(self, taken: Taken, following: State, adjoint: Params) -> None:
        if self._run.task.after_epoch is None or following["epoch"] == taken.after["epoch"]:
            return
        left, found = tree.flatten(taken.after), tree.flatten(following)
        for path, x in adjoint.items():
            if not torch.equal(left[path], found[path]) and x.any() and not path.endswith("rate/factor"):
                raise UserError(HOOK_REFUSAL.format(path=path))
