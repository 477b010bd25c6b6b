"""Keyed randomness: every draw is a hash of a key, computed in tensor operations.

A key is an int64 tensor of any shape. A draw of `shape` from keys of shape K has shape K + shape,
and what one key gives does not depend on the keys beside it. So an example's randomness is the same
in any batch, worker or process, and it survives `torch.compile` and `vmap`.

>>> keys = key(0, "flip", torch.arange(4))
>>> uniform(keys, (2,)).shape
torch.Size([4, 2])
>>> bool(uniform(keys)[3] == uniform(key(0, "flip", 3)))
True
"""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core import mirror
from core.tree import is_traced, on_host

__all__ = [
    "Draws",
    "bernoulli",
    "beta",
    "fold",
    "fold_each",
    "key",
    "normal",
    "permutation",
    "randint",
    "seeded",
    "uniform",
]


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_INCREMENT = _signed(0x9E3779B97F4A7C15)
_FIRST = _signed(0xBF58476D1CE4E5B9)
_SECOND = _signed(0x94D049BB133111EB)
_MOST_ON_HOST = 2**14


def _shift(bits: Tensor, places: int) -> Tensor:
    """A logical right shift; torch's own keeps the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)


def _splitmix(bits: Tensor) -> Tensor:
    bits = bits + _INCREMENT
    bits = (bits ^ _shift(bits, 30)) * _FIRST
    bits = (bits ^ _shift(bits, 27)) * _SECOND
    return bits ^ _shift(bits, 31)


def _splitmix_on_host(tensor: Tensor) -> Tensor:
    """The same in numpy, whose calls are several times cheaper. Most tensors of keys are small."""
    bits = tensor.numpy().reshape(-1).view(np.uint64) + _INCREMENT % 2**64
    for places, factor in ((30, _FIRST), (27, _SECOND)):
        bits ^= bits >> places
        bits *= factor % 2**64
    return torch.from_numpy((bits ^ (bits >> 31)).view(np.int64).reshape(tensor.shape))


# In a traced graph the hash is one opaque operator. Inlining its chains takes the compiler minutes, and it
# relies on signed overflow, which generated C++ may not.
_library = torch.library.Library("purestep", "FRAGMENT")
_library.define("splitmix(Tensor bits) -> Tensor")
_library.impl("splitmix", lambda bits: _splitmix(bits.contiguous()), "CompositeExplicitAutograd")
_library.impl("splitmix", _splitmix_on_host, "CPU")
_library.impl("splitmix", lambda bits: bits.new_empty(bits.shape), "Meta")
torch.library.register_vmap("purestep::splitmix", lambda _, axes, bits: (_mix(bits), axes[0]), lib=_library)


def _mix(bits: Tensor) -> Tensor:
    return _splitmix_on_host(bits) if on_host(bits) else torch.ops.purestep.splitmix(bits)


def _name_to_int(name: str) -> int:
    """FNV-1a. Python's `hash` differs between processes."""
    value = 0xCBF29CE484222325
    for character in name:
        value = (value ^ ord(character)) * 0x100000001B3 % 2**64
    return _signed(value)


def key(seed: int | Tensor, *parts: str | int | Tensor) -> Tensor:
    """The key of a seed, folded with `parts`."""
    return fold(_mix(torch.as_tensor(seed, dtype=torch.int64)), *parts)


def fold(keys: Tensor, *parts: str | int | Tensor) -> Tensor:
    """New keys from a purpose, a counter or an integer tensor that broadcasts against `keys`."""
    if (on_the_host := _on_the_host(keys, *parts)) is not None:
        return mirror.send(fold(*on_the_host), keys.device)
    for part in parts:
        keys = _mix(keys ^ (_name_to_int(part) if isinstance(part, str) else part))
    return keys


def fold_each(keys: Tensor, purposes: Sequence[str]) -> Tensor:
    """[P, ...]: `fold(keys, purpose)` for each of P purposes, in the kernels of one."""
    if (on_the_host := _on_the_host(keys)) is not None:
        return mirror.send(fold_each(on_the_host[0], purposes), keys.device)
    parts = torch.tensor([_name_to_int(purpose) for purpose in purposes]).to(keys.device, non_blocking=True)
    return fold(keys, parts.view(-1, *[1] * keys.ndim))


def _on_the_host(keys: Tensor, *parts: str | int | Tensor, values_each: int = 1) -> list[Any] | None:
    """The arguments as the host knows them, if it does and they are few: a GPU would take a dozen kernels."""
    if is_traced() or keys.is_cpu or keys.numel() * values_each > _MOST_ON_HOST:
        return None
    known = [mirror.known(x) if isinstance(x, Tensor) else x for x in (keys, *parts)]
    return None if any(x is None for x in known) else known


def _bits(keys: Tensor, shape: tuple[int, ...]) -> Tensor:
    if (on_the_host := _on_the_host(keys, values_each=math.prod(shape))) is not None:
        return mirror.send(_bits(on_the_host[0], shape), keys.device)
    if math.prod(shape) == 1:  # Its one counter is 0.
        return _mix(fold(keys, "draw")).reshape((*keys.shape, *shape))
    counters = torch.arange(math.prod(shape), device=keys.device)
    return fold(fold(keys, "draw")[..., None], counters).reshape((*keys.shape, *shape))


def uniform(keys: Tensor, shape: tuple[int, ...] = (), low: float = 0.0, high: float = 1.0) -> Tensor:
    """float32 values, uniform on [low, high)."""
    values = _shift(_bits(keys, shape), 40).float() * (2.0**-24 * (high - low))
    return values + low if low else values


def bernoulli(keys: Tensor, probability: float, shape: tuple[int, ...] = ()) -> Tensor:
    """Booleans that are true with the given probability."""
    return uniform(keys, shape) < probability


def randint(keys: Tensor, high: int | Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """int64 values, uniform on 0 … high − 1. A tensor `high` broadcasts against the result."""
    return _shift(_bits(keys, shape), 1) % high


class Draws:
    """One value for each key and each of several purposes, hashed together since a GPU pays by the kernel.

    `Draws(keys, ["flip", "top"]).randint("top", 9)` is `randint(fold(keys, "top"), 9)`.
    """

    def __init__(self, keys: Tensor, purposes: Sequence[str]) -> None:
        integers = _shift(_bits(fold_each(keys, purposes), ()), 1)
        self._integers = dict(zip(purposes, integers.unbind(), strict=True))

    def bernoulli(self, purpose: str, probability: float) -> Tensor:
        """Booleans that are true with the given probability."""
        # `uniform` is the top 24 bits over 2²⁴. A float32 holds them exactly, and rounds the bound as there.
        return self._integers[purpose] >> 39 < probability * 2.0**24

    def randint(self, purpose: str, high: int) -> Tensor:
        """int64 values, uniform on 0 … high − 1."""
        return self._integers[purpose] % high


def normal(keys: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Standard normal float32 values, by the Box-Muller transform."""
    u, v = uniform(keys, (*shape, 2)).unbind(-1)
    return torch.sqrt(-2 * torch.log1p(-u)) * torch.cos(2 * math.pi * v)


def permutation(keys: Tensor, size: int) -> Tensor:
    """A uniform permutation of 0 … size − 1 for each key."""
    return _bits(keys, (size,)).argsort(dim=-1, stable=True)


def _log_gamma_variate(keys: Tensor, alpha: float) -> Tensor:
    """log Gamma(alpha), as Gamma(alpha + 1) · U^(1/alpha) by Marsaglia and Tsang's method."""
    tries = 8  # Each succeeds over 95% of the time; a fixed number keeps shapes static.
    d = alpha + 2 / 3
    x = normal(fold(keys, "proposal"), (tries,))
    v = ((1 + x / math.sqrt(9 * d)) ** 3).clamp(min=1e-30)
    accepted = uniform(fold(keys, "test"), (tries,)).log() < x * x / 2 + d * (1 - v + v.log())
    first = v.gather(-1, accepted.int().argmax(-1, keepdim=True)).squeeze(-1)
    return torch.log(d * first) + torch.log1p(-uniform(fold(keys, "boost"))) / alpha


def beta(keys: Tensor, a: float, b: float) -> Tensor:
    """One Beta(a, b) value for each key."""
    return torch.sigmoid(_log_gamma_variate(fold(keys, "a"), a) - _log_gamma_variate(fold(keys, "b"), b))


@contextlib.contextmanager
def seeded(host_key: Tensor, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's own generators (dropout, initialisers) from a key, and restores them afterwards."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    saved = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(int(host_key) % 2**63)
        yield
    finally:
        for generator, state in zip(generators, saved, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def seeded_libraries(host_key: Tensor) -> Iterator[None]:
    """Like `seeded`, for the global generators of numpy and of Python's `random`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(int(host_key))
        np.random.seed(int(host_key) % 2**32)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def library_states() -> dict[str, object]:
    """Values that change whenever numpy's or Python's global generator is drawn from."""
    _, words, position, *_ = np.random.get_state()
    return {"numpy": (np.asarray(words).tobytes(), position), "random": random.getstate()}
