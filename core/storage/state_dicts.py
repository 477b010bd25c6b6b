"""Finds a network's state dict inside what another trainer saved."""

import collections
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from core.errors import UserError, abridge
from core.tree import Params

_log = logging.getLogger(__name__)
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")  # In order of preference.
_USUAL_ATTRIBUTES = ("model", "net", "network")
_DDP_AND_COMPILE_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


def as_state_dict(content: Any, path: Path) -> Params:
    """The state dict that a file held, by itself or under a key such as "state_dict" or "model".

    The names lose the prefixes of DDP and `torch.compile`, and the attribute that a Lightning module has the
    network under.

    Args:
        content: What `load_torch` gave.
        path: The file, for messages. The suffix .ckpt marks it as Lightning's.
    """
    is_lightning = path.suffix == ".ckpt"
    if isinstance(content, Mapping) and not _is_state_dict(content):
        is_lightning = is_lightning or "pytorch-lightning_version" in content
        content = _unwrapped(content, path)
    if not _is_state_dict(content):
        raise UserError(f"{path} holds no state dict in any form that this project imports.")
    tensors = _without_prefixes({name: tensor.detach() for name, tensor in content.items()})
    return _without_attribute(tensors, path, is_lightning)


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, Mapping) or not content:
        return False
    return all(isinstance(name, str) and torch.is_tensor(value) for name, value in content.items())


def _unwrapped(checkpoint: Mapping, path: Path) -> Params | None:
    candidates = [str(key) for key, value in checkpoint.items() if _is_state_dict(value)]
    for key in _WRAPPER_KEYS:
        if key in candidates:
            if len(candidates) > 1:
                _log.info("%s has the tensors %s. Taking %s.", path, abridge(candidates), key)
            return checkpoint[key]
    return None


def _without_prefixes(tensors: Params) -> Params:
    return {_DDP_AND_COMPILE_PREFIXES.sub("", name): tensor for name, tensor in tensors.items()}


def _without_attribute(tensors: Params, path: Path, is_lightning: bool) -> Params:
    """Drops a first name, such as "model", under which the whole network lies. A loss's tensors go too."""
    first_names = collections.Counter(name.partition(".")[0] for name in tensors)
    [(attribute, count)] = first_names.most_common(1)
    is_usual = attribute in _USUAL_ATTRIBUTES
    covers_all = count == len(tensors)
    holds_network = (is_usual or covers_all) if is_lightning else (is_usual and covers_all)
    prefix = f"{attribute}."
    inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    # A list of layers named "model" is part of the network itself, as in Darknet's ports.
    is_layer_list = all(name[:1].isdigit() for name in inner)
    if not holds_network or not inner or is_layer_list:
        return tensors
    others = [name for name in tensors if not name.startswith(prefix)]
    if others:
        _log.info("%s also has %s, outside its %s.", path, abridge(others), attribute)
    return _without_prefixes(inner)
