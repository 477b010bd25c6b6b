"""The command line that every project shares."""

from core.launch.main import launch, run, run_tool
from core.launch.project import Project

__all__ = ["Project", "launch"]
