"""Where a step's time goes, by kind of operator."""

import collections
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.benchmarks import loops, steps
from tests.benchmarks.measuring import Row, in_new_process

KINDS = {
    "conv": "convolutions",
    "attention": "fused attention",
    "mm": "matrix products",
    "linear": "matrix products",
    "norm": "norms",
}


class Stopwatch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seconds = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        began = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        kind = next((kind for word, kind in KINDS.items() if word in func.__name__), "other operators")
        self.seconds[kind] += time.perf_counter() - began
        return result


def _timed(project, rounds):
    if project == "mlp":
        torch.set_num_threads(2)
    step = steps.pure_step(loops.mlp_task(False)[0] if project == "mlp" else steps.task_of(project))
    found = []
    for _ in range(2 + rounds):
        with Stopwatch() as watch:
            step()
        found.append(watch.seconds)
    return found[2:]


def operators(options):
    cases = [x for x in options.projects if x in steps.FLOORS]
    if loops.FASHION.exists():
        cases.append("mlp")
    for case in cases:
        runs = in_new_process(_timed, case, {"mlp": 100, "classification": 15}.get(case, 3))
        for place, (kind, _) in enumerate(runs[0].most_common()):
            yield Row("" if place else case, f"ms in {kind}", [1e3 * run[kind] for run in runs])
