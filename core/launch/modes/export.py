"""--mode=export: the model as ONNX, checked in onnxruntime."""

import importlib
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from core import rng
from core.errors import RunError, UserError
from core.files import PARTIAL_SUFFIX, replacing, writing
from core.launch.job import Job
from core.launch.loading import quietly
from core.launch.modes.evaluate import as_variables, trained_task
from core.model import materialize
from core.task import Export

_TOLERANCE = 1e-3
"""The largest difference from torch, relative to an output's largest magnitude."""


class _Graph(nn.Module):
    def __init__(self, model: nn.Module, description: Export) -> None:
        super().__init__()
        self.model = model
        self.function = description.function

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = self.function(self.model, *inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def export(job: Job) -> None:
    """Writes model.onnx, with a free batch axis. A file that disagrees with torch is not kept."""
    try:
        for package in ("onnx", "onnxscript", "onnxruntime"):
            importlib.import_module(package)
    except ImportError as error:
        raise UserError(
            f"--mode=export needs {error.name}, of the extra purestep[onnx]. "
            "Run: pip install onnx onnxscript onnxruntime"
        ) from error
    _, task, tensors = trained_task(job)
    description = task.export
    if description is None:
        raise UserError(f"This {job.project.name} task has nothing to export.")
    model = materialize(task.blueprint, as_variables(task, tensors, torch.device("cpu")))
    graph = _Graph(model, description).eval()

    sample = description.inputs(rng.key(0, "export"), 2)
    batch = torch.export.Dim("batch")
    # The exporter warns about operators and packages that no model here uses.
    with quietly(), warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            graph,
            (list(sample.values()),),
            input_names=list(sample),
            output_names=list(description.outputs),
            dynamic_shapes=([{0: batch} for _ in sample],),
            verbose=False,
        )
    for key, value in description.metadata.items():
        program.model.metadata_props[key] = json.dumps(value)
    home = job.make_workdir().path
    path = home / "model.onnx"
    with writing(path), tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", home) as folder:
        draft = Path(folder, path.name)
        program.save(draft)  # It puts large weights into model.onnx.data, since protobuf ends at 2 GiB.
        difference = _largest_error(draft, graph, description)
        if not difference <= _TOLERANCE:
            raise RunError(
                f"The export differs from torch's by {difference:.2g} (relative), so it was not saved."
            )
        # The graph goes first and comes last, so that it never stands beside another's weights.
        for old in (path, path.with_suffix(".onnx.data")):
            old.unlink(missing_ok=True)
        files = sorted(draft.parent.iterdir(), reverse=True)
        for file in files:
            with replacing(home / file.name) as moved:
                file.replace(moved)
    beside = f", with its weights in {files[0].name}" if len(files) > 1 else ""
    print(f"Saved {path}{beside}: {', '.join(sample)} → {', '.join(description.outputs)}.")
    print(f"onnxruntime agrees with torch to {difference:.1e}, relative to the largest output.")


def _largest_error(path: Path, graph: _Graph, description: Export) -> float:
    """Compares at batch sizes other than the traced one."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for size in (1, 3):
        inputs = description.inputs(rng.key(0, "check"), size)
        with torch.no_grad():
            expected = graph(list(inputs.values()))
        found = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        for ours, theirs in zip(expected, found, strict=True):
            magnitude = max(float(ours.abs().max()), 1e-12)
            errors.append(np.abs(theirs - ours.numpy()).max() / magnitude)
    return float(np.max(errors))
