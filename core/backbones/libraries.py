"""Builds and loads networks with their makers' libraries. A repository's own code is never run."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from core.backbones.description import View
from core.backbones.hub import library
from core.errors import UserError, abridge
from core.tree import Params

# These take the class token as it is. Their classifiers' files have no weights for the pooling layer.
_WITHOUT_POOLER = ("vit", "deit")
_SQUASHED_FROM = 384


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and its reports of heads that go unused."""
    transformers = library("transformers")
    switches = transformers.logging
    verbosity, has_bars = switches.get_verbosity(), switches.is_progress_bar_enabled()
    switches.set_verbosity_error()
    switches.disable_progress_bar()
    try:
        yield transformers
    finally:
        switches.set_verbosity(verbosity)
        if has_bars:
            switches.enable_progress_bar()


def transformers_architecture(folder: Path, settings: Mapping[str, Any], tower: str) -> dict[str, Any]:
    """The whole config or, of a model with two towers such as CLIP, its "vision" or "text" one."""
    with quiet_transformers() as transformers:
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            reason = "it needs the repository's own code, which is never run" * ("auto_map" in settings)
            raise UserError(
                f"transformers {transformers.__version__} has no model type {settings.get('model_type')!r}, "
                f"which {folder} is: {reason or 'a newer release may have it'}."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, f"{tower}_config", None) or config
    found = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in found.items() if key not in ("_name_or_path", "auto_map", "dtype")}


def _transformers_class(architecture: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The class of the network without a head, its config, and its constructor's other arguments."""
    transformers = library("transformers")
    config = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(dict(architecture))
    if type(config) not in transformers.MODEL_MAPPING:
        raise UserError(f"transformers has no plain network for the model type {config.model_type!r}.")
    kind = transformers.MODEL_MAPPING[type(config)]
    skips_pooler = config.model_type in _WITHOUT_POOLER or kind.main_input_name == "input_ids"
    can_skip = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    return kind, config, {"add_pooling_layer": False} if skips_pooler and can_skip else {}


def build_network(name: str, architecture: Mapping[str, Any]) -> nn.Module:
    """A network of the library `name`, with random weights and no head."""
    if name == "timm":
        return _timm_network(architecture["architecture"], **architecture.get("model_args", {}))
    kind, config, options = _transformers_class(architecture)
    return kind(config, **options)


def _timm_network(name: str, **options: Any) -> nn.Module:
    timm = library("timm")
    network = timm.create_model(name, num_classes=0, **options)
    if hasattr(network, "dynamic_img_size"):  # A transformer that can resize its position table.
        network = timm.create_model(name, num_classes=0, **options | {"dynamic_img_size": True})
    return network


def load_tensors(name: str, architecture: Mapping[str, Any], folder: Path) -> Params:
    """The pretrained `state_dict()` of `build_network`'s network."""
    if name == "timm":
        return _timm_network(f"local-dir:{folder}", pretrained=True).state_dict()
    kind, config, options = _transformers_class(architecture)
    # Without this, newer releases want the `kernels` package.
    if "use_kernels" in inspect.getsource(kind.from_pretrained):
        options["use_kernels"] = False
    with quiet_transformers():
        network, report = kind.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    if missing := [key for key in sorted(report["missing_keys"]) if not key.endswith("num_batches_tracked")]:
        raise UserError(f"The weights in {folder} lack {abridge(missing)}, which would stay random.")
    return network.state_dict()


def timm_view(settings: Mapping[str, Any]) -> View:
    """What timm's evaluation transform does with a config.json's "pretrained_cfg"."""
    size = settings["input_size"][-1]
    return {
        "size": size,
        "resize": int(size / settings.get("crop_pct", 0.875)),
        "keep_aspect": settings.get("crop_mode", "center") != "squash",
        "interpolation": settings.get("interpolation", "bicubic"),
        "round_crop": True,
        "mean": list(settings["mean"]),
        "std": list(settings["std"]),
    }


def transformers_view(folder: Path) -> View:
    """What the model's image processor does."""
    from PIL import Image

    if not any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
        raise UserError(
            f"{folder} has no preprocessor_config.json, so its size and normalisation are unknown. "
            "If it is an image model, save its image processor there too."
        )
    with quiet_transformers() as transformers:
        settings = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False).to_dict()
    sides = settings["size"]
    keep_aspect = bool(sides.get("shortest_edge"))
    size = resize = sides["shortest_edge"] if keep_aspect else sides["height"]
    if settings.get("crop_pct"):  # ConvNeXt's rule, which ResNets share.
        keep_aspect = size < _SQUASHED_FROM
        resize = int(size / settings["crop_pct"]) if keep_aspect else size
    elif settings.get("do_center_crop"):
        size = settings["crop_size"]["height"]
    scale = settings["rescale_factor"] if settings.get("do_rescale") else 1.0
    is_usual = abs(255 * scale - 1) < 1e-6 and not settings.get("rescale_offset")
    is_square = sides.get("height") == sides.get("width") and not sides.get("longest_edge")
    if not (is_usual and is_square and size <= resize) or settings.get("do_flip_channel_order"):
        raise UserError(
            f"The image processor in {folder} does more than resize, crop a square and normalise RGB values."
        )
    normalizes = settings.get("do_normalize")
    return {
        "size": size,
        "resize": resize,
        "keep_aspect": keep_aspect,
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
        "round_crop": False,
        "mean": list(settings["image_mean"]) if normalizes else [0.0] * 3,
        "std": list(settings["image_std"]) if normalizes else [1.0] * 3,
    }
