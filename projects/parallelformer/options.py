"""Turns a config into the plain values and frozen records that the rest of the project takes."""

import dataclasses

from ml_collections import ConfigDict

from projects.parallelformer.data.axes import USUAL_BODIES
from projects.parallelformer.data.conversion import ClipFormat
from projects.parallelformer.data.skeletons import layout_of
from projects.parallelformer.data.source import Cropping
from projects.parallelformer.data.spec import SkeletonSpec
from projects.parallelformer.data.transforms import Augmentation, Preprocessing
from projects.parallelformer.losses import MaskedPrediction
from projects.parallelformer.model import ModelOptions


def clip_format(config: ConfigDict, spec: SkeletonSpec | None = None) -> ClipFormat:
    """How stored clips are read. The spec of trained weights fills in what the config leaves to detection."""
    from_config = ClipFormat(
        skeleton=config.skeleton.name,
        layout=layout_of(config),
        bodies=config.skeleton.bodies,
        drop_bodies=config.skeleton.drop_bodies,
        axes=config.data.axes,
        channels=config.data.channels,
    )
    if spec is None:
        return from_config
    return dataclasses.replace(
        from_config,
        bodies=config.skeleton.bodies or spec.get("bodies", USUAL_BODIES),
        usual_axes=spec.get("axes", ""),
        channels=config.data.channels or spec.get("channels", "xyz"),
        channels_from_weights=not config.data.channels,
        centre_arrays=not spec.get("off_centre", False),
    )


def cropping(config: ConfigDict, spec: SkeletonSpec | None = None) -> Cropping:
    """How clips are brought to `data.frames`."""
    return Cropping(
        frames=config.data.frames,
        least_share=config.augment.least_share,
        least_frames=config.augment.least_frames,
        eval_share=config.data.eval_share,
        confidences=clip_format(config, spec).confidences,
    )


def preprocessing(config: ConfigDict, spec: SkeletonSpec | None = None) -> Preprocessing:
    """How a batch of joints becomes the model's input."""
    augmentation = Augmentation(
        move=config.augment.move,
        flip=config.augment.flip,
        rotate=config.augment.rotate,
        rotate_radians=config.augment.rotate_radians,
        turn_degrees=config.augment.turn_degrees,
    )
    return Preprocessing(
        layout=layout_of(config),
        stream=config.data.stream,
        unit_variance=config.data.unit_variance,
        confidences=clip_format(config, spec).confidences,
        augmentation=augmentation,
    )


def model_options(config: ConfigDict) -> ModelOptions:
    """The architecture. A key that a user's own config adds to the `model` section is left out."""
    values = {field.name: config.model[field.name] for field in dataclasses.fields(ModelOptions)}
    return ModelOptions(**values)


def objective(config: ConfigDict) -> MaskedPrediction:
    """The pretraining loss."""
    return MaskedPrediction(
        patch=(config.model.patch_frames, config.model.patch_joints),
        mask_ratio=config.pretrain.mask_ratio,
        mask_temperature=config.pretrain.mask_temperature,
        motion_stride=config.pretrain.motion_stride,
        standardize_targets=config.pretrain.standardize_targets,
        latent_weight=config.pretrain.latent_weight,
    )


def clip_shape(config: ConfigDict, spec: SkeletonSpec | None = None) -> tuple[int, int, int, int]:
    """The shape of one example: (M, T, V, 3)."""
    return clip_format(config, spec or {}).bodies, config.data.frames, layout_of(config).joints, 3


def grid(config: ConfigDict) -> tuple[int, int]:
    """(T', V'): a body's tokens along time and along joints."""
    steps = config.data.frames // config.model.patch_frames
    joint_groups = layout_of(config).joints // config.model.patch_joints
    return steps, joint_groups
