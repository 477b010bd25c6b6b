"""The host's copies of small constants that are on a device, so that reading one does not wait for it."""

import torch
from torch import Tensor

from core.torch_internals import version
from core.tree import is_traced

# A device tensor carries its copy on the host under this name, with its version, which any write changes.
_ATTRIBUTE = "_host_copy"


def remember(on_device: Tensor, on_host: Tensor) -> Tensor:
    """Notes that the first is a copy of the second, and returns it."""
    if not is_traced() and on_host.is_cpu and not on_device.is_cpu:
        setattr(on_device, _ATTRIBUTE, (version(on_device), on_host))
    return on_device


def known(tensor: Tensor) -> Tensor | None:
    """The tensor's values on the host, or None if only the device has them."""
    if is_traced():
        return None
    if tensor.is_cpu:
        return tensor
    remembered_version, copy = getattr(tensor, _ATTRIBUTE, (None, None))
    return copy if remembered_version == version(tensor) else None


def read(tensor: Tensor) -> Tensor:
    """The tensor's values on the host. It waits for the device the first time, unless they are `known`."""
    copy = tensor if tensor.is_cpu else known(tensor)
    if copy is None:
        copy = tensor.cpu()
        remember(tensor, copy)
    return copy


def send(values: Tensor, device: torch.device) -> Tensor:
    """Host values on a device, without waiting for it."""
    return remember(values.to(device, non_blocking=True), values)


def unbind(tensor: Tensor) -> tuple[Tensor, ...]:
    """The tensor's rows, each of which the host knows if it knows the whole."""
    copy = known(tensor)
    if copy is None:
        return tensor.unbind()
    pairs = zip(tensor.unbind(), copy.unbind(), strict=True)
    return tuple(remember(row, host_row) for row, host_row in pairs)
