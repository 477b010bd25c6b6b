"""Builds and loads networks with their makers' libraries. A repository's own code is never run."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from core.backbones.hub import library
from core.errors import UserError, abridge
from core.tree import Params

# These take the class token as it is. Their classifiers' files have no weights for the pooling layer.
_WITHOUT_POOLER = ("vit", "deit")
_NOT_ARCHITECTURE = ("_name_or_path", "auto_map", "dtype")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and its reports of heads that go unused."""
    transformers = library("transformers")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def transformers_architecture(folder: Path, settings: Mapping[str, Any], tower: str) -> dict[str, Any]:
    """The whole config or, of a model with two towers such as CLIP, its "vision" or "text" one."""
    with quiet_transformers() as transformers:
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            reason = "a newer release may have it"
            if "auto_map" in settings:
                reason = "it needs the repository's own code, which is never run"
            raise UserError(
                f"transformers {transformers.__version__} has no model type {settings.get('model_type')!r}, "
                f"which {folder} is: {reason}."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, f"{tower}_config", None) or config
    if config.model_type == "vit_mae":  # Its encoder hides most patches, even in evaluation mode.
        config.mask_ratio = 0.0
    found = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in found.items() if key not in _NOT_ARCHITECTURE}


class _Constructor(NamedTuple):
    """The transformers class of a network without a head, its config, and its other arguments."""

    model_class: Any
    config: Any
    options: dict[str, bool]


def _transformers_constructor(architecture: Mapping[str, Any]) -> _Constructor:
    transformers = library("transformers")
    config = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(dict(architecture))
    if type(config) not in transformers.MODEL_MAPPING:
        raise UserError(f"transformers has no plain network for the model type {config.model_type!r}.")
    model_class = transformers.MODEL_MAPPING[type(config)]
    skips_pooler = config.model_type in _WITHOUT_POOLER or model_class.main_input_name == "input_ids"
    can_skip = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    options = {"add_pooling_layer": False} if skips_pooler and can_skip else {}
    return _Constructor(model_class, config, options)


def build_network(name: str, architecture: Mapping[str, Any]) -> nn.Module:
    """A network of the library `name`, with random weights and no head."""
    if name == "timm":
        return _timm_network(architecture["architecture"], **architecture.get("model_args", {}))
    model_class, config, options = _transformers_constructor(architecture)
    return model_class(config, **options)


def _timm_network(name: str, **options: Any) -> nn.Module:
    timm = library("timm")
    options["num_classes"] = 0  # Without its head, whatever the saved arguments say.
    network = timm.create_model(name, **options)
    if hasattr(network, "dynamic_img_size"):  # A transformer that can resize its position table.
        options["dynamic_img_size"] = True
        network = timm.create_model(name, **options)
    return network


def load_tensors(name: str, architecture: Mapping[str, Any], folder: Path) -> Params:
    """The pretrained `state_dict()` of `build_network`'s network."""
    if name == "timm":
        return _timm_network(f"local-dir:{folder}", pretrained=True).state_dict()
    model_class, config, options = _transformers_constructor(architecture)
    # Without this, newer releases want the `kernels` package.
    if "use_kernels" in inspect.getsource(model_class.from_pretrained):
        options["use_kernels"] = False
    with quiet_transformers():
        network, report = model_class.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    missing = [key for key in sorted(report["missing_keys"]) if not key.endswith("num_batches_tracked")]
    if missing:
        raise UserError(f"The weights in {folder} lack {abridge(missing)}, which would stay random.")
    return network.state_dict()
