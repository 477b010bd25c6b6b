"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with timm's conventions."""

import dataclasses

import torch
from torch import Tensor

from core import distributed, rng
from core.data.augment import broadcast_rows

MIX_MODES = ("batch", "pair", "elem")


def _partners(weight: Tensor) -> Tensor:
    """The row [B] of each example's partner in the global batch: N − 1 − i, of N that are not padding."""
    own_rows = distributed.own_rows(len(weight), weight.device)
    count = (distributed.all_gather(weight) > 0).sum()
    return (count - 1 - own_rows).clamp(min=0)


def blend(values: Tensor, share: Tensor, weight: Tensor) -> Tensor:
    """(1 − share) · each example + share · its partner, paired as in `Mixing`.

    Args:
        values: [B, ...], floating point.
        share: The partner's fraction, 1 − λ, in a shape that broadcasts against `values`.
        weight: [B], the batch's weights. Padding is no example's partner.
    """
    partners = distributed.all_gather(values)[_partners(weight)]
    return torch.lerp(values, partners, share.to(values.dtype))


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Mixes example i of a global batch of N with example N − 1 − i, on whichever process it is.

    Mixup gives λ · x + (1 − λ) · x′. CutMix pastes a box of x′ into x, and λ is the fraction outside the box.
    Either way, the target is λ · y + (1 − λ) · y′.

    Attributes:
        mixup: α of Mixup's λ ~ Beta(α, α); 0 turns it off.
        cutmix: The same for CutMix.
        probability: Of mixing at all.
        switch_probability: Of CutMix, when both kinds are on.
        mode: Draws once for the "batch", for each "pair", or for each example ("elem").
        cutmix_range: If given, (low, high): the box's sides are uniform between these fractions of their
            axes, and it lies wholly inside. This turns CutMix on.
        axes: The two axes of the inputs that CutMix's box spans.
    """

    mixup: float = 0.0
    cutmix: float = 0.0
    probability: float = 1.0
    switch_probability: float = 0.5
    mode: str = "batch"
    cutmix_range: tuple[float, ...] = ()
    axes: tuple[int, int] = (2, 3)

    def __call__(self, inputs: Tensor, targets: Tensor, weight: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mixed inputs and targets, in the shapes that they came in.

        Args:
            inputs: [B, ...], floating point.
            targets: [B, C] probabilities.
            weight: [B] the batch's weights. Padding is no example's partner.
            key: The batch's RNG key.
        """
        has_mixup = self.mixup > 0
        has_cutmix = self.cutmix > 0 or len(self.cutmix_range) > 0
        if not has_mixup and not has_cutmix:
            return inputs, targets
        keys = rng.fold(key, "mix", self._draw_numbers(weight))
        is_mixed = rng.bernoulli(rng.fold(keys, "whether"), self.probability)
        cutmix_probability = self.switch_probability if has_mixup and has_cutmix else float(has_cutmix)
        is_cut = is_mixed & rng.bernoulli(rng.fold(keys, "kind"), cutmix_probability)

        # The partner's fraction of each input value.
        share = broadcast_rows(inputs.new_zeros(len(inputs)), inputs)
        if has_mixup:
            mixup_share = 1 - rng.beta(rng.fold(keys, "mixup"), self.mixup, self.mixup)
            share = share + broadcast_rows(torch.where(is_mixed & ~is_cut, mixup_share, 0), inputs)
        if has_cutmix:
            is_pasted = self._box(inputs, rng.fold(keys, "cutmix")) & broadcast_rows(is_cut, inputs)
            share = torch.where(is_pasted, 1, share)
        target_share = share.flatten(1).mean(1, keepdim=True)
        return blend(inputs, share, weight), blend(targets, target_share, weight)

    def _draw_numbers(self, weight: Tensor) -> Tensor:
        """[B]. Examples with the same number share their random draws."""
        own_rows = distributed.own_rows(len(weight), weight.device)
        by_mode = {
            "batch": torch.zeros_like(own_rows),
            "pair": torch.minimum(own_rows, _partners(weight)),
            "elem": own_rows,
        }
        return by_mode[self.mode]

    def _box(self, inputs: Tensor, keys: Tensor) -> Tensor:
        """CutMix's box, as a boolean mask that broadcasts against the inputs."""
        masks = []
        for axis in self.axes:
            length = inputs.shape[axis]
            start, stop = self._interval(keys, axis, length)
            positions = torch.arange(length, device=inputs.device)
            is_inside = (positions >= start[:, None]) & (positions < stop[:, None])
            shape = [length if other == axis else 1 for other in range(1, inputs.ndim)]
            masks.append(is_inside.view(len(inputs), *shape))
        return masks[0] & masks[1]

    def _interval(self, keys: Tensor, axis: int, length: int) -> tuple[Tensor, Tensor]:
        """Where the box starts [B] and stops [B] along one axis."""
        axis_keys = rng.fold(keys, axis)
        if self.cutmix_range:
            shortest, longest = (int(length * fraction) for fraction in self.cutmix_range)
            side = shortest + rng.randint(rng.fold(axis_keys, "side"), max(1, longest - shortest))
            start = rng.randint(axis_keys, (length - side).clamp(min=1))
            return start, start + side
        # Both axes draw the same λ, so that the box covers 1 − λ of the area before it is clipped.
        area = 1 - rng.beta(keys, self.cutmix, self.cutmix)
        half_side = (length * area.sqrt()).long() // 2
        centre = rng.randint(axis_keys, length)
        return centre - half_side, centre + half_side
