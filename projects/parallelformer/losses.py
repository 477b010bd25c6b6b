"""The pretraining loss: predict the teacher's features and the joints' motion at the masked tokens.

The masking is motion-aware (MAMP: Mao et al., 2023). The axes are those of `model`.
"""

from types import SimpleNamespace

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import metrics, rng
from core.data import Batch
from core.losses import full_precision
from core.metrics import Terms
from core.model import call
from core.task import Context
from core.tree import Params
from projects.parallelformer.data import transforms
from projects.parallelformer.model import Pretrainer, to_patches, visible_steps

_TINY = 1e-10
_VARIANCE_EPS = 1e-6


class MaskedPrediction:
    """loss = pretrain.latent_weight · latent + motion, where each term is a `hidden_error`."""

    def __init__(self, config: ConfigDict) -> None:
        self.patch = (config.model.patch_frames, config.model.patch_joints)
        self.options = SimpleNamespace(**config.pretrain)  # Plain attributes, which torch.compile can trace.

    def loss(self, model: Pretrainer, batch: Batch, context: Context) -> Terms:
        """The task's loss. The teacher's parameters are the state's EMA."""
        visible = self.sample_visible(batch["clip"], context.keys)
        return self.terms(model, context.ema["params"], batch["clip"], visible, batch["weight"])

    def sample_visible(self, clips: Tensor, keys: Tensor) -> Tensor:
        """The time steps [S, K, V'] that the student sees of clips [N, M, T, V, 3], from their keys [N]."""
        scores = motion_scores(to_patches(clips, *self.patch), self.options.mask_temperature)
        uniform = rng.uniform(rng.fold(keys, "mask"), (clips.shape[1], *scores.shape[1:])).flatten(0, 1)
        return choose_visible(scores, uniform.to(scores.dtype), self.options.mask_ratio)

    def terms(
        self, model: Pretrainer, teacher: Params, clips: Tensor, visible: Tensor, weight: Tensor
    ) -> Terms:
        """The terms "loss", "latent" and "motion" for a given mask.

        Args:
            teacher: Parameters for `model.encoder`, named "encoder.*". It sees the whole clip.
            clips: [N, M, T, V, 3].
            visible: [S, K, V'], the time steps that the student sees.
            weight: [N], 0 for padding.
        """
        teacher_params = {name.removeprefix("encoder."): param for name, param in teacher.items()}
        with torch.no_grad():
            target_features = call(model.encoder, teacher_params, clips)
        target_motion = to_patches(transforms.motion(clips, self.options.motion_stride), *self.patch)
        hidden = hidden_mask(visible, model.grid[0])
        predicted_features, predicted_motion = model(clips, visible)

        def error_per_clip(predicted: Tensor, target: Tensor) -> Tensor:
            per_body = hidden_error(predicted, target, hidden, self.options.standardize_targets)
            return per_body.view(len(clips), -1).mean(1)

        latent = error_per_clip(predicted_features, target_features)
        motion = error_per_clip(predicted_motion, target_motion)
        return {
            "loss": metrics.weighted(self.options.latent_weight * latent + motion, weight),
            "latent": metrics.weighted(latent, weight),
            "motion": metrics.weighted(motion, weight),
        }


def motion_scores(patches: Tensor, temperature: float) -> Tensor:
    """How much each token moves: I / (τ · max_t I), with I[t] the mean of |patch[t] − patch[t − 1]|.

    Args:
        patches: [S, T', V', values], from `to_patches`.
        temperature: τ. At 0 all scores are zero, which masks uniformly.

    Returns:
        [S, T', V']. The first time step has the second one's score.
    """
    change = patches.diff(dim=1).abs().mean(3)
    change = torch.cat([change[:, :1], change], 1)
    if not temperature:
        return torch.zeros_like(change)
    return change / (temperature * change.amax(1, keepdim=True) + _TINY)


def choose_visible(scores: Tensor, uniform: Tensor, ratio: float) -> Tensor:
    """Samples the time steps that the student sees: each joint's K lowest scores, after Gumbel noise.

    Args:
        scores: [S, T', V'], from `motion_scores`.
        uniform: [S, T', V'], random numbers in [0, 1).
        ratio: The fraction of the tokens to mask.

    Returns:
        [S, K, V'], in increasing order for each joint.
    """
    gumbel = -torch.log(_TINY - torch.log(uniform + _TINY))
    noisy_scores = scores.log_softmax(1) + gumbel
    lowest = noisy_scores.topk(visible_steps(scores.shape[1], ratio), dim=1, largest=False)
    return lowest.indices.sort(1).values


def hidden_mask(visible: Tensor, steps: int) -> Tensor:
    """The `visible` time steps [S, K, V'] → booleans [S, steps, V'], true for the masked tokens."""
    sequences, _, joints = visible.shape
    return visible.new_ones(sequences, steps, joints, dtype=torch.bool).scatter(1, visible, False)


def hidden_error(predicted: Tensor, target: Tensor, hidden: Tensor, standardize: bool) -> Tensor:
    """Each sequence's mean squared error [S], over the channels of its masked tokens.

    Args:
        predicted, target: [S, T', V', channels].
        hidden: [S, T', V'], true for the masked tokens.
        standardize: Gives each target token zero mean and unit (unbiased) variance first.
    """
    target = full_precision(target)
    if standardize:
        variance, mean = torch.var_mean(target, 3, keepdim=True)
        target = (target - mean) * torch.rsqrt(variance + _VARIANCE_EPS)
    token_errors = (predicted - target).square().mean(3)
    return (token_errors * hidden).sum((1, 2)) / hidden.sum((1, 2))
