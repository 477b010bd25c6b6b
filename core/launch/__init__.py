"""The command line that every project shares."""

from core.launch.main import launch, run
from core.launch.project import Project
from core.launch.tools import run_tool

__all__ = ["Project", "launch"]
