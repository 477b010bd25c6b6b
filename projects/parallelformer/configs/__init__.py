"""The named configs, a module each, and the keys that they all have."""

from typing import Any

from ml_collections import ConfigDict

from core import classify
from core.config import Key, base_config, extended, optim_section
from projects.parallelformer.configs._checks import check, check_architecture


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
            "first_label": Key(-1, "The first class's label in a packed file: 0 or 1. −1: 0, with a check."),
            "any_geometry": Key(False, "Takes clips in another unit than the rest, or off the origin."),
            "frames": Key(120, "Every clip is resized to this many frames."),
            "stream": Key("joint", "joint, bone, velocity or bone_velocity."),
            "unit_variance": Key(False, "Scales each clip to a mean square of 1."),
            "eval_share": Key(0.95, "The share of a clip, at its middle, that is evaluated."),
            "holdout": Key(0.0, "The share of the training set that becomes val, if there is none."),
            "synthetic_clips": Key(0, "Without a data.root, generates this many clips."),
        },
        skeleton={
            "name": Key(
                "ntu", "ntu, nw_ucla, utd_mhad, coco17, openpose18, openpose25, mediapipe33; or custom."
            ),
            "bodies": Key(2, "The most people in a clip. 0: as many as the data's arrays have."),
            "drop_bodies": Key(False, "Leaves out any further people, who are otherwise refused."),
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
            "confirmed": Key(False, "mode and heads are those of a checkpoint that does not tell them."),
            "dropout": Key(
                0.0, "The dropout rate after attention, and in and after the MLP, of every block."
            ),
            "attention_dropout": Key(0.0, "The dropout rate of attention weights."),
            "drop_path": Key(0.0, "The rate of stochastic depth."),
            "predictor_depth": Key(5, "Blocks that predict the teacher's features."),
            "decoder_depth": Key(5, "Blocks that predict the joints' motion."),
            "head_width": Key(2048, "The hidden width of the fine-tuning head."),
            "head_dropout": Key(0.3, "That head's dropout rate."),
            "head_init": Key(0.0, "The standard deviation of a new head's weights. 0 is PyTorch's default."),
        },
        pretrain={
            "mask_ratio": Key(0.9, "The share of tokens that is hidden."),
            "mask_temperature": Key(0.8, "Lower hides more of what moves most. 0 masks uniformly."),
            "motion_stride": Key(1, "Frames between the two poses whose difference is the motion."),
            "standardize_targets": Key(True, "Gives each target token zero mean and unit variance."),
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
        optim=optim_section(
            lr=1e-3,
            beta2=0.95,
            weight_decay=0.05,
            decayed="matrices",
            schedule="cosine",
            min_lr=5e-4,
            warmup_epochs=20.0,
        ),
    )
    config = extended(config, **classify.options())
    return extended(config, **changes)


def probing(config: ConfigDict, **changes: Any) -> ConfigDict:
    """Changes a config into upstream's linear probe of the same encoder and data, and returns it."""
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
