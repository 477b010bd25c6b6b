"""The host's copies of small constants that are on a device, so that reading one does not wait for it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from core.tree import is_traced

_copies = WeakIdKeyDictionary()


def remember(on_device: Tensor, on_host: Tensor) -> Tensor:
    """Notes that the first is a copy of the second, and returns it."""
    if not is_traced() and on_host.is_cpu and not on_device.is_cpu:
        _copies[on_device] = (on_device._version, on_host)
    return on_device


def known(tensor: Tensor) -> Any:
    """The tensor's values on the host, or None if only the device has them."""
    if is_traced():
        return None
    if tensor.is_cpu:
        return tensor
    version, copy = _copies.get(tensor, (None, None))
    return copy if version == tensor._version else None


def read(tensor: Tensor) -> Tensor:
    """The tensor's values on the host. It waits for the device the first time, unless they are `known`."""
    copy = known(tensor)
    if copy is None:
        remember(tensor, copy := tensor.cpu())
    return copy


def send(values: Tensor, device: torch.device) -> Tensor:
    """Host values on a device, without waiting for it."""
    return remember(values.to(device, non_blocking=True), values)


def unbind(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensor's rows, each of which the host knows if it knows the whole."""
    copy = known(tensor)
    return tensor.unbind() if copy is None else tuple(map(remember, tensor.unbind(), copy.unbind()))
