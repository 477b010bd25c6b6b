"""From stored images to the model's input: cropping, resizing, augmenting and normalising."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones, rng
from core.backbones import View
from core.data import augment
from core.data.images import decode_image, resize
from core.data.measurements import Scale, warn_of_squeezing
from core.data.randaugment import rand_augment
from core.errors import UserError
from projects.classification.data.spec import ImageSpec
from projects.classification.model import input_size

_GREY_MEAN = (0.5,)
_GREY_STD = (0.5,)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The input pipeline, for training and for evaluation.

    Images of one small size are cropped as a batch, inside the step. Any others are cropped one by one
    as they are read, since only then do they stack. Measurements are float32 wherever photographs are
    uint8, with the same levels for black and white.

    Attributes:
        size: S, the side of the model's square input in pixels.
        stored_size: The (height, width) that all images have, or None for image files.
        mean, std: Each channel's, for pixel values in [0, 1].
        eval_zoom: For evaluation, a file's image is squashed to this times S before its centre crop.
        flip, crop, erase: The probabilities of a horizontal flip, a random crop and random erasing.
        crop_style: "area" is a random resized crop. "pad" pads and shifts an image instead, if it is small.
        pad_ratio: The side that such an image is padded to, over S.
        min_area: The least share of an image that a random resized crop keeps.
        rand_ops, rand_magnitude: RandAugment's number of operations, and their strength from 0 to 30.
        view: Resizing with Pillow, as pretrained models have it, in place of `eval_zoom`.
        eval_flip: Whether evaluation averages the logits of each image and its mirror image.
        scale: That of measurements, or None for photographs.
        squeeze: Whether measurements among photographs are taken as pictures, and not refused.
        any_values: Whether measurements that do not fit the scale are taken, and not refused.
    """

    size: int
    stored_size: Sequence[int] | None
    mean: Sequence[float]
    std: Sequence[float]
    eval_zoom: float
    flip: float
    crop: float
    crop_style: str
    pad_ratio: float
    min_area: float
    erase: float
    rand_ops: int = 0
    rand_magnitude: float = 9.0
    view: View | None = None
    eval_flip: bool = False
    scale: Scale | None = None
    squeeze: bool = False
    any_values: bool = False

    @staticmethod
    def from_config(config: ConfigDict, spec: ImageSpec) -> "Preprocessing":
        """The pipeline of the config's `data` and `augment` keys, for a complete spec."""
        data = config.data
        view: View | None = None
        if backbones.is_pretrained(config.model.name):
            own_view = backbones.describe_images(config.model.name, spec)["view"]
            size = data.image_size or own_view["size"]
            view = own_view | {
                "size": size,
                "resize": own_view["resize"] * size // own_view["size"],
                "interpolation": data.interpolation or own_view["interpolation"],
            }
            mean = _per_channel("data.mean", data.mean or own_view["mean"], channels=3)
            std = _per_channel("data.std", data.std or own_view["std"], channels=3)
            # Padding would leave a small image small, where a pretrained model expects it to fill the input.
            crop_style = "area"
        else:
            size = input_size(config.model.name, data.image_size or spec["image_size"])
            channels = spec["channels"]
            usual_mean = augment.IMAGENET_MEAN if channels == 3 else _GREY_MEAN
            usual_std = augment.IMAGENET_STD if channels == 3 else _GREY_STD
            mean = _per_channel("data.mean", data.mean or usual_mean, channels)
            std = _per_channel("data.std", data.std or usual_std, channels)
            crop_style = config.augment.crop_style
            if not spec["stored_size"] and (data.keep_aspect or data.interpolation):
                view = View(
                    size=size,
                    resize=round(data.eval_zoom * size),
                    keep_aspect=data.keep_aspect,
                    interpolation=data.interpolation or "bilinear",
                    round_crop=True,
                    mean=list(mean),
                    std=list(std),
                )
        return Preprocessing(
            size=size,
            stored_size=spec["stored_size"],
            mean=mean,
            std=std,
            eval_zoom=data.eval_zoom,
            flip=config.augment.flip,
            crop=config.augment.crop,
            crop_style=crop_style,
            pad_ratio=config.augment.pad_ratio,
            min_area=config.augment.min_area,
            erase=config.augment.erase,
            rand_ops=config.augment.rand_ops,
            rand_magnitude=config.augment.rand_magnitude,
            view=view,
            eval_flip=config.eval.flip,
            scale=_scale(config, spec),
            squeeze=data.photographs or spec.get("squeezes", False),
            any_values=data.any_values,
        )

    def read(self, file: Path, channels: int, *, review: bool = False) -> Tensor:
        """A file's image [channels, H, W]. `review` checks measurements that `data.load` has not seen."""
        if self.scale:
            return self.scale.read(file, review=review, any_values=self.any_values).expand(channels, -1, -1)
        if review and self.squeeze:
            warn_of_squeezing([file])
        return decode_image(file, channels, squeeze=self.squeeze)

    @property
    def padded(self) -> int:
        """The side that a small image is padded to before a random crop."""
        return round(self.pad_ratio * self.size)

    @property
    def eval_size(self) -> int:
        """The side that an image is resized to before its centre crop."""
        if self.view:
            return self.view["resize"]
        return self.size if self.stored_size else round(self.eval_zoom * self.size)

    @property
    def crops_in_step(self) -> bool:
        """Whether training batches arrive at their stored size, for `augment` to crop."""
        if self.view or self.stored_size is None:
            return False
        return self.crop == 0 or self._pads(self.stored_size)

    def _pads(self, shape: Sequence[int]) -> bool:
        return self.crop_style == "pad" and min(shape) < self.padded

    def crop_each(self, images: Iterable[Tensor], keys: Tensor) -> Tensor:
        """Random crops [B, C, S, S] of B uint8 images [C, H, W] of any sizes, each with its key of [B]."""
        area_crops = augment.AreaCrops(keys, self.min_area)
        is_cropped = rng.bernoulli(rng.fold(keys, "crop"), self.crop).tolist()
        crops = []
        for row, image in enumerate(images):  # Only one is in memory at its full size.
            if not is_cropped[row]:
                crops.append(self.centre(image) if self.view else self._squashed(image))
            elif self._pads(image.shape[1:]):
                [shifted] = augment.pad_and_crop(image[None], keys[row, None], self.padded, self.size)
                crops.append(self._squashed(shifted))
            else:
                crops.append(self._squashed(area_crops.crop(row, image)))
        return torch.stack(crops)

    def _squashed(self, image: Tensor) -> Tensor:
        if self.view:
            return backbones.resized(image, self.size, self.size, self.view["interpolation"])
        return resize(image, self.size, self.size)

    def centre(self, image: Tensor) -> Tensor:
        """The centre crop [C, S, S] that evaluation and prediction take of a uint8 image [C, H, W]."""
        if self.view:
            return backbones.evaluation_view(image, self.view)
        start = round((self.eval_size - self.size) / 2)
        window = slice(start, start + self.size)
        return resize(image, self.eval_size, self.eval_size)[:, window, window]

    def augment(self, images: Tensor, keys: Tensor) -> Tensor:
        """The model's training input [B, C, S, S], from a uint8 batch as the source read it and keys [B]."""
        if self.flip or (self.crop and self.crops_in_step):
            images = self._flip_and_shift(images, keys)
        if self.rand_ops:
            images = rand_augment(images, keys, self.rand_ops, self.rand_magnitude)
        images = self.normalize(images)
        return augment.erase(images, keys, self.erase) if self.erase else images

    def _flip_and_shift(self, images: Tensor, keys: Tensor) -> Tensor:
        draws = rng.Draws(keys, ("flip", "crop", "top", "left"))
        if self.flip:
            images = augment.where_rows(draws.bernoulli("flip", self.flip), images.flip(-1), images)
        if self.crop and self.crops_in_step:
            shifted = augment.shifted_crop(images, draws, self.padded, self.size)
            whole = resize(images, self.size, self.size)
            images = augment.where_rows(draws.bernoulli("crop", self.crop), shifted, whole)
        return images

    def normalize(self, images: Tensor) -> Tensor:
        """The model's input, float32 [B, C, S, S], from a uint8 batch [B, C, H, W]."""
        return augment.normalize(resize(images, self.size, self.size), self.mean, self.std)


def _scale(config: ConfigDict, spec: ImageSpec) -> Scale | None:
    """The spec's scale. Of its keys, only `data.no_data` may change after training."""
    data = config.data
    entry = spec.get("measurements")
    scale = Scale(**entry) if entry else None
    if (data.bands or data.range) and "measurements" in spec and not (scale and scale.has_keys(data)):
        raise UserError("The weights were trained with another data.bands or data.range. Leave those out.")
    if scale and config.augment.rand_ops:
        raise UserError("RandAugment rounds and recolours, which ruins measurements. Set augment.rand_ops=0.")
    return scale and dataclasses.replace(scale, no_data=list(data.no_data or scale.no_data))


def _per_channel(key: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    if len(values) == 1:
        return tuple(values) * channels
    if len(values) != channels:
        raise UserError(f"{key} has {len(values)} values, but the images have {channels} channels.")
    return tuple(values)


def as_channels_first(images: np.ndarray) -> Tensor:
    """[B, C, H, W] from stored rows, which lack the channel axis if they are grey."""
    height, width = images.shape[-2:]
    return torch.from_numpy(np.asarray(images)).view(len(images), -1, height, width)
