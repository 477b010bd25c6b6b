"""Imports upstream's checkpoints, and adapts weights to a new clip length."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from core.data.folders import numbered
from core.errors import UserError
from core.storage import Weights
from core.tree import Params
from third_party import parallelformer

_log = logging.getLogger(__name__)


def import_weights(path: Path) -> Weights:
    """Reads a pretrained or fine-tuned checkpoint of upstream's or MAMP's, or a bare state dict."""
    tensors, arguments = parallelformer.read_checkpoint(path)
    model: dict[str, Any] = {
        ours: arguments[theirs]
        for theirs, ours in (("mode", "mode"), ("num_heads", "heads"))
        if theirs in arguments
    }
    if arguments:
        model["qk_scale"] = _scale(arguments.get("qk_scale"), path)
    if "encoder.blocks.0.attn.qkv.weight" in tensors:
        model["qkv_bias"] = "encoder.blocks.0.attn.qkv.bias" in tensors
        if "encoder.blocks.0.attn.gate.weight" not in tensors:  # Parallel attention needs it.
            model["mode"] = "coupling"
        if unknown := [f"model.{key}" for key in ("mode", "heads", "qk_scale") if key not in model]:
            _log.warning("%s does not tell its %s, so the config's must be right.", path, ", ".join(unknown))
    if {"encoder.embed.weight", "encoder.blocks.0.mlp.fc1.bias"} <= tensors.keys():
        width, _, frames, joints = tensors["encoder.embed.weight"].shape
        model |= {
            "width": width,
            "patch_frames": frames,
            "patch_joints": joints,
            "mlp_ratio": len(tensors["encoder.blocks.0.mlp.fc1.bias"]) // width,
            "depth": sum(name.startswith("encoder.") and name.endswith("qkv.weight") for name in tensors),
        }
    classes = len(tensors.get("head.fc2.bias", tensors.get("head.fc.bias", ())))
    return Weights(tensors, {"model": model}, {"classes": numbered(classes)} if classes else {})


def _scale(value: Any, path: Path) -> float:
    """A checkpoint's qk_scale as `model.qk_scale`. YAML leaves None, and 1e-1, as text."""
    try:
        return 0.0 if value in (None, "None") else float(value)
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} has the qk_scale {value!r}, which is not a number.") from error


def resize_time(table: Tensor, steps: int) -> Tensor:
    """A time embedding [1, T', 1, D] at another length, by bicubic interpolation."""
    resized = torch.nn.functional.interpolate(table.movedim(3, 1).float(), (steps, 1), mode="bicubic")
    return resized.movedim(1, 3)


def with_time_steps(tensors: Params, steps: int) -> Params:
    """The tensors with each time embedding at this length."""
    stale = [name for name, x in tensors.items() if name.endswith("places.time") and x.shape[1] != steps]
    if stale:
        _log.info("Resized the time embedding from %d to %d steps.", tensors[stale[0]].shape[1], steps)
    return tensors | {name: resize_time(tensors[name], steps) for name in stale}
