"""Runs from Python: `train` does what the command line does, and `load` opens what it saved."""

from core.runs.run import Run, load, train

__all__ = ["Run", "load", "train"]
