"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core.config import at_least, base_config, between, check_shared, extended, multiple_of, one_of, require
from core.data.mixing import MIX_MODES
from projects.parallelformer.clips import Cropping
from projects.parallelformer.masking import visible_steps
from projects.parallelformer.model import MODES
from projects.parallelformer.skeletons import LAYOUTS, layout_of
from projects.parallelformer.transforms import STREAMS
from third_party import ntu


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's coupling pretraining on NTU-60 cross-subject, with changes to its sections."""
    config = base_config(
        data={
            "dataset": "ntu",  # Or "nw_ucla", "utd_mhad", "folder".
            "split": "60_xsub",  # NTU's; or "60_xview", "120_xsub", "120_xset".
            "frames": 120,  # Every clip is resized to this many.
            "stream": "joint",  # Or "bone", "velocity", "bone_velocity".
            "unit_variance": False,  # Scales each clip to a mean square of 1.
            "eval_share": 0.95,  # The middle part of a clip that is evaluated.
            "holdout": 0.0,  # The share of the training set that becomes "val", if there is none.
            "synthetic_clips": 0,  # Without a data.root, generates this many.
        },
        skeleton={
            "name": "ntu",  # Or "nw_ucla", "utd_mhad"; or "custom", with the last four keys, counted from 1.
            "bodies": 2,
            "parents": (),
            "left": (),
            "right": (),
            "centre": 1,
        },
        augment={
            "least_share": 0.5,  # The shortest crop in time, as a share and in frames.
            "least_frames": 64,
            "move": 0.0,  # Probabilities, as are flip and rotate.
            "flip": 0.0,
            "rotate": 0.0,
            "rotate_radians": 0.3,
            "turn_degrees": 0.0,  # Turns every clip about the vertical by up to this, either way.
            "mixup": 0.0,  # The α of Beta(α, α); 0 is off.
            "cutmix": 0.0,
            "cutmix_range": (),  # The least and greatest share of a box's side, in place of α.
            "mix_probability": 1.0,
            "switch_probability": 0.5,
            "mix_mode": "batch",
        },
        model={
            "mode": "coupling",  # Or "parallel".
            "width": 256,
            "heads": 8,
            "depth": 8,
            "mlp_ratio": 4,
            "patch_frames": 4,
            "patch_joints": 1,
            "drop_path": 0.0,
            "predictor_depth": 5,
            "decoder_depth": 5,
            "head_width": 2048,
            "head_dropout": 0.3,
            "head_init": 0.0,  # The deviation of a new head's weights; 0 is PyTorch's default.
        },
        pretrain={
            "mask_ratio": 0.9,
            "mask_temperature": 0.8,  # 0 masks uniformly.
            "motion_stride": 1,
            "standardize_targets": True,
            "latent_weight": 10.0,
            "teacher_decay": 0.9999,
        },
        train={
            "stage": "pretrain",  # Or "finetune"; or with the encoder frozen, "head_only" or "probe".
            "epochs": 400,
            "batch_size": 96,
            "label_smoothing": 0.0,
            "precision": "float32",
        },
        eval={"batch_size": 64, "every": 20},
        optim={
            "name": "adamw",
            "lr": 1e-3,
            "base_lr": 0.0,  # If set, the rate is this × batch_size × accumulate / 256 instead.
            "min_lr": 5e-4,
            "warmup_epochs": 20.0,
            "beta2": 0.95,
            "weight_decay": 0.05,
            "layer_decay": 1.0,
        },
    )
    return extended(config, **changes)


def probing(config: ConfigDict, **changes: Any) -> ConfigDict:
    """A config turned to upstream's linear probe of the same encoder and data."""
    extended(
        config,
        model={"head_init": 0.01},
        train={"stage": "probe", "epochs": 100, "label_smoothing": 0.0},
        optim={
            "name": "sgd",
            "lr": 0.2,
            "min_lr": 0.0,
            "warmup_epochs": 0.0,
            "weight_decay": 0.0,
            "layer_decay": 1.0,
        },
    )
    return extended(config, **changes)


def cropping(config: ConfigDict) -> Cropping:
    """How clips are brought to `data.frames`."""
    return Cropping(
        config.data.frames, config.augment.least_share, config.augment.least_frames, config.data.eval_share
    )


def grid(config: ConfigDict) -> tuple[int, int]:
    """A body's tokens along time and along joints."""
    frames, joints = config.data.frames, layout_of(config).joints
    return frames // config.model.patch_frames, joints // config.model.patch_joints


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    one_of(config, "train.stage", ("pretrain", "finetune", "head_only", "probe"))
    one_of(config, "data.dataset", ("ntu", "nw_ucla", "utd_mhad", "folder"))
    one_of(config, "data.split", ntu.SPLITS)
    one_of(config, "data.stream", STREAMS)
    one_of(config, "skeleton.name", [*LAYOUTS, "custom"])
    one_of(config, "augment.mix_mode", MIX_MODES)
    one_of(config, "model.mode", MODES)
    one_of(config, "optim.name", ("adamw", "sgd"))
    between(config, 0, 1, "augment.least_share", "augment.move", "augment.flip", "augment.rotate")
    between(config, 0, 1, "augment.mix_probability", "augment.switch_probability", "augment.cutmix_range")
    between(config, 0, 1, "train.label_smoothing", "pretrain.teacher_decay", "optim.layer_decay")
    between(config, 0, 0.9999, "data.holdout", "model.drop_path", "model.head_dropout", "optim.beta2")
    between(config, 0.01, 1, "data.eval_share")
    between(config, 0, 17_982, "data.synthetic_clips")
    at_least(config, 0, "augment.rotate_radians", "augment.turn_degrees", "augment.mixup", "augment.cutmix")
    at_least(config, 0, "model.head_init", "pretrain.mask_temperature", "pretrain.latent_weight")
    at_least(config, 0, "optim.base_lr", "optim.min_lr", "optim.warmup_epochs", "optim.weight_decay")
    at_least(config, 0, "model.predictor_depth", "model.decoder_depth")
    at_least(
        config, 1, "model.heads", "model.depth", "model.mlp_ratio", "model.patch_frames", "model.patch_joints"
    )
    at_least(config, 1, "model.head_width", "skeleton.bodies", "augment.least_frames")
    at_least(config, 2, "model.width", "data.frames")
    _check_shapes(config)


def _check_shapes(config: ConfigDict) -> None:
    model, layout, sides = config.model, layout_of(config), config.augment.cutmix_range
    if config.skeleton.name == "custom":
        require(config, "skeleton.parents", layout.joints > 0, "each joint's parent, for a custom skeleton")
        between(config, 1, layout.joints, *(f"skeleton.{key}" for key in layout._fields))
        require(config, "skeleton.right", len(layout.right) == len(layout.left), "as long as skeleton.left")
    if config.data.dataset in ("nw_ucla", "utd_mhad"):
        one_of(config, "skeleton.name", (config.data.dataset, "custom"))
    multiple_of(config, "model.width", "model.heads")
    multiple_of(config, "data.frames", "model.patch_frames")
    divides = layout.joints % model.patch_joints == 0
    require(config, "model.patch_joints", divides, f"a divisor of {layout.joints}")
    rising = not sides or (len(sides) == 2 and sides[0] < sides[1])
    require(config, "augment.cutmix_range", rising, "two rising shares")
    if config.train.stage == "pretrain":
        steps = grid(config)[0]
        some = 0 < visible_steps(steps, config.pretrain.mask_ratio) < steps
        require(
            config, "pretrain.mask_ratio", some, f"one that hides some of the {steps} time steps, and not all"
        )
        between(config, 1, config.data.frames - 1, "pretrain.motion_stride")
