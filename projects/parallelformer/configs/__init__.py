"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core import classify
from core.config import (
    Key,
    at_least,
    base_config,
    between,
    check_shared,
    extended,
    multiple_of,
    one_of,
    require,
)
from core.data import Spec
from core.data.mixing import MIX_MODES
from projects.parallelformer.axes import CHANNELS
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
            "dataset": Key("ntu", "ntu, nw_ucla, utd_mhad or folder."),
            "split": Key("60_xsub", "NTU's benchmark: 60_xsub, 60_xview, 120_xsub or 120_xset."),
            "parts": Key((), "Which lists of a .pkl are read, such as train1,test1. Empty: data.split's."),
            "axes": Key(
                "", "The order of frames T, bodies M, joints V, channels C, such as MTVC. Empty: found."
            ),
            "channels": Key("", "xyz, or xyc for 2-D joints with a confidence. Empty: found."),
            "frames": Key(120, "Every clip is resized to this many frames."),
            "stream": Key("joint", "joint, bone, velocity or bone_velocity."),
            "unit_variance": Key(False, "Scales each clip to a mean square of 1."),
            "eval_share": Key(0.95, "The share of a clip, at its middle, that is evaluated."),
            "holdout": Key(0.0, "The share of the training set that becomes val, if there is none."),
            "synthetic_clips": Key(0, "Without a data.root, generates this many clips."),
        },
        skeleton={
            "name": Key("ntu", "ntu, nw_ucla, utd_mhad, coco17, openpose18, openpose25; or custom."),
            "bodies": Key(2, "The most people in a clip."),
            "parents": Key((), "For custom: each joint's parent, counted from 1."),
            "left": Key((), "For custom: the joints that a flip swaps with skeleton.right."),
            "right": Key((), "For custom: their partners, in the same order."),
            "centre": Key(1, "For custom: the joint whose first position is the origin."),
        },
        augment={
            "least_share": Key(0.5, "The shortest crop in time, as a share of the clip."),
            "least_frames": Key(64, "The shortest crop in time, in frames."),
            "move": Key(0.0, "The probability of a random movement of the whole skeleton."),
            "flip": Key(0.0, "The probability of swapping left and right."),
            "rotate": Key(0.0, "The probability of a small rotation about each axis."),
            "rotate_radians": Key(0.3, "That rotation's largest angle."),
            "turn_degrees": Key(0.0, "Turns every clip about the vertical by up to this, either way."),
            "mixup": Key(0.0, "Mixup's α, of Beta(α, α). 0 is off."),
            "cutmix": Key(0.0, "CutMix's α, of Beta(α, α). 0 is off."),
            "cutmix_range": Key((), "The least and greatest share of a box's side, in place of α."),
            "mix_probability": Key(1.0, "The probability of mixing at all."),
            "switch_probability": Key(0.5, "The probability of CutMix, when both kinds are on."),
            "mix_mode": Key("batch", "What gets a draw of its own: batch, pair or elem."),
        },
        model={
            "mode": Key("coupling", "How attention covers time and joints: coupling or parallel."),
            "width": Key(256, "The width of a token."),
            "heads": Key(8, "Attention heads."),
            "depth": Key(8, "The encoder's blocks."),
            "mlp_ratio": Key(4, "A block's hidden width, over the token's."),
            "patch_frames": Key(4, "Frames in a token."),
            "patch_joints": Key(1, "Joints in a token."),
            "qk_scale": Key(0.0, "Multiplies attention's scores. 0: one over the root of a head's width."),
            "qkv_bias": Key(True, "Whether queries, keys and values have biases."),
            "dropout": Key(
                0.0, "The dropout rate after attention, and in and after the MLP, of every block."
            ),
            "attention_dropout": Key(0.0, "The dropout rate of attention weights."),
            "drop_path": Key(0.0, "The rate of stochastic depth."),
            "predictor_depth": Key(5, "Blocks that predict the teacher's features."),
            "decoder_depth": Key(5, "Blocks that predict the joints' motion."),
            "head_width": Key(2048, "The hidden width of the fine-tuning head."),
            "head_dropout": Key(0.3, "That head's dropout rate."),
            "head_init": Key(0.0, "The deviation of a new head's weights. 0 is PyTorch's default."),
        },
        pretrain={
            "mask_ratio": Key(0.9, "The share of tokens that is hidden."),
            "mask_temperature": Key(0.8, "Lower hides more of what moves most. 0 masks uniformly."),
            "motion_stride": Key(1, "Frames between the two poses whose difference is the motion."),
            "standardize_targets": Key(True, "Gives each token's motion target zero mean and unit variance."),
            "latent_weight": Key(10.0, "The weight of the loss on the teacher's features."),
            "teacher_decay": Key(0.9999, "The decay of the teacher's moving average (EMA)."),
        },
        train={
            "stage": Key("pretrain", "pretrain, finetune; or with the encoder frozen, head_only or probe."),
            "epochs": 400,
            "batch_size": 96,
            "label_smoothing": Key(0.0, "The share of a label that is spread over all classes."),
            "precision": "float32",
        },
        eval={
            "batch_size": 64,
            "every": 20,
        },
        optim={
            "name": Key("adamw", "adamw, or sgd with momentum 0.9."),
            "lr": 1e-3,
            "base_lr": Key(0.0, "If set, the rate is this × batch_size × accumulate / 256."),
            "min_lr": Key(5e-4, "The rate that the cosine ends at."),
            "warmup_epochs": Key(20.0, "Epochs over which the rate rises from 0."),
            "beta2": Key(0.95, "AdamW's β₂."),
            "weight_decay": Key(0.05, "The decay of tensors with two or more axes."),
            "layer_decay": Key(1.0, "Each block's rate is this many times that of the block above."),
        },
    )
    return extended(extended(config, **classify.options()), **changes)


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
        config.data.frames,
        config.augment.least_share,
        config.augment.least_frames,
        config.data.eval_share,
        config.data.channels == "xyc",
    )


def with_channels(config: ConfigDict, spec: Spec | None) -> ConfigDict:
    """A copy in which an empty `data.channels` is that of the spec, if there is one.

    Weights whose spec does not say, as upstream's do not, were trained on xyz.
    """
    settled = config.copy_and_resolve_references()
    if spec is not None:
        settled.data.channels = config.data.channels or spec.get("channels", "xyz")
    return settled


def grid(config: ConfigDict) -> tuple[int, int]:
    """A body's tokens along time and along joints."""
    frames, joints = config.data.frames, layout_of(config).joints
    return frames // config.model.patch_frames, joints // config.model.patch_joints


def check(config: ConfigDict) -> None:
    """Refuses values that make no sense."""
    check_shared(config)
    classify.check_options(config)
    one_of(config, "train.stage", ("pretrain", "finetune", "head_only", "probe"))
    one_of(config, "data.dataset", ("ntu", "nw_ucla", "utd_mhad", "folder"))
    one_of(config, "data.split", ntu.SPLITS)
    one_of(config, "data.channels", ("", *CHANNELS))
    is_order = sorted(config.data.axes) in ([], sorted("TVC"), sorted("TMVC"))
    require(config, "data.axes", is_order, "the letters T, V, C and maybe M, in the arrays' order")
    one_of(config, "data.stream", STREAMS)
    one_of(config, "skeleton.name", [*LAYOUTS, "custom"])
    one_of(config, "augment.mix_mode", MIX_MODES)
    one_of(config, "model.mode", MODES)
    one_of(config, "optim.name", ("adamw", "sgd"))
    between(config, 0, 1, "augment.least_share", "augment.move", "augment.flip", "augment.rotate")
    between(config, 0, 1, "augment.mix_probability", "augment.switch_probability", "augment.cutmix_range")
    between(config, 0, 1, "train.label_smoothing", "pretrain.teacher_decay", "optim.layer_decay")
    between(config, 0, 0.9999, "data.holdout", "model.drop_path", "model.head_dropout", "optim.beta2")
    between(config, 0, 0.99, "model.dropout", "model.attention_dropout")
    at_least(config, 0, "model.qk_scale")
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
