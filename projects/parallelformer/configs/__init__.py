"""The named configs, a module each, the keys that they all have, and the checks of their values."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from core import classify
from core.config import Key, base_config, check_optim, check_shared, extended, optim_section
from core.config.checks import at_least, between, multiple_of, one_of, require
from core.data.mixing import MIX_MODES
from core.errors import UserError
from projects.parallelformer.data.skeletons import LAYOUTS, layout_of
from projects.parallelformer.data.transforms import STREAMS
from projects.parallelformer.model import MODES, visible_steps
from third_party import ntu

# 6 actions by 3 performers, with the 999 replications that NTU's file names have digits for.
_MOST_SYNTHETIC_CLIPS = 17_982
_NEARLY_ONE = 0.9999


def defaults(**changes: Any) -> ConfigDict:
    """Upstream's coupling pretraining on NTU-60 cross-subject, with changes to its sections."""
    data = {
        "dataset": Key("ntu", "ntu, nw_ucla, utd_mhad or folder."),
        "split": Key("60_xsub", "NTU's benchmark: 60_xsub, 60_xview, 120_xsub or 120_xset."),
        "parts": Key((), "Which lists of a .pkl are read, such as train1,test1. Empty: data.split's."),
        "axes": Key("", "The order of frames T, bodies M, joints V, channels C, such as MTVC. Empty: found."),
        "channels": Key("", "xyz, or xyc for 2-D joints with a confidence. Empty: found."),
        "first_label": Key(-1, "The first class's label in a packed file: 0 or 1. −1: 0, with a check."),
        "any_geometry": Key(False, "Takes clips in another unit than the rest, or off the origin."),
        "frames": Key(120, "Every clip is resized to this many frames."),
        "stream": Key("joint", "joint, bone, velocity or bone_velocity."),
        "unit_variance": Key(False, "Scales each clip to a mean square of 1."),
        "eval_share": Key(0.95, "The share of a clip, at its middle, that is evaluated."),
        "holdout": Key(0.0, "The share of the training set that becomes val, if there is none."),
        "synthetic_clips": Key(0, "Without a data.root, generates this many clips."),
    }
    skeleton = {
        "name": Key("ntu", "ntu, nw_ucla, utd_mhad, coco17, openpose18, openpose25, mediapipe33; or custom."),
        "bodies": Key(2, "The most people in a clip. 0: as many as the data's arrays have."),
        "drop_bodies": Key(False, "Leaves out any further people, who are otherwise refused."),
        "parents": Key((), "For custom: each joint's parent, counted from 1."),
        "left": Key((), "For custom: the joints that a flip swaps with skeleton.right."),
        "right": Key((), "For custom: their partners, in the same order."),
        "centre": Key(1, "For custom: the joint whose first position is the origin."),
    }
    augment = {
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
    }
    model = {
        "mode": Key("coupling", "How attention covers time and joints: coupling or parallel."),
        "width": Key(256, "The width of a token."),
        "heads": Key(8, "Attention heads."),
        "depth": Key(8, "The encoder's blocks."),
        "mlp_ratio": Key(4, "A block's hidden width, over the token's."),
        "patch_frames": Key(4, "Frames in a token."),
        "patch_joints": Key(1, "Joints in a token."),
        "qk_scale": Key(0.0, "Multiplies attention's scores. 0: one over the root of a head's width."),
        "qkv_bias": Key(True, "Whether queries, keys and values have biases."),
        "confirmed": Key(False, "mode and heads are those of a checkpoint that does not tell them."),
        "dropout": Key(0.0, "The dropout rate after attention, and in and after the MLP, of every block."),
        "attention_dropout": Key(0.0, "The dropout rate of attention weights."),
        "drop_path": Key(0.0, "The rate of stochastic depth."),
        "predictor_depth": Key(5, "Blocks that predict the teacher's features."),
        "decoder_depth": Key(5, "Blocks that predict the joints' motion."),
        "head_width": Key(2048, "The hidden width of the fine-tuning head."),
        "head_dropout": Key(0.3, "That head's dropout rate."),
        "head_init": Key(0.0, "The standard deviation of a new head's weights. 0 is PyTorch's default."),
    }
    pretrain = {
        "mask_ratio": Key(0.9, "The share of tokens that is hidden."),
        "mask_temperature": Key(0.8, "Lower hides more of what moves most. 0 masks uniformly."),
        "motion_stride": Key(1, "Frames between the two poses whose difference is the motion."),
        "standardize_targets": Key(True, "Gives each target token zero mean and unit variance."),
        "latent_weight": Key(10.0, "The weight of the loss on the teacher's features."),
        "teacher_decay": Key(0.9999, "The decay of the teacher's moving average (EMA)."),
    }
    train = {
        "stage": Key("pretrain", "pretrain, finetune; or with the encoder frozen, head_only or probe."),
        "epochs": 400,
        "batch_size": 96,
        "label_smoothing": Key(0.0, "The share of a label that is spread over all classes."),
        "precision": "float32",
    }
    schedule = {"schedule": "cosine", "min_lr": 5e-4, "warmup_epochs": 20.0}
    optim = optim_section(lr=1e-3, beta2=0.95, weight_decay=0.05, decayed="matrices", **schedule)
    config = base_config(data=data, skeleton=skeleton, augment=augment, model=model, pretrain=pretrain)
    config = extended(config, train=train, eval={"batch_size": 64, "every": 20}, optim=optim)
    config = extended(config, **classify.options())
    return extended(config, **changes)


def probing(config: ConfigDict, **changes: Any) -> ConfigDict:
    """Changes a config into upstream's linear probe of the same encoder and data, and returns it."""
    train = {"stage": "probe", "epochs": 100, "label_smoothing": 0.0}
    sgd = {"name": "sgd", "weight_decay": 0.0, "layer_decay": 1.0}
    schedule = {"lr": 0.2, "min_lr": 0.0, "warmup_epochs": 0.0}
    extended(config, model={"head_init": 0.01}, train=train, optim=sgd | schedule)
    return extended(config, **changes)


def check(config: ConfigDict, spec: Mapping[str, object] | None = None) -> None:
    """Raises a `UserError` that names the first key that is wrong, or does not suit the weights' spec."""
    check_shared(config)
    classify.check_options(config)

    one_of(config, "data.dataset", ("ntu", "nw_ucla", "utd_mhad", "folder"))
    one_of(config, "data.split", ntu.SPLITS)
    one_of(config, "data.channels", ("", "xyz", "xyc"))
    one_of(config, "data.stream", STREAMS)
    is_axis_order = sorted(config.data.axes) in ([], sorted("TVC"), sorted("TMVC"))
    require(config, "data.axes", is_axis_order, "the letters T, V, C and maybe M, in the arrays' order")
    between(config, -1, 1, "data.first_label")
    between(config, 0, _NEARLY_ONE, "data.holdout")
    between(config, 0.01, 1, "data.eval_share")
    between(config, 0, _MOST_SYNTHETIC_CLIPS, "data.synthetic_clips")
    at_least(config, 2, "data.frames")

    one_of(config, "skeleton.name", [*LAYOUTS, "custom"])
    at_least(config, 0, "skeleton.bodies")
    if config.data.dataset in ("nw_ucla", "utd_mhad"):
        one_of(config, "skeleton.name", (config.data.dataset, "custom"))
    layout = layout_of(config)
    joints = layout.joints
    if config.skeleton.name == "custom":
        require(config, "skeleton.parents", joints > 0, "each joint's parent, for a custom skeleton")
        between(config, 1, joints, "skeleton.parents", "skeleton.left", "skeleton.right", "skeleton.centre")
        require(config, "skeleton.right", len(layout.right) == len(layout.left), "as long as skeleton.left")

    one_of(config, "augment.mix_mode", MIX_MODES)
    between(config, 0, 1, "augment.least_share", "augment.move", "augment.flip", "augment.rotate")
    between(config, 0, 1, "augment.mix_probability", "augment.switch_probability", "augment.cutmix_range")
    at_least(config, 0, "augment.rotate_radians", "augment.turn_degrees", "augment.mixup", "augment.cutmix")
    at_least(config, 1, "augment.least_frames")
    sides = config.augment.cutmix_range
    if sides:
        require(config, "augment.cutmix_range", len(sides) == 2 and sides[0] < sides[1], "two rising shares")

    one_of(config, "model.mode", MODES)
    between(config, 0, _NEARLY_ONE, "model.drop_path", "model.head_dropout")
    between(config, 0, 0.99, "model.dropout", "model.attention_dropout")
    at_least(config, 0, "model.qk_scale", "model.head_init", "model.predictor_depth", "model.decoder_depth")
    at_least(config, 1, "model.heads", "model.depth", "model.mlp_ratio", "model.head_width")
    at_least(config, 1, "model.patch_frames", "model.patch_joints")
    at_least(config, 2, "model.width")
    multiple_of(config, "model.width", "model.heads")
    multiple_of(config, "data.frames", "model.patch_frames")
    require(config, "model.patch_joints", joints % config.model.patch_joints == 0, f"a divisor of {joints}")

    one_of(config, "train.stage", ("pretrain", "finetune", "head_only", "probe"))
    check_optim(config)
    between(config, 0, 1, "train.label_smoothing", "pretrain.teacher_decay")
    at_least(config, 0, "pretrain.mask_temperature", "pretrain.latent_weight")
    if config.train.stage == "pretrain":
        steps = config.data.frames // config.model.patch_frames
        hides_some = 0 < visible_steps(steps, config.pretrain.mask_ratio) < steps
        wanted = f"one that hides some of the {steps} time steps, and not all"
        require(config, "pretrain.mask_ratio", hides_some, wanted)
        between(config, 1, config.data.frames - 1, "pretrain.motion_stride")

    check_architecture(config, spec or {})
    if spec is not None and "stream" in spec:
        is_same = config.data.stream == spec["stream"]
        require(config, "data.stream", is_same, f"{spec['stream']}, which the weights were trained on")


def check_architecture(config: ConfigDict, spec: Mapping[str, object]) -> None:
    """Refuses imported weights that would also load into another architecture, until the user confirms it."""
    if "untold" in spec and not config.model.confirmed:
        raise UserError(
            f"The checkpoint does not tell its {spec['untold']}. Set those, and model.qk_scale, as it was "
            "trained, and then set model.confirmed."
        )
