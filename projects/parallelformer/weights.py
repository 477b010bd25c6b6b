"""Imports upstream's and MAMP's checkpoints, and adapts weights to a new clip length."""

import logging
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data.folders import numbered
from core.storage import Weights
from core.tree import Params
from projects.parallelformer.data.spec import SkeletonSpec
from third_party import parallelformer

_log = logging.getLogger(__name__)


def import_weights(path: Path) -> Weights:
    """Reads a checkpoint or a bare state dict, with the config keys and the spec that it implies."""
    tensors, saved_keys, stream = parallelformer.read_checkpoint(path)
    model = saved_keys | _keys_from_tensors(tensors)
    config = {"model": model}

    spec = SkeletonSpec()
    untold = [f"model.{key}" for key in ("mode", "heads") if key not in model]
    if untold and "encoder.blocks.0.attn.qkv.weight" in tensors:
        spec["untold"] = " and ".join(untold)
    for name in ("head.fc.bias", "head.fc2.bias"):
        if name in tensors:
            spec["classes"] = numbered(len(tensors[name]))
    if stream:
        spec["stream"] = stream
        config["data"] = {"stream": stream}
    return Weights(tensors, config, spec)


def _keys_from_tensors(tensors: Params) -> dict[str, object]:
    """The `model` keys that the encoder's tensors give."""
    required = ("encoder.embed.weight", "encoder.blocks.0.attn.qkv.weight", "encoder.blocks.0.mlp.fc1.bias")
    if not all(name in tensors for name in required):
        return {}
    width, _, patch_frames, patch_joints = tensors["encoder.embed.weight"].shape
    keys: dict[str, object] = {
        "width": width,
        "patch_frames": patch_frames,
        "patch_joints": patch_joints,
        "mlp_ratio": len(tensors["encoder.blocks.0.mlp.fc1.bias"]) // width,
        "depth": sum(name.startswith("encoder.") and name.endswith("qkv.weight") for name in tensors),
        "qkv_bias": "encoder.blocks.0.attn.qkv.bias" in tensors,
    }
    # Parallel attention needs a gate. A gate tells nothing, since upstream stores one in either mode.
    if "encoder.blocks.0.attn.gate.weight" not in tensors:
        keys["mode"] = "coupling"
    return keys


def resize_time(table: Tensor, steps: int) -> Tensor:
    """A time embedding [1, T', 1, D] → [1, steps, 1, D], by bicubic interpolation."""
    channels_first = table.movedim(3, 1).float()
    return torch.nn.functional.interpolate(channels_first, (steps, 1), mode="bicubic").movedim(1, 3)


def initial_tensors(config: ConfigDict, prefix: str, weights: Weights) -> Params:
    """The tensors of `init.weights` whose names start with `prefix`, resized in time to `data.frames`."""
    stream = config.data.stream
    trained_stream = weights.config.get("data", {}).get("stream", stream)
    if trained_stream != stream:
        _log.warning(
            "%s was trained with data.stream=%s, and this run has %s.", weights.origin, trained_stream, stream
        )
    tensors = {name: x for name, x in weights.tensors.items() if name.startswith(prefix)}
    steps = config.data.frames // config.model.patch_frames
    to_resize = [name for name, x in tensors.items() if name.endswith("places.time") and x.shape[1] != steps]
    if to_resize:
        _log.info("Resized the time embedding from %d to %d steps.", tensors[to_resize[0]].shape[1], steps)
    return tensors | {name: resize_time(tensors[name], steps) for name in to_resize}
