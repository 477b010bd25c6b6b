"""From stored images to the model's input: cropping, resizing, augmenting and normalising."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones, rng
from core.backbones import View
from core.data import augment
from core.data.images import decode_crop, decode_image, image_size, resize
from core.data.measurements import Scale, warn_of_squeezing
from core.data.randaugment import rand_augment
from core.errors import UserError
from projects.classification.data.spec import ImageSpec
from projects.classification.model import input_size

_GREY_MEAN = (0.5,)
_GREY_STD = (0.5,)


class Preprocessing:
    """The input pipeline, for training and for evaluation.

    Images of one small size are cropped as a batch, inside the step. Any others are cropped one by one
    as they are read, since only then do they stack. Measurements are float32 wherever photographs are
    uint8, with the same levels for black and white.

    Attributes:
        size: S, the side of the model's square input in pixels.
        padded: The side that a small image is padded to before a random crop.
        eval_size: The side that an image is resized to before its centre crop.
        stored_size: The (height, width) that all images have, or None for image files.
        view: Resizing with Pillow, as pretrained models have it, or None to resize as OpenCV does.
        mean, std: Each channel's, for pixel values in [0, 1].
        scale: That of measurements, or None for photographs.
        squeeze: Whether measurements among photographs are taken as pictures, and not refused.
        options: The config's `augment` section.
        crops_in_step: Whether training batches arrive at their stored size, for `augment` to crop.
    """

    def __init__(self, config: ConfigDict, spec: ImageSpec) -> None:
        data = config.data
        self.channels = spec["channels"]
        self.stored_size = spec["stored_size"]
        self.scale = _scale(config, spec)
        self.squeeze = data.photographs or spec.get("squeezes", False)
        self.decodes_crops = spec.get("decodes_crops", False)
        self.any_values = data.any_values
        self.eval_flip = config.eval.flip
        # Plain attributes, which torch.compile can read inside the step.
        self.options = types.SimpleNamespace(**config.augment)
        self.view: View | None = None
        if backbones.is_pretrained(config.model.name):
            own_view = backbones.describe_images(config.model.name, spec)["view"]
            self.size = data.image_size or own_view["size"]
            self.view = own_view | {
                "size": self.size,
                "resize": own_view["resize"] * self.size // own_view["size"],
                "interpolation": data.interpolation or own_view["interpolation"],
            }
            self.mean = _per_channel("data.mean", data.mean or own_view["mean"], channels=3)
            self.std = _per_channel("data.std", data.std or own_view["std"], channels=3)
            # Padding would leave a small image small, where a pretrained model expects it to fill the input.
            self.options.crop_style = "area"
        else:
            self.size = input_size(config.model.name, data.image_size or spec["image_size"])
            usual_mean = augment.IMAGENET_MEAN if self.channels == 3 else _GREY_MEAN
            usual_std = augment.IMAGENET_STD if self.channels == 3 else _GREY_STD
            self.mean = _per_channel("data.mean", data.mean or usual_mean, self.channels)
            self.std = _per_channel("data.std", data.std or usual_std, self.channels)
            if not self.stored_size and (data.keep_aspect or data.interpolation):
                self.view = View(
                    size=self.size,
                    resize=round(data.eval_zoom * self.size),
                    keep_aspect=data.keep_aspect,
                    interpolation=data.interpolation or "bilinear",
                    round_crop=True,
                    mean=list(self.mean),
                    std=list(self.std),
                )
        self.padded = round(self.options.pad_ratio * self.size)
        self.crops_in_step = False
        if self.view:
            self.eval_size = self.view["resize"]
        elif self.stored_size:
            self.eval_size = self.size
            self.crops_in_step = self.options.crop == 0 or self._pads(self.stored_size)
        else:
            self.eval_size = round(data.eval_zoom * self.size)

    def read(self, file: Path, *, review: bool = False) -> Tensor:
        """A file's image [C, H, W]. `review` checks measurements that `data.load` has not seen."""
        if self.scale:
            image = self.scale.read(file, review=review, any_values=self.any_values)
            return image.expand(self.channels, -1, -1)
        if review and self.squeeze:
            warn_of_squeezing([file])
        return decode_image(file, self.channels, squeeze=self.squeeze)

    def _pads(self, shape: Sequence[int]) -> bool:
        return self.options.crop_style == "pad" and min(shape) < self.padded

    def crop_each(self, images: Iterable[Tensor | Path], keys: Tensor) -> Tensor:
        """Random crops [B, C, S, S] of B files or uint8 images [C, H, W], each with its key of [B]."""
        area_crops = augment.AreaCrops(keys, self.options.min_area)
        is_cropped = rng.bernoulli(rng.fold(keys, "crop"), self.options.crop).tolist()
        crops = []
        for row, given in enumerate(images):  # Only one is in memory at its full size.
            area_box = functools.partial(area_crops.box, row)
            if isinstance(given, Path) and self._decodes_crop(given):
                crops.append(self._decode_crop(given, area_box if is_cropped[row] else self._centre_box))
                continue
            image = self.read(given) if isinstance(given, Path) else given
            if not is_cropped[row]:
                crops.append(self.centre(image) if self.view else self._squashed(image))
            elif self._pads(image.shape[1:]):
                [shifted] = augment.pad_and_crop(image[None], keys[row, None], self.padded, self.size)
                crops.append(self._squashed(shifted))
            else:
                crops.append(self._squashed(area_box(*image.shape[1:]).of(image)))
        return torch.stack(crops)

    def _decodes_crop(self, file: Path) -> bool:
        """Without random crops, training sees exactly the pixels that evaluation does."""
        if not (self.decodes_crops and self.options.crop) or self.scale:
            return False
        return self.options.crop_style == "area" or not self._pads(image_size(file))

    def _decode_crop(self, file: Path, choose: Callable[[int, int], augment.Box]) -> Tensor:
        interpolation = self.view["interpolation"] if self.view else "bilinear"
        return decode_crop(
            file, self.channels, choose, self.size, interpolation=interpolation, squeeze=self.squeeze
        )

    def _centre_box(self, height: int, width: int) -> augment.Box:
        """What training takes of an image that it does not crop at random."""
        sides = [min(height, width)] * 2 if self.view and self.view["keep_aspect"] else [height, width]
        share = self.size / self.eval_size if self.view else 1
        return augment.Box.central(height, width, *(max(1, round(share * side)) for side in sides))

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
        if self.options.flip or (self.options.crop and self.crops_in_step):
            images = self._flip_and_shift(images, keys)
        if self.options.rand_ops:
            images = rand_augment(images, keys, self.options.rand_ops, self.options.rand_magnitude)
        images = self.normalize(images)
        return augment.erase(images, keys, self.options.erase) if self.options.erase else images

    def _flip_and_shift(self, images: Tensor, keys: Tensor) -> Tensor:
        draws = rng.Draws(keys, ("flip", "crop", "top", "left"))
        if self.options.flip:
            images = augment.where_rows(draws.bernoulli("flip", self.options.flip), images.flip(-1), images)
        if self.options.crop and self.crops_in_step:
            shifted = augment.shifted_crop(images, draws, self.padded, self.size)
            whole = resize(images, self.size, self.size)
            images = augment.where_rows(draws.bernoulli("crop", self.options.crop), shifted, whole)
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
