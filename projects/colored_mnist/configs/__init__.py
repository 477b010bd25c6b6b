"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core import robust
from core.config import Key, at_least, base_config, between, extended, one_of


def defaults(**changes: Any) -> ConfigDict:
    """The paper's IRM recipe, with changes to its sections."""
    config = base_config(
        data={
            "synthetic_digits": Key(0, "Without a data.root, makes this many from scikit-learn's digits."),
            "any_digits": Key(False, "Takes another set in MNIST's format, such as Kuzushiji-MNIST."),
        },
        model={
            "width": Key(390, "Units in each of the two hidden layers."),
            "grey": Key(False, "Adds the two channels first, which hides the colour."),
        },
        loss={
            "l2": Key(0.00110794568, "The weight of the sum of the squared parameters."),
            "penalty": Key("irm", "irm, vrex or fishr: see core.robust."),
            "weight": Key(91257.186, "The penalty's weight λ. 0 is plain risk minimisation."),
            "delay": Key(190, "Steps at the start during which λ is 1."),
        },
        robust={name: robust.options()["robust"][name] for name in ("infer", "infer_share")},
        train={"steps": 501, "batch_size": 50_000, "log_every": 10, "precision": "float32"},
        eval={"batch_size": 10_000, "every": 0, "every_steps": 10},
        optim={"lr": 0.000489853657},
    )
    return extended(config, **changes)


def check(config: ConfigDict) -> None:
    """Raises a `UserError` that names the first key with an invalid value."""
    one_of(config, "loss.penalty", tuple(robust.PENALTIES))
    one_of(config, "robust.infer", robust.INFERENCES)
    between(config, 0.001, 1, "robust.infer_share")
    at_least(config, 0, "loss.l2", "loss.weight", "loss.delay", "data.synthetic_digits")
    at_least(config, 1, "model.width")
