"""The config's sections as frozen records, which is all that the code below the builders sees.

`configs.defaults` has the help text of each field.
"""

import dataclasses
from typing import Any, Self

from ml_collections import ConfigDict

PROBE_METRICS = ("top1", "balanced_top1", "macro_f1")


def _fields_of(record: Any, section: ConfigDict) -> dict[str, Any]:
    """The section's value for each field of a dataclass."""
    return {field.name: section[field.name] for field in dataclasses.fields(record)}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The `model` section."""

    width: int
    heads: int
    layers: int
    cross_layers: int
    cross_heads: int
    mlp_ratio: int
    groups: int
    group_size: int
    patch_width: int
    centring: str
    image_patch: int
    attention_dropout: float
    dropout: float
    drop_path: float
    taps: tuple[int, ...]
    part_widths: tuple[int, int, int]
    part_dropout: float

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(**_fields_of(cls, config.model))


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The strengths in the `augment` section."""

    scale: tuple[float, float]
    rotation: float
    shift: float
    noise: float
    thinning: float
    color_jitter: float
    flip: float

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(**_fields_of(cls, config.augment))


@dataclasses.dataclass(frozen=True)
class Objective:
    """The `loss` section, which pretraining uses."""

    mode: str
    temperature: float
    cross_weight: float
    gather: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(**_fields_of(cls, config.loss))


@dataclasses.dataclass(frozen=True)
class ProbeOptions:
    """How a pretrained encoder is scored: the `eval` section, and two keys that every classifier has.

    Attributes:
        best: The metric that picks the SVM's C and the best epoch.
        balanced: Whether the SVM weighs each class by the inverse of its size.
    """

    points: int
    svm_c: tuple[float, ...]
    episodes: int
    ways: tuple[int, ...]
    shots: tuple[int, ...]
    queries: int
    few_shot_points: int
    best: str
    balanced: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        return cls(
            points=config.eval.points,
            svm_c=config.eval.svm_c,
            episodes=config.eval.episodes,
            ways=config.eval.ways,
            shots=config.eval.shots,
            queries=config.eval.queries,
            few_shot_points=config.eval.few_shot_points,
            best=config.eval.best or "top1",
            balanced=config.train.balance == "weights",
        )


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How files become clouds: mostly the `data` section.

    Attributes:
        has_normals: Whether channels 3 to 5 are read, and are a unit normal.
        eval_points: The number of points that evaluation and prediction take.
        with_labels: Whether the run uses the classes.
        with_images: Whether the run uses renderings.
        is_augmented: Whether training augments clouds, which moves them into the unit sphere.
    """

    channels: int
    has_normals: bool
    stored_points: int
    eval_points: int
    normalize: bool
    normalize_hdf5: bool
    cache_dir: str
    is_pretraining: bool
    with_labels: bool
    with_images: bool
    is_augmented: bool

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        is_pretraining = config.train.stage == "pretrain"
        return cls(
            channels=config.data.channels,
            has_normals=has_normals(config),
            stored_points=config.data.stored_points,
            eval_points=config.eval.points,
            normalize=config.data.normalize,
            normalize_hdf5=config.data.normalize_hdf5,
            cache_dir=config.data.cache_dir,
            is_pretraining=is_pretraining,
            with_labels=not is_pretraining or config.data.probe == "own",
            with_images=is_pretraining and config.loss.mode != "imc-only",
            is_augmented=is_pretraining or config.augment.in_finetuning,
        )


def has_normals(config: ConfigDict) -> bool:
    """Whether each point has a normal after its x, y and z."""
    return config.data.normals and config.data.channels >= 6
