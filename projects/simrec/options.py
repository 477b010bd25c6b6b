"""Frozen records of the config's sections, for the models and losses.

Each field has the name and the meaning of its key in `projects.simrec.configs`. So a config, or one of its
sections, may be given wherever the matching record is expected.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from ml_collections import ConfigDict

Record = TypeVar("Record")


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The section `model`."""

    name: str
    backbone: str
    backbone_base: int
    backbone_depth: float
    trained_stages: int
    frozen_statistics: bool
    feature_dropout: float
    width: int
    garan_heads: int
    transposed_garan: bool
    dropout: float
    anchors: Sequence[float]
    dilations: Sequence[int]


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """The keys of the section `text` that shape the text encoder."""

    encoder: str
    encoder_trains: bool
    vectors: str
    freeze_embedding: bool | None
    embedding_size: int
    width: int
    heads: int
    layers: int
    dropout: float


@dataclasses.dataclass(frozen=True)
class PixelOptions:
    """The keys of the section `data` that normalise pixels. Both are empty, or have three numbers."""

    mean: Sequence[float]
    std: Sequence[float]


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """The section `loss`."""

    box: str
    label_smoothing: float
    box_weight: float
    mask_weight: float
    consistency_weight: float


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that a `Grounder` is built from."""

    model: ModelOptions
    text: TextOptions
    data: PixelOptions

    @staticmethod
    def from_config(config: ConfigDict) -> "Architecture":
        return Architecture(
            model=from_section(ModelOptions, config.model),
            text=from_section(TextOptions, config.text),
            data=from_section(PixelOptions, config.data),
        )


def from_section(record_type: type[Record], section: ConfigDict) -> Record:
    """Fills each field of a dataclass from the section's key of the same name."""
    dataclass: Any = record_type
    values = {field.name: section[field.name] for field in dataclasses.fields(dataclass)}
    return record_type(**values)
