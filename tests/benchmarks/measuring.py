"""Timing, memory, and the rows that the benchmarks print."""

import concurrent.futures
import functools
import multiprocessing
import os
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch

from core.launch import flags, job
from core.launch.torch_settings import keep_freed_memory
from core.reporting.machine import peak_mb, reset_peak
from tests.projects.registry import PROJECTS

CPU = torch.device("cpu")


class Row(NamedTuple):
    """A figure's samples, and the bound that their median should keep."""

    case: str
    figure: str
    samples: list
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    def __str__(self):
        median = statistics.median(self.samples)
        low = min(self.samples)
        high = max(self.samples)
        digits = ".0f" if high >= 100 else ".2f"
        spread = f" ({low:{digits}} to {high:{digits}})" if len(self.samples) > 1 else ""
        target = ""
        missed = False
        if self.at_most is not None:
            target = f"≤ {self.at_most:g}"
            missed = median > self.at_most
        if self.at_least is not None:
            target = f"≥ {self.at_least:g}"
            missed = median < self.at_least
        if missed:
            target += ", **missed**"
        return f"| {self.case} | {self.figure} | {median:{digits}}{spread} | {target} | {self.note} |"


def resolve(project, arguments):
    """The job of a project's command line."""
    return job.resolve(PROJECTS[project], flags.parse(PROJECTS[project], arguments))


def _prepared(function, args):
    if os.environ["KEEP_FREED_MEMORY"] == "true":
        keep_freed_memory()
    return function(*args)


def in_new_process(function, *args):
    """`function(*args)` with a heap of its own, on one thread."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_prepared, function, args).result()


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def in_turns(*functions, rounds):
    """Each function's times, after a warm-up. Taking turns gives all of them the same share of any noise."""
    times = [[seconds(function) for function in functions] for _ in range(1 + rounds)]
    return [list(column) for column in zip(*times[1:], strict=True)]


def ratios(numerators, denominators):
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def growth_mb(function):
    """How far resident memory rises while `function` runs, in MiB."""
    reset_peak(CPU)
    before = peak_mb(CPU)
    function()
    return peak_mb(CPU) - before


def matmul_rate():
    """The best float32 rate of square products of several sizes, in FLOP/s, and whose library has it."""
    rates = []
    for side in (512, 1024, 2048):
        a, b, out = torch.randn(3, side, side)
        products = {
            "torch": functools.partial(torch.mm, a, b, out=out),
            "numpy": functools.partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()),
        }
        if torch.backends.mkldnn.is_available():
            products["oneDNN"] = functools.partial(
                torch.ops.mkldnn._linear_pointwise, a, b, None, "none", [], ""
            )
        rates += [(2 * side**3 / seconds(x), name) for name, x in products.items() for _ in range(4)]
    return max(rates)
