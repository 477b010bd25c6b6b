"""Runs from Python: `train` and `sweep` do what the command line does, and `load` opens what it saved."""

from core.runs.run import Moment, Run, load, replay, sweep, train

__all__ = ["Moment", "Run", "load", "replay", "sweep", "train"]
