"""Training that does not lean on a shortcut: the `robust` keys, and the objectives that they choose among."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder
from torch import Tensor, nn

from core import host_copies, losses, metrics
from core.config import Key, at_least, one_of, require
from core.data import Batch, Spec
from core.data.environments import ENVIRONMENT, GROUP_SIZE
from core.errors import InvalidArgument, UserError
from core.metrics import Terms
from core.task import Context, Inference
from core.tree import Tree

__all__ = ["Robust", "options"]

PENALTIES = {"irm": 1.0, "vrex": 1.0, "fishr": 0.02}
"""Each with its default weight. A small batch's noise is penalised too, so a large one stops learning."""
METHODS = ("none", "balance", "dro", *PENALTIES)
INFERENCES = ("", "mistakes", "eiil")
_REFERENCE = {"robust.method": "none", "robust.infer": ""}


def options() -> dict[str, dict[str, Key]]:
    """The `robust` section, for `core.config.extended`."""
    keys = {
        "method": Key("none", "none; balance or dro, over groups; or irm, vrex or fishr, over environments."),
        "step_size": Key(0.03, "How fast dro moves weight to the groups with a high loss."),
        "adjustment": Key(3.0, "dro adds this over √n to the loss of a group of n: small ones overfit."),
        "weight": Key(placeholder(float), "The penalty's weight λ. Unset: 1, or 0.02 for fishr."),
        "delay": Key(0.1, "The share of the run, at its start, during which λ is 0."),
        "infer": Key("", "Finds the training environments: from a first model's mistakes, or by eiil."),
        "infer_share": Key(0.1, "That first model's length, as a share of the run's."),
    }
    return {"robust": keys}


@dataclasses.dataclass(frozen=True)
class Robust:
    """An objective over the batch's "environment" [B] and "label" [B]. R is a mean of the examples' losses.

        none, balance     R, and for balance the groups are drawn equally often
        dro               Σ_g q_g · (R_g + C / √n_g) over groups, drawn equally often: see `losses.group_dro`
        irm, vrex, fishr  (mean_e R_e + λ · penalty) / max(1, λ) over environments

    Attributes:
        classes, environments: How many there are.
        weight: λ.
        delay: How many of `delay_unit`, "epoch" or "step", pass first, with `early_weight` as λ.
        step_size, adjustment: dro's η and C. The batch's "group_size" [B] is n.
        inference: How the training environments are found, if they are.
    """

    method: str = "none"
    classes: int = 2
    environments: int = 2
    weight: float = 1.0
    delay: float = 0
    delay_unit: str = "epoch"
    early_weight: float = 0.0
    step_size: float = 0.03
    adjustment: float = 3.0
    inference: str = ""
    inference_share: float = 0.1

    def __post_init__(self) -> None:
        if self.method not in METHODS or self.inference not in INFERENCES:
            raise InvalidArgument(f"Robust takes a method of {METHODS}, and an inference of {INFERENCES}.")

    @staticmethod
    def from_config(config: ConfigDict, spec: Spec) -> "Robust":
        """From the keys of `options`, and the spec's "classes" and "environments"."""
        keys = config.robust
        one_of(config, "robust.method", METHODS)
        one_of(config, "robust.infer", INFERENCES)
        at_least(config, 0, "robust.step_size", "robust.adjustment")
        if keys.weight is not None:
            at_least(config, 0, "robust.weight")
        require(config, "robust.delay", 0 <= keys.delay < 1, "a share of the run: at least 0, and below 1")
        require(config, "robust.infer_share", 0 < keys.infer_share <= 1, "above 0, and at most 1")
        if keys.infer and keys.method == "none":
            raise UserError("robust.infer finds environments for a method to use. Set robust.method=dro too.")
        robust = Robust(
            method=keys.method,
            classes=len(spec["classes"]),
            environments=2 if keys.infer else len(spec.get("environments", ())) or 2,
            weight=PENALTIES.get(keys.method, 1.0) if keys.weight is None else keys.weight,
            delay=keys.delay * config.train.epochs,
            step_size=keys.step_size,
            adjustment=keys.adjustment,
            inference=keys.infer,
            inference_share=keys.infer_share,
        )
        if robust.couples_examples:
            for key in ("augment.mixup", "augment.cutmix", "train.nominal_batch_size"):
                section, name = key.split(".")
                if config.get(section, {}).get(name):
                    raise UserError(
                        f"robust.method={keys.method} needs whole examples and batches. Set {key}=0."
                    )
        return robust

    @property
    def couples_examples(self) -> bool:
        """Whether the objective is not a sum over examples."""
        return self.method not in ("none", "balance")

    def task_fields(
        self, judge: Callable[[Any, Batch], Batch] | None = None, reference: Mapping[str, Any] = _REFERENCE
    ) -> dict[str, Any]:
        """The arguments of `Task` that the objective needs.

        Args:
            judge, reference: For inferring environments: see `core.task.Inference`.
        """
        fields: dict[str, Any] = {}
        if self.method != "none":
            fields["environments"] = "balanced" if self.method in ("balance", "dro") else "needed"
            fields["whole_batches"] = self.couples_examples
        if self.method == "dro":
            fields["extras"] = lambda key: {"group_logits": torch.zeros(self.classes * self.environments)}
        if self.inference:
            if judge is None:
                raise InvalidArgument("To infer environments, give task_fields a `judge`.")
            fields["inference"] = Inference(self.inference, judge, reference, self.inference_share)
        return fields

    def watching(self, model: nn.Module, head: str = "") -> contextlib.AbstractContextManager[list[Tensor]]:
        """A block for the forward pass. For fishr, it collects the inputs of `head`'s last linear layer."""
        if self.method != "fishr":
            return contextlib.nullcontext([])
        return _last_linear_input(model.get_submodule(head))

    def loss(
        self,
        each: Callable[[Tensor], Tensor],
        logits: Tensor,
        batch: Batch,
        context: Context,
        *,
        inputs: Sequence[Tensor] = (),
        decay: Tensor | float = 0,
    ) -> tuple[Terms, Tree]:
        """The terms "loss" and any "penalty", and new values of the extras. A task's loss may return both.

        Args:
            each: logits → each example's loss [B].
            logits: [B, ...].
            inputs: For fishr, what `watching` collected.
            decay: Is added to the risk, before any division by λ.
        """
        logits = losses.full_precision(logits)
        weight = batch["weight"]
        values = each(logits)
        if not self.couples_examples:
            return {"loss": metrics.weighted(values + decay, weight)}, {}
        for name in (ENVIRONMENT, GROUP_SIZE) if self.method == "dro" and self.adjustment else (ENVIRONMENT,):
            if name not in batch:
                raise InvalidArgument(f"robust.method={self.method} needs the batch's {name!r}.")
        _check_range(batch[ENVIRONMENT], self.environments, "environments")
        if self.method == "dro":
            _check_range(batch["label"], self.classes, "classes")
            groups = batch["label"].long() * self.environments + batch[ENVIRONMENT]
            membership = _membership(groups, self.classes * self.environments, weight)
            if self.adjustment:
                values = values + self.adjustment * batch[GROUP_SIZE].to(values.dtype).rsqrt()
            before = context.extras["group_logits"]
            risk, updated = losses.group_dro(values, membership, before, self.step_size)
            return {"loss": metrics.weighted(risk + decay, weight)}, {"group_logits": updated}

        environments = _membership(batch[ENVIRONMENT], self.environments, weight)
        risks, is_present = losses.environment_means(values, environments)
        if self.method == "irm":
            penalty = losses.irm_penalty(each, logits, environments=environments)
        elif self.method == "vrex":
            penalty = losses.variance_penalty(values, environments)
        elif not inputs:
            raise InvalidArgument(
                "fishr needs the `inputs` that `watching` collects around the forward pass."
            )
        else:
            penalty = losses.fishr_penalty(each, logits, inputs[-1], environments=environments)
        is_early = getattr(context.clock, self.delay_unit) < self.delay
        strength = torch.full_like(penalty, self.weight).masked_fill(is_early, self.early_weight)
        total = (risks.sum() / is_present.sum() + decay + strength * penalty) / strength.clamp(min=1)
        return {"loss": metrics.weighted(total, weight), "penalty": metrics.weighted(penalty, weight)}, {}


@contextlib.contextmanager
def _last_linear_input(module: nn.Module) -> Iterator[list[Tensor]]:
    """The last layer is the one that runs last, wherever the module defines it."""
    inputs: list[Tensor] = []

    def keep(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        inputs[:] = args[:1]

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        yield inputs


def _check_range(numbers: Tensor, count: int, field: str) -> None:
    """An example out of range would be in no group, or in another's. No GPU is waited for to see that."""
    known = host_copies.known(numbers)
    if known is not None and not 0 <= known.numpy().min() <= known.numpy().max() < count:
        raise InvalidArgument(f"Robust has {field}={count}, but a batch has {sorted(set(known.tolist()))}.")


def _membership(numbers: Tensor, count: int, weight: Tensor) -> Tensor:
    """Weights [B, count] from each example's number [B]. Padding is in none."""
    return (numbers[:, None] == torch.arange(count, device=numbers.device)) * weight[:, None]
