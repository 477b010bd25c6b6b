"""The initial state, the pure train step, and the one training loop.

Start with `step`, which is one update, and `loop`, which repeats it.
"""

from core.train.evaluation import evaluate
from core.train.gradients import Gradients, make_gradient_fn, value_and_grad
from core.train.initial import inference_variables, init_state
from core.train.loop import Observer, fit
from core.train.parts import StepParts
from core.train.per_example import gradient_norms, make_per_example_fn
from core.train.plateau import Plateau
from core.train.step import make_train_step

__all__ = [
    "Gradients",
    "Observer",
    "Plateau",
    "StepParts",
    "fit",
    "init_state",
    "make_per_example_fn",
    "make_train_step",
    "value_and_grad",
]
