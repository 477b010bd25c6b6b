"""Matrix products and attention by oneDNN, on the processors where it is faster than torch's default.

That default is MKL, which takes slow paths on AMD's processors. The choice follows from the kind of processor
and the shapes alone, so a machine always makes the same one.
"""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from core import tree
from core.torch_internals import onednn_linear

_FEWEST_MULTIPLICATIONS = 2**22  # Below this, a call of oneDNN costs more than it saves.
_FEWEST_ROWS = 32  # With fewer, copying the weights does.
_MOST_SCORES = 2**20  # Beyond this, a head's scores leave the cache, and the fused kernel's do not.


@functools.cache
def _processor() -> frozenset[str]:
    """The words in which Linux describes it: its maker, its instructions and more."""
    with contextlib.suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def cpu_has_bfloat16() -> bool:
    """Whether it has instructions that multiply in bfloat16: x86's AVX-512 or AMX ones, or Arm's."""
    return not _processor().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})


def _suits(multiplications: int, x: Tensor) -> bool:
    """Whether a product of this size is eager, on such a processor, and not ruled out by the user."""
    if tree.is_traced() or torch.jit.is_tracing() or multiplications < _FEWEST_MULTIPLICATIONS:
        return False
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    is_plain = type(x) is Tensor and x.is_cpu and x.layout == torch.strided
    return is_plain and has_onednn and "AuthenticAMD" in _processor()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if bias is not None:
            bias = bias.contiguous()  # The kernel reads it in order, whatever its stride.
        return onednn_linear(x, weight, bias).data  # Not a view, which could not be written to.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if for_x else None,
            _summed_outer_products(rows, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _summed_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ·b for a [N, A] and b [N, B]. The first operand gets copied, so that is the narrower one."""
    return linear(a.T, b.T) if a.shape[1] <= b.shape[1] else linear(b.T, a.T).T


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    is_float32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_float32 and _suits(x.numel() * weight.shape[0], x) and x.shape[:-1].numel() >= _FEWEST_ROWS:
        return _Linear.apply(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a [..., N, K] @ b [..., K, M], with the same leading axes. A single pair goes through `linear`."""
    if not _suits(a.numel() * b.shape[-1], a) or b.shape[:-2].numel() != 1:
        return a @ b
    if a.stride(-1) != 1:
        return _summed_outer_products(a.mT.flatten(0, -2), b.flatten(0, -2)).unflatten(0, a.shape[:-1])
    return linear(a, b.flatten(0, -2).T)


class Linear(nn.Linear):
    """`nn.Linear`, but about twice as fast in float32 on AMD's processors."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Attention(torch.autograd.Function):
    """One head at a time. The probabilities are not stored, but computed again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = torch.empty_like(q)
        scaled = q * q.shape[3] ** -0.5
        for head in itertools.product(*map(range, q.shape[:2])):
            probabilities = onednn_linear(scaled[head], k[head].contiguous()).softmax(1)
            outputs[head] = onednn_linear(probabilities, v[head].contiguous().T)
        ctx.save_for_backward(q, k, v, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        q, k, v, outputs = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative may follow, and would pass over oneDNN's products.
            pull_back = torch.func.vjp(nn.functional.scaled_dot_product_attention, q, k, v)[1]
            return pull_back(gradient)
        scale = q.shape[3] ** -0.5
        grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
        # The softmax's Jacobian subtracts Σ_j p_j · ∂L/∂p_j from each row, which equals this.
        offsets = (gradient * outputs).sum(3, keepdim=True)
        for head in itertools.product(*map(range, q.shape[:2])):
            queries = q[head] * scale
            keys, values, above = (x[head].contiguous() for x in (k, v, gradient))
            probabilities = onednn_linear(queries, keys).softmax(1)
            grad_v[head] = onednn_linear(above.T, probabilities.T).T
            grad_scores = onednn_linear(above, values).sub_(offsets[head]).mul_(probabilities)
            grad_q[head] = onednn_linear(grad_scores, keys.T)
            grad_k[head] = onednn_linear(queries.T, grad_scores.T).T
        return grad_q.mul_(scale), grad_k, grad_v


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """softmax(q kᵀ / √d) v, for q [B, H, N, d] and k, v [B, H, M, d]."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    scores = q.shape[2] * k.shape[2]
    if _suits(scores * q.shape[3], q) and scores <= _MOST_SCORES and q.dtype == k.dtype == v.dtype == dtype:
        has_kernel = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bfloat16())
        are_alike = q.shape[:2] == k.shape[:2] and k.shape == v.shape  # Torch's kernel can also broadcast.
        # That switch holds on a CPU too, and is off for second derivatives.
        if has_kernel and are_alike and torch.backends.cuda.flash_sdp_enabled():
            return _Attention.apply(q, k, v)
    return nn.functional.scaled_dot_product_attention(q, k, v)
