"""The training loop's callbacks, for logging and checkpoints."""

from collections.abc import Sequence

from torch import Tensor

from core.state import State


class Observer:
    """Is told what `fit` does, and cannot change it. This base class ignores everything.

    Training can resume from any state that an observer is given.

    Attributes:
        keeps_states: An observer that is done with a state when its method returns may set this to False.
            The loop then lets each step reuse the memory of the state before it.
    """

    keeps_states = True

    def on_step(self, state: State, metrics: dict[str, Tensor], examples: int, waited: float) -> None:
        """After a step over `examples` (on all processes), for which data took `waited` seconds."""

    def on_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        """After an epoch's steps and evaluation, before its hook. `improved` names the new bests."""

    def on_step_evaluated(self, state: State, metrics: dict[str, float], improved: Sequence[str]) -> None:
        """After an evaluation in the middle of an epoch."""

    def on_epoch(self, state: State) -> None:
        """After an epoch's hook."""

    def on_interrupt(self, state: State) -> None:
        """Before `Interrupted` leaves `fit`."""
