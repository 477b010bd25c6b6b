"""Refuses config values that make no sense, before any data is read."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from core import classify
from core.config import at_least, between, check_optim, check_shared, multiple_of, one_of, require
from core.data.mixing import MIX_MODES
from core.errors import UserError
from projects.parallelformer.data.skeletons import LAYOUTS, layout_of
from projects.parallelformer.data.transforms import STREAMS
from projects.parallelformer.model import MODES, visible_steps
from third_party import ntu

# 6 actions by 3 performers, with the 999 replications that NTU's file names have digits for.
_MOST_SYNTHETIC_CLIPS = 17_982
_NEARLY_ONE = 0.9999


def check(config: ConfigDict, spec: Mapping[str, object] | None = None) -> None:
    """Raises a `UserError` that names the first key that is wrong, or does not suit the weights' spec."""
    check_shared(config)
    classify.check_options(config)
    _check_data(config)
    _check_skeleton(config)
    _check_augmentation(config)
    _check_model(config)
    _check_training(config)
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


def _check_data(config: ConfigDict) -> None:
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


def _check_skeleton(config: ConfigDict) -> None:
    one_of(config, "skeleton.name", [*LAYOUTS, "custom"])
    at_least(config, 0, "skeleton.bodies")
    if config.data.dataset in ("nw_ucla", "utd_mhad"):
        one_of(config, "skeleton.name", (config.data.dataset, "custom"))
    if config.skeleton.name == "custom":
        layout = layout_of(config)
        require(config, "skeleton.parents", layout.joints > 0, "each joint's parent, for a custom skeleton")
        between(
            config, 1, layout.joints, "skeleton.parents", "skeleton.left", "skeleton.right", "skeleton.centre"
        )
        require(config, "skeleton.right", len(layout.right) == len(layout.left), "as long as skeleton.left")


def _check_augmentation(config: ConfigDict) -> None:
    one_of(config, "augment.mix_mode", MIX_MODES)
    between(config, 0, 1, "augment.least_share", "augment.move", "augment.flip", "augment.rotate")
    between(config, 0, 1, "augment.mix_probability", "augment.switch_probability", "augment.cutmix_range")
    at_least(config, 0, "augment.rotate_radians", "augment.turn_degrees", "augment.mixup", "augment.cutmix")
    at_least(config, 1, "augment.least_frames")
    sides = config.augment.cutmix_range
    if sides:
        require(config, "augment.cutmix_range", len(sides) == 2 and sides[0] < sides[1], "two rising shares")


def _check_model(config: ConfigDict) -> None:
    one_of(config, "model.mode", MODES)
    between(config, 0, _NEARLY_ONE, "model.drop_path", "model.head_dropout")
    between(config, 0, 0.99, "model.dropout", "model.attention_dropout")
    at_least(config, 0, "model.qk_scale", "model.head_init", "model.predictor_depth", "model.decoder_depth")
    at_least(config, 1, "model.heads", "model.depth", "model.mlp_ratio", "model.head_width")
    at_least(config, 1, "model.patch_frames", "model.patch_joints")
    at_least(config, 2, "model.width")
    multiple_of(config, "model.width", "model.heads")
    multiple_of(config, "data.frames", "model.patch_frames")
    joints = layout_of(config).joints
    require(config, "model.patch_joints", joints % config.model.patch_joints == 0, f"a divisor of {joints}")


def _check_training(config: ConfigDict) -> None:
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
