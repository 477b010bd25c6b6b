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
import functools
import math
import os
import random
import threading
from collections.abc import Iterator, Sequence
from operator import index
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core import host_copies
from core.tree import is_traced, on_host

__all__ = ["bernoulli", "beta", "fold", "key", "normal", "permutation", "randint", "seeded", "uniform"]


def _signed(value: int) -> int:
    """The int64 with the same lowest 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_INCREMENT = _signed(0x9E3779B97F4A7C15)
_MULTIPLIER_1 = _signed(0xBF58476D1CE4E5B9)
_MULTIPLIER_2 = _signed(0x94D049BB133111EB)
_UNSIGNED_INCREMENT = np.array(_INCREMENT % 2**64, np.uint64)
_UNSIGNED_ROUNDS = [
    (np.array(places, np.uint64), np.array(factor % 2**64, np.uint64))
    for places, factor in ((30, _MULTIPLIER_1), (27, _MULTIPLIER_2))
]
_LAST_SHIFT = np.array(31, np.uint64)
# Those of the FNV-1a hash.
_FNV_OFFSET = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3

_ALL_BITS = 2**64 - 1
_MAX_VALUES_ON_HOST = 2**14
_FLOAT32_BITS = 24  # The precision of a float32, and so the random bits in a uniform value.
_GAMMA_TRIES = 8  # Each is accepted over 95% of the time. A fixed number keeps shapes static.


def _shift(bits: Tensor, places: int) -> Tensor:
    """A logical right shift; torch's own keeps the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)


def _splitmix(bits: Tensor) -> Tensor:
    bits = bits + _INCREMENT
    bits = (bits ^ _shift(bits, 30)) * _MULTIPLIER_1
    bits = (bits ^ _shift(bits, 27)) * _MULTIPLIER_2
    return bits ^ _shift(bits, 31)


def _splitmix_array(values: np.ndarray) -> np.ndarray:
    """The same for int64 values in numpy, whose calls are several times cheaper."""
    bits = values.reshape(-1).view(np.uint64) + _UNSIGNED_INCREMENT
    for places, factor in _UNSIGNED_ROUNDS:
        bits ^= bits >> places
        bits *= factor
    bits ^= bits >> _LAST_SHIFT
    return bits.view(np.int64).reshape(values.shape)


def _splitmix_on_host(bits: Tensor) -> Tensor:
    return torch.from_numpy(_splitmix_array(bits.numpy()))


# In a traced graph the hash is one opaque operator. Inlining its chains takes the compiler minutes, and it
# relies on signed overflow, which generated C++ may not.
_library = torch.library.Library("purestep", "FRAGMENT")
_library.define("splitmix(Tensor bits) -> Tensor")
_library.impl("splitmix", lambda bits: _splitmix(bits.contiguous()), "CompositeExplicitAutograd")
_library.impl("splitmix", _splitmix_on_host, "CPU")
_library.impl("splitmix", lambda bits: bits.new_empty(bits.shape), "Meta")
# The hash is elementwise, so the batch axis of a `vmap` stays where it is.
torch.library.register_vmap("purestep::splitmix", lambda _, axes, bits: (_mix(bits), axes[0]), lib=_library)


def _mix(bits: Tensor) -> Tensor:
    return _splitmix_on_host(bits) if on_host(bits) else torch.ops.purestep.splitmix(bits)


@functools.lru_cache(maxsize=256)  # Most keys begin with the same seed and one of a few purposes.
def _splitmix_number(bits: int) -> int:
    """The same for one Python integer, which is cheaper again."""
    bits = (bits + _INCREMENT) & _ALL_BITS
    bits = (bits ^ bits >> 30) * _MULTIPLIER_1 & _ALL_BITS
    bits = (bits ^ bits >> 27) * _MULTIPLIER_2 & _ALL_BITS
    return _signed(bits ^ bits >> 31)


def _name_to_int(name: str) -> int:
    """The name's FNV-1a hash. Python's `hash` differs between processes."""
    value = _FNV_OFFSET
    for character in name:
        value = (value ^ ord(character)) * _FNV_PRIME % 2**64
    return _signed(value)


_remembered_name_to_int = functools.lru_cache(maxsize=1024)(_name_to_int)


def _fold_on_host(start: int | Tensor, parts: Sequence[str | int | Tensor]) -> Tensor | None:
    """`fold` in Python's integers while the keys are scalars, and then in numpy. None if any is elsewhere."""
    if is_traced():
        return None
    bits: Any = None
    for part in (start, *parts):
        if isinstance(part, str):
            value: Any = _remembered_name_to_int(part)
        elif isinstance(part, int):
            value = part
        elif isinstance(part, Tensor) and part.is_cpu:
            value = part.numpy().astype(np.int64, casting="safe", copy=False) if part.ndim else index(part)
        else:
            return None
        if bits is not None:
            value = bits ^ value
            value = _splitmix_number(value) if isinstance(value, int) else _splitmix_array(value)
        bits = value
    return torch.from_numpy(np.asarray(bits, np.int64))


def key(seed: int | Tensor, *parts: str | int | Tensor) -> Tensor:
    """The key of a seed, folded with `parts`, as in `key(seed, "dropout", step)`."""
    parts = (0, *parts)  # Folding in a 0 is the hash alone.
    host_key = _fold_on_host(seed, parts)
    return fold(torch.as_tensor(seed, dtype=torch.int64), *parts) if host_key is None else host_key


def fold(keys: Tensor, *parts: str | int | Tensor) -> Tensor:
    """New keys that are independent of the old, as `jax.random.fold_in` gives.

    Args:
        parts: Folded in one by one. Each is a purpose, a counter, or an integer tensor that broadcasts
            against `keys`.
    """
    host_keys = _fold_on_host(keys, parts)
    if host_keys is not None:
        return host_keys
    host_arguments = _host_copies(keys, *parts)
    if host_arguments is not None:
        return host_copies.send(fold(*host_arguments), keys.device)
    for part in parts:
        keys = _mix(keys ^ (_name_to_int(part) if isinstance(part, str) else part))
    return keys


def fold_each(keys: Tensor, purposes: Sequence[str]) -> Tensor:
    """`fold(keys, purpose)` for each of P purposes, as [P, *K] for keys [*K], in the kernels of one fold."""
    host_arguments = _host_copies(keys)
    if host_arguments is not None:
        return host_copies.send(fold_each(host_arguments[0], purposes), keys.device)
    numbers = torch.tensor([_name_to_int(purpose) for purpose in purposes]).to(keys.device, non_blocking=True)
    key_axes = [1] * keys.ndim
    return fold(keys, numbers.view([-1, *key_axes]))


def _host_copies(keys: Tensor, *parts: str | int | Tensor, values_each: int = 1) -> list[Any] | None:
    """The host's copies of arguments that are on a GPU, if it has them all and the work is small; else None.

    Hashing a few keys on the host and sending the result is cheaper than a dozen kernels.
    """
    if is_traced() or keys.is_cpu or keys.numel() * values_each > _MAX_VALUES_ON_HOST:
        return None
    copies = [host_copies.known(x) if isinstance(x, Tensor) else x for x in (keys, *parts)]
    return None if any(x is None for x in copies) else copies


def _bits(keys: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Random int64 values [*K, *shape] for keys [*K]: each key's hash with the counters 0, 1, 2 and so on."""
    count = math.prod(shape)
    host_arguments = _host_copies(keys, values_each=count)
    if host_arguments is not None:
        return host_copies.send(_bits(host_arguments[0], shape), keys.device)
    if count == 1:  # Its one counter is 0.
        bits = _mix(fold(keys, "draw"))
    else:
        counters = torch.arange(count, device=keys.device)
        bits = fold(fold(keys, "draw")[..., None], counters)
    return bits.reshape((*keys.shape, *shape))


def uniform(keys: Tensor, shape: tuple[int, ...] = (), low: float = 0.0, high: float = 1.0) -> Tensor:
    """float32 values [*K, *shape] for keys [*K], uniform on [low, high)."""
    top_bits = _shift(_bits(keys, shape), 64 - _FLOAT32_BITS)
    values = top_bits.float() * (2.0**-_FLOAT32_BITS * (high - low))
    return values + low if low else values


def bernoulli(keys: Tensor, probability: float, shape: tuple[int, ...] = ()) -> Tensor:
    """Booleans [*K, *shape] for keys [*K], which are true with the given probability."""
    return uniform(keys, shape) < probability


def randint(keys: Tensor, high: int | Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """int64 values [*K, *shape] for keys [*K], uniform on 0 … high − 1. A tensor `high` broadcasts."""
    return _shift(_bits(keys, shape), 1) % high


class Draws:
    """One value for each key and each of several purposes, hashed together since a GPU pays by the kernel.

    `Draws(keys, ["flip", "top"]).randint("top", 9)` is `randint(fold(keys, "top"), 9)`.
    """

    def __init__(self, keys: Tensor, purposes: Sequence[str]) -> None:
        integers = _shift(_bits(fold_each(keys, purposes), ()), 1)  # 63 bits, so never negative.
        self._integers = dict(zip(purposes, integers.unbind(), strict=True))

    def bernoulli(self, purpose: str, probability: float) -> Tensor:
        """Booleans that are true with the given probability."""
        # `uniform` is the top 24 bits over 2²⁴. A float32 holds them exactly, and rounds the bound as there.
        top_bits = self._integers[purpose] >> (63 - _FLOAT32_BITS)
        return top_bits < probability * 2.0**_FLOAT32_BITS

    def randint(self, purpose: str, high: int) -> Tensor:
        """int64 values, uniform on 0 … high − 1."""
        return self._integers[purpose] % high


def normal(keys: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """Standard normal float32 values [*K, *shape] for keys [*K], by the Box-Muller transform."""
    u, v = uniform(keys, (*shape, 2)).unbind(-1)
    radius = torch.sqrt(-2 * torch.log1p(-u))
    return radius * torch.cos(2 * math.pi * v)


def permutation(keys: Tensor, size: int) -> Tensor:
    """A uniform permutation of 0 … size − 1 for each of the keys [*K], as [*K, size]."""
    return _bits(keys, (size,)).argsort(dim=-1, stable=True)


def _log_gamma_variate(keys: Tensor, alpha: float) -> Tensor:
    """The log of a Gamma(alpha) value for each key, drawn as Gamma(alpha + 1) · U^(1/alpha).

    The first factor comes from rejection sampling (Marsaglia and Tsang, 2000), whose d, x and v these are.
    """
    d = alpha + 2 / 3
    x = normal(fold(keys, "proposal"), (_GAMMA_TRIES,))
    v = ((1 + x / math.sqrt(9 * d)) ** 3).clamp(min=1e-30)
    log_u = uniform(fold(keys, "test"), (_GAMMA_TRIES,)).log()
    accepted = log_u < x * x / 2 + d * (1 - v + v.log())
    first_accepted = accepted.int().argmax(-1, keepdim=True)
    log_gamma = torch.log(d * v.gather(-1, first_accepted).squeeze(-1))
    return log_gamma + torch.log1p(-uniform(fold(keys, "boost"))) / alpha


def beta(keys: Tensor, a: float, b: float) -> Tensor:
    """One float32 Beta(a, b) value for each key: X / (X + Y), with X ~ Gamma(a) and Y ~ Gamma(b)."""
    log_x = _log_gamma_variate(fold(keys, "a"), a)
    log_y = _log_gamma_variate(fold(keys, "b"), b)
    return torch.sigmoid(log_x - log_y)


TRIAL_KEY = key(0, "trial")
"""Seeds a pass whose result is thrown away, so that it uses up none of a step's draws."""
lock = threading.RLock()
"""Held while the process's global generators are seeded, or a task's one module is in use."""
_numpy_random: Any = np.random  # Its type stubs lack the functions that exchange the bit generator.
_numpy_bits = np.random.MT19937(0)


def _renew_lock() -> None:
    """A forked data worker has none of the threads that might hold the lock."""
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@contextlib.contextmanager
def seeded(host_key: Tensor, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's own generators (dropout, initialisers) from a key, and restores them afterwards.

    They belong to the whole process, so another thread that calls this waits its turn.
    """
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with lock:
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
    with lock:
        python_state = random.getstate()
        # Copying numpy's state takes as long as a small model's forward pass, so the caller's bit generator
        # is set aside instead. All that it loses is a spare value that a draw of normal ones may have left.
        callers_bits = _numpy_random.get_bit_generator()
        nested_state = np.random.get_state() if callers_bits is _numpy_bits else None
        try:
            random.seed(int(host_key))
            _numpy_random.set_bit_generator(_numpy_bits)
            np.random.seed(int(host_key) % 2**32)
            yield
        finally:
            random.setstate(python_state)
            _numpy_random.set_bit_generator(callers_bits)
            if nested_state:
                np.random.set_state(nested_state)


def library_states() -> dict[str, object]:
    """Values that change whenever numpy's or Python's global generator is drawn from."""
    _, words, position, *_ = np.random.get_state()
    return {"numpy": (np.asarray(words).tobytes(), position), "random": random.getstate()}
