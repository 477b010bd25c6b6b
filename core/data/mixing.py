"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with timm's conventions."""

import dataclasses

import torch
from torch import Tensor

from core import distributed, rng

__all__ = ["MIX_MODES", "Mixing", "blend"]

MIX_MODES = ("batch", "pair", "elem")


def _partners(weight: Tensor) -> Tensor:
    own = distributed.own_rows(len(weight), weight.device)
    return ((distributed.all_gather(weight) > 0).sum() - 1 - own).clamp(min=0)


def blend(values: Tensor, share: Tensor, weight: Tensor) -> Tensor:
    """(1 − share) · each row of `values` [B, ...] + share · its partner's, as `Mixing` pairs them."""
    return torch.lerp(values, distributed.all_gather(values)[_partners(weight)], share.to(values.dtype))


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Mixes example i of a global batch of N with example N − 1 − i, on whichever process it is.

    Attributes:
        mixup: α of Mixup's λ ~ Beta(α, α); 0 turns it off.
        cutmix: The same for CutMix.
        probability: Of mixing at all.
        switch_probability: Of CutMix, when both kinds are on.
        mode: Draws once for the "batch", for each "pair", or for each example ("elem").
        cutmix_range: If given, (low, high): the box's sides are uniform between these shares of their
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
        """Returns mixed inputs and targets. A target's λ is the share of the input that is its own.

        Args:
            inputs: [B, ...], floating point.
            targets: [B, C] probabilities.
            weight: [B] the batch's weights. Padding is no example's partner.
            key: The batch's key.
        """
        cuts = self.cutmix > 0 or len(self.cutmix_range) > 0
        if not cuts and self.mixup == 0:
            return inputs, targets
        own, partner = distributed.own_rows(len(inputs), inputs.device), _partners(weight)
        unit = {"batch": torch.zeros_like(own), "pair": torch.minimum(own, partner), "elem": own}[self.mode]
        keys = rng.fold(key, "mix", unit)

        mix = rng.bernoulli(rng.fold(keys, "whether"), self.probability)
        cut_share = self.switch_probability if cuts and self.mixup > 0 else float(cuts)
        cut = mix & rng.bernoulli(rng.fold(keys, "kind"), cut_share)
        rows = (-1, *[1] * (inputs.ndim - 1))
        # The partner's share of each input value.
        share = inputs.new_zeros(len(inputs)).view(rows)
        if self.mixup > 0:
            drawn = 1 - rng.beta(rng.fold(keys, "mixup"), self.mixup, self.mixup)
            share = share + (drawn * (mix & ~cut)).view(rows)
        if cuts:
            share = share + (self._box(inputs, rng.fold(keys, "cutmix")) & cut.view(rows))
        return blend(inputs, share, weight), blend(targets, share.flatten(1).mean(1, keepdim=True), weight)

    def _box(self, inputs: Tensor, keys: Tensor) -> Tensor:
        """A boolean mask that broadcasts against the inputs."""
        masks = []
        for axis in self.axes:
            length, axis_keys = inputs.shape[axis], rng.fold(keys, axis)
            if self.cutmix_range:
                low, high = (int(length * share) for share in self.cutmix_range)
                side = low + rng.randint(rng.fold(axis_keys, "side"), max(1, high - low))
                start = rng.randint(axis_keys, (length - side).clamp(min=1))
                stop = start + side
            else:
                half = (length * (1 - rng.beta(keys, self.cutmix, self.cutmix)).sqrt()).long() // 2
                centre = rng.randint(axis_keys, length)
                start, stop = centre - half, centre + half
            places = torch.arange(length, device=inputs.device)
            shape = [len(inputs), *[length if a == axis else 1 for a in range(1, inputs.ndim)]]
            masks.append(((places >= start[:, None]) & (places < stop[:, None])).view(shape))
        return masks[0] & masks[1]
