"""The `optim` section that the projects share, and the optimiser and schedule that it names."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from core import optim
from core.config.checks import at_least, between, one_of, require
from core.config.keys import Key
from core.errors import UserError
from core.optim import schedules
from core.optim.schedules import Schedule, Unit

_BASE_BATCH_SIZE = 256
_NEARLY_ONE = 0.999999
_DECAYED: dict[str, optim.Rule] = {
    "all": optim.everything,
    "kernels": optim.kernels,
    "matrices": lambda params: [name for name, param in params.items() if param.ndim > 1],
}
_ADAMS = {"adam": optim.adam, "adamw": optim.adamw}
_SCHEDULES = ("constant", "cosine", "cos", "smooth_cosine", "coswarm", "step", "plateau")


def optim_section(**defaults: Any) -> dict[str, Key]:
    """The keys, for `base_config(optim=...)`, with a project's own defaults."""
    keys = {
        "name": Key("adamw", "sgd, adam or adamw."),
        "lr": Key(0.1, "The learning rate, before its schedule."),
        "base_lr": Key(0.0, "If set, the rate is this × batch_size × accumulate / 256."),
        "momentum": Key(0.9, "SGD's momentum, or Adam's β₁."),
        "nesterov": Key(False, "SGD takes Nesterov's step."),
        "beta2": Key(0.999, "Adam's β₂."),
        "eps": Key(1e-8, "Adam's ε."),
        "weight_decay": Key(0.0, "An L2 penalty or, in adamw, decoupled decay."),
        "decayed": Key("all", "What decays: all; kernels, of convolutions and linear layers; or matrices."),
        "layer_decay": Key(1.0, "Each layer's rate is this many times that of the layer above."),
        "schedule": Key(
            "constant",
            "constant, cosine (or cos), step, or coswarm, which restarts; smooth_cosine, which moves within "
            "a whole_epoch too; plateau, in a project that has its hook.",
        ),
        "cosine_unit": Key("epoch", "cosine moves with the fractional epoch, the whole_epoch or the batch."),
        "min_lr": Key(0.0, "The rate that a cosine ends at."),
        "final_lr_ratio": Key(0.0, "The same as a share of the first rate. The two are added."),
        "warmup_steps": Key(0, "Updates over which the rate rises."),
        "warmup_unit": Key("step", "batch makes optim.warmup_steps count batches instead."),
        "warmup_epochs": Key(0.0, "The same in epochs. A cosine then begins after them."),
        "warmup_lr": Key(0.0, "The rate that the warm-up starts from."),
        "warmup_momentum": Key(placeholder(float), "SGD's momentum at its start. Unset: optim.momentum."),
        "milestones": Key((), "When step drops the rate."),
        "milestone_unit": Key("whole_epoch", "What those count: whole_epoch, epoch or step."),
        "step_epochs": Key(0, "Epochs between the drops of step, in place of milestones."),
        "factor": Key(0.1, "The factor of each drop of step and plateau."),
        "patience": Key(10, "Epochs without a lower loss before plateau drops the rate."),
        "cycle_epochs": Key(0, "Epochs in a cycle of coswarm, which warms up in each. 0: one cycle."),
        "cycle_factor": Key(1.0, "Each cycle's peak, over the one before."),
    }
    own = {name: x if isinstance(x, Key) else Key(x, keys[name].meaning) for name, x in defaults.items()}
    return keys | own


def check_optim(config: ConfigDict, *, has_plateau: bool = False) -> None:
    """Raises a `UserError` for an invalid value. Only a task with a `Plateau` may name that schedule."""
    one_of(config, "optim.name", ("sgd", *_ADAMS))
    one_of(config, "optim.schedule", _SCHEDULES if has_plateau else _SCHEDULES[:-1])
    one_of(config, "optim.decayed", _DECAYED)
    one_of(config, "optim.cosine_unit", ("epoch", "whole_epoch", "batch"))
    one_of(config, "optim.warmup_unit", ("step", "batch"))
    one_of(config, "optim.milestone_unit", ("whole_epoch", "epoch", "step"))
    between(config, 0, _NEARLY_ONE, "optim.momentum", "optim.beta2")
    between(config, 0, 1, "optim.layer_decay", "optim.final_lr_ratio")
    at_least(config, 0, "optim.base_lr", "optim.eps", "optim.min_lr")
    at_least(config, 0, "optim.warmup_steps", "optim.warmup_epochs", "optim.warmup_lr", "optim.milestones")
    at_least(config, 0, "optim.step_epochs", "optim.factor", "optim.patience")
    at_least(config, 0, "optim.cycle_epochs", "optim.cycle_factor")

    def unset_with(other: str, key: str) -> None:
        require(config, key, not config[key], f"0 with {other}")

    options = config.optim
    if options.warmup_momentum is not None:
        between(config, 0, _NEARLY_ONE, "optim.warmup_momentum")
    if options.warmup_epochs or options.schedule == "coswarm":
        unset_with("optim.warmup_epochs or coswarm", "optim.warmup_steps")
    if options.schedule == "coswarm":
        unset_with("coswarm, which starts at optim.min_lr", "optim.warmup_lr")
        unset_with("coswarm, which ends at optim.min_lr", "optim.final_lr_ratio")
        cycle = options.cycle_epochs or config.train.epochs
        is_shorter = options.warmup_epochs < cycle
        require(config, "optim.warmup_epochs", is_shorter, f"less than a cycle, of {cycle} epochs")


@dataclasses.dataclass(frozen=True)
class Optimization:
    """An `optim` section's values, and the run's length.

    Attributes:
        options: The section, in which `lr` is the peak rate.
        batches_per_epoch: Needed only if `options.cosine_unit` is "batch".
    """

    options: ConfigDict
    epochs: int
    batches_per_epoch: float | None = None

    @staticmethod
    def from_config(
        config: ConfigDict,
        batches_per_epoch: float | None = None,
        *,
        has_plateau: bool = False,
        **changes: Any,
    ) -> "Optimization":
        """Checks and reads `config.optim`.

        Args:
            has_plateau: The task has a `Plateau` hook. Without one, that schedule is refused.
            changes: Replace keys of the section, where a project derives their values.
        """
        check_optim(config, has_plateau=has_plateau)
        options = ConfigDict(config.optim.to_dict() | changes)
        require(ConfigDict({"optim": options}), "optim.weight_decay", options.weight_decay >= 0, "at least 0")
        train = config.train
        if options.base_lr:
            options.lr = options.base_lr * train.batch_size * train.accumulate / _BASE_BATCH_SIZE
        return Optimization(options, train.epochs, batches_per_epoch)

    def schedule(self) -> Schedule:
        """The learning rate's schedule. "plateau" is constant here, since a hook lowers the rate."""
        options = self.options
        if options.schedule == "coswarm":
            cycle = options.cycle_epochs or self.epochs
            return schedules.warm_restarts(
                cycle, options.warmup_epochs, "epoch", floor=options.min_lr, factor=options.cycle_factor
            )
        return schedules.compose(self._decay(), self._warmup(min(options.warmup_lr, options.lr)))

    def _in_unit(self, epochs: float) -> float:
        if self.options.cosine_unit != "batch":
            return epochs
        if self.batches_per_epoch is None:
            raise UserError("optim.cosine_unit must be epoch or whole_epoch in this project.")
        return epochs * self.batches_per_epoch

    def _decay(self) -> Schedule:
        options = self.options
        if options.schedule == "step" and options.step_epochs:
            return schedules.staircase(options.step_epochs, options.factor, "whole_epoch")
        if options.schedule == "step":
            return schedules.step_decay(options.milestones, options.factor, options.milestone_unit)
        if options.schedule in ("constant", "plateau"):
            return schedules.constant
        is_stepped = options.cosine_unit == "whole_epoch" and options.schedule == "smooth_cosine"
        return schedules.cosine(
            self._in_unit(self.epochs),
            "epoch" if is_stepped else options.cosine_unit,
            start=self._in_unit(options.warmup_epochs),
            floor=min(options.min_lr, options.lr),
            floor_ratio=options.final_lr_ratio,
        )

    def _warmup(self, initial: float) -> Schedule:
        options = self.options
        if not options.warmup_epochs:
            return schedules.warmup(options.warmup_steps, options.warmup_unit, initial)
        unit: Unit = "batch" if options.cosine_unit == "batch" else "epoch"
        return schedules.warmup(self._in_unit(options.warmup_epochs), unit, initial)

    def optimizer(self, layers: Callable[[float], optim.Multipliers] | None = None) -> optim.Transform:
        """The optimiser, with its schedule.

        Args:
            layers: `optim.layer_decay` → each parameter's factor on the rate, if the model has layers.
        """
        options = self.options
        decay: dict[str, Any] = {"weight_decay": options.weight_decay, "decayed": _DECAYED[options.decayed]}
        if options.name == "sgd":
            start = options.warmup_momentum
            optimizer = optim.sgd(
                options.lr,
                self.schedule(),
                momentum=options.momentum,
                momentum_schedule=schedules.constant if start is None else self._warmup(start),
                nesterov=options.nesterov,
                **decay,
            )
        else:
            build = _ADAMS[options.name]
            betas = (options.momentum, options.beta2)
            optimizer = build(options.lr, self.schedule(), betas=betas, eps=options.eps, **decay)
        if options.layer_decay == 1:
            return optimizer
        if layers is None:
            raise UserError("optim.layer_decay must be 1: this project does not rank its layers.")
        return optim.chain(optimizer, optim.scale_by_name(layers(options.layer_decay)))
