"""Runs from Python: `train` and `sweep` do what the command line does, and `load` opens what it saved."""

from core.runs.run import Run, load, sweep, train

__all__ = ["Run", "load", "sweep", "train"]
