"""Facts about the process and its surroundings: memory use and provenance."""

import contextlib
import importlib.metadata
import platform
import resource
import subprocess
import sys
from pathlib import Path

import torch

from core import distributed
from core.storage.records import Provenance


def peak_mb(device: torch.device) -> float:
    """The most memory used so far, in MiB: allocated on a GPU, otherwise resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    with contextlib.suppress(OSError, IndexError):
        # getrusage would report a larger parent's peak, and cannot be reset.
        status = Path("/proc/self/status").read_text()
        peak_kib = int(status.split("VmHWM:")[1].split()[0])
        return peak_kib / 2**10
    units_per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mib


def reset_peak(device: torch.device) -> None:
    """Lowers `peak_mb` to the present use, where the system allows it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _commit(code: Path) -> str | None:
    """The commit of the checkout that tracks `code`, with "-dirty" if it has uncommitted changes."""

    def git(*args: str) -> str:
        return subprocess.check_output(["git", *args], cwd=code.parent, text=True, stderr=subprocess.DEVNULL)

    try:
        git("ls-files", "--error-unmatch", code.name)
        return git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def provenance(code: Path, device: torch.device) -> Provenance:
    """Versions, hardware, and the commit of the source file `code`."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("purestep", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})"
    return {
        "versions": versions,
        "commit": _commit(code),
        "device": name,
        "processes": distributed.world_size(),
        "threads": torch.get_num_threads(),
    }
