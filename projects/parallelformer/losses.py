"""The pretraining loss: predict the teacher's features and the joints' motion at the masked tokens."""

import dataclasses

import torch
from torch import Tensor

from core import metrics, rng
from core.data import Batch
from core.metrics import Terms
from core.model import call
from core.task import Context
from core.tree import Params
from projects.parallelformer import masking
from projects.parallelformer.model import Pretrainer, to_patches


@dataclasses.dataclass(frozen=True)
class MaskedPrediction:
    """loss = latent_weight · latent + motion, where each term is a `masking.hidden_error`.

    Attributes:
        patch: The frames and the joints in a token.
        mask_ratio, mask_temperature, motion_stride, standardize_targets, latent_weight: The config's
            `pretrain` keys of these names.
    """

    patch: tuple[int, int]
    mask_ratio: float
    mask_temperature: float
    motion_stride: int
    standardize_targets: bool
    latent_weight: float

    def loss(self, model: Pretrainer, batch: Batch, context: Context) -> Terms:
        """The task's loss. The teacher's parameters are the state's EMA."""
        visible = self.sample_visible(batch["clip"], context.keys)
        return self.terms(model, context.ema["params"], batch["clip"], visible, batch["weight"])

    def sample_visible(self, clips: Tensor, keys: Tensor) -> Tensor:
        """The time steps [S, K, V'] that the student sees of clips [N, M, T, V, 3], from their keys [N]."""
        scores = masking.motion_scores(to_patches(clips, *self.patch), self.mask_temperature)
        bodies = clips.shape[1]
        _, steps, joints = scores.shape
        uniform = rng.uniform(rng.fold(keys, "mask"), (bodies, steps, joints)).flatten(0, 1)
        return masking.choose_visible(scores, uniform.to(scores.dtype), self.mask_ratio)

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
        target_motion = to_patches(masking.motion(clips, self.motion_stride), *self.patch)
        hidden = masking.hidden_mask(visible, model.grid[0])
        predicted_features, predicted_motion = model(clips, visible)

        def error_per_clip(predicted: Tensor, target: Tensor) -> Tensor:
            per_body = masking.hidden_error(predicted, target, hidden, self.standardize_targets)
            return per_body.view(len(clips), -1).mean(1)

        latent = error_per_clip(predicted_features, target_features)
        motion = error_per_clip(predicted_motion, target_motion)
        return {
            "loss": metrics.weighted(self.latent_weight * latent + motion, weight),
            "latent": metrics.weighted(latent, weight),
            "motion": metrics.weighted(motion, weight),
        }
