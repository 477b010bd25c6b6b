"""From stored images to the model's input: cropping, resizing, augmenting and normalising."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones, rng
from core.backbones import View
from core.data import Spec, augment
from core.data.images import resize
from core.data.randaugment import rand_augment
from core.errors import UserError
from projects.classification.models import input_size


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The pipeline to images of side `size`. The other fields are the config's `data` and `augment` keys.

    Images of one small size are cropped as a batch, inside the step. Any others are cropped one by one
    as they are read, since only then do they stack.

    Attributes:
        stored_size: The (height, width) that all images have, or None for a folder.
        view: Resizing with Pillow, as pretrained models have it, in place of `eval_zoom`.
        eval_flip: The config's `eval.flip`.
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

    @staticmethod
    def from_config(config: ConfigDict, spec: Spec) -> "Preprocessing":
        """The pipeline for a complete spec."""
        channels, options = spec["channels"], config.augment
        usual = (augment.IMAGENET_MEAN, augment.IMAGENET_STD) if channels == 3 else ((0.5,), (0.5,))
        view = None
        if backbones.is_pretrained(config.model.name):
            view = backbones.describe_images(config.model.name, spec)["view"]
            size = config.data.image_size or view["size"]
            view = view | {"size": size, "resize": view["resize"] * size // view["size"]}
            channels, usual = 3, (tuple(view["mean"]), tuple(view["std"]))
        else:
            size = input_size(config.model.name, config.data.image_size or spec["image_size"])
        statistics = []
        for key, default in zip(("data.mean", "data.std"), usual, strict=True):
            values = config[key] or default
            if len(values) not in (1, channels):
                raise UserError(f"{key} has {len(values)} values, but the images have {channels} channels.")
            statistics.append(values * (channels // len(values)))
        if (
            view is None
            and not spec["stored_size"]
            and (config.data.keep_aspect or config.data.interpolation)
        ):
            view = {
                "size": size,
                "resize": round(config.data.eval_zoom * size),
                "keep_aspect": config.data.keep_aspect,
                "interpolation": config.data.interpolation or "bilinear",
                "round_crop": True,
                "mean": list(statistics[0]),
                "std": list(statistics[1]),
            }
        keys = ("flip", "crop", "pad_ratio", "min_area", "erase", "rand_ops", "rand_magnitude")
        return Preprocessing(
            size,
            spec["stored_size"],
            statistics[0],
            statistics[1],
            config.data.eval_zoom,
            # Padding would leave a small image small, where a pretrained model expects it to fill the input.
            crop_style="area" if backbones.is_pretrained(config.model.name) else options.crop_style,
            view=view,
            eval_flip=config.eval.flip,
            **{key: options[key] for key in keys},
        )

    @property
    def padded(self) -> int:
        return round(self.pad_ratio * self.size)

    @property
    def eval_size(self) -> int:
        if self.view:
            return self.view["resize"]
        return self.size if self.stored_size else round(self.eval_zoom * self.size)

    def _pads(self, shape: Sequence[int]) -> bool:
        return self.crop_style == "pad" and min(shape) < self.padded

    @property
    def crops_in_step(self) -> bool:
        if self.view:
            return False
        return self.stored_size is not None and (self.crop == 0 or self._pads(self.stored_size))

    def _cropped(self, keys: Tensor) -> Tensor:
        return rng.bernoulli(rng.fold(keys, "crop"), self.crop)

    def crop_each(self, images: Iterable[Tensor], keys: Tensor) -> Tensor:
        """Random crops [B, C, S, S] of uint8 images [C, H, W] of any sizes, one in memory at a time."""
        draws = augment.AreaCrops(keys, self.min_area)
        crops = []
        for row, (image, cropped) in enumerate(zip(images, self._cropped(keys).tolist(), strict=True)):
            if cropped and self._pads(image.shape[1:]):
                image = augment.pad_and_crop(image[None], keys[row, None], self.padded, self.size)[0]
            elif cropped:
                image = draws.crop(row, image)
            if self.view is None:
                crops.append(resize(image, self.size, self.size))
            elif cropped:
                crops.append(backbones.resized(image, self.size, self.size, self.view["interpolation"]))
            else:
                crops.append(self.centre(image))
        return torch.stack(crops)

    def centre(self, image: Tensor) -> Tensor:
        """The evaluation view [C, S, S] of one uint8 image.

        A folder's image is squashed to a square `eval_zoom` times too large, whose centre is kept. A
        pretrained model has its makers' own rule.
        """
        if self.view:
            return backbones.evaluation_view(image, self.view)
        side = self.eval_size
        start = round((side - self.size) / 2)
        return resize(image, side, side)[:, start : start + self.size, start : start + self.size]

    def augment(self, images: Tensor, keys: Tensor) -> Tensor:
        """The model's training input, from a uint8 batch as the source read it."""
        crops = self.crops_in_step and self.crop
        if self.flip or crops:
            draws = rng.Draws(keys, ("flip", "crop", "top", "left"))
        if self.flip:
            images = augment.where_rows(draws.bernoulli("flip", self.flip), images.flip(-1), images)
        if crops:
            shifted, whole = (
                augment.shifted_crop(images, draws, self.padded, self.size),
                resize(images, self.size, self.size),
            )
            images = augment.where_rows(draws.bernoulli("crop", self.crop), shifted, whole)
        if self.rand_ops:
            images = rand_augment(images, keys, self.rand_ops, self.rand_magnitude)
        images = self.normalize(images)
        return augment.erase(images, keys, self.erase) if self.erase else images

    def normalize(self, images: Tensor) -> Tensor:
        """The model's input, float32 [B, C, S, S], from a uint8 batch."""
        return augment.normalize(resize(images, self.size, self.size), self.mean, self.std)


def as_channels_first(images: np.ndarray) -> Tensor:
    """[B, C, H, W] from stored rows, which lack the channel axis if they are grey."""
    return torch.from_numpy(np.asarray(images)).view(len(images), -1, *images.shape[-2:])
