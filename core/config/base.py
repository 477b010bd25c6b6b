"""The keys that every project's config has."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from core.config.checks import at_least, between, one_of, require
from core.config.keys import Key, add_meanings, separate
from core.config.links import Config

HARMLESS_KEYS = (
    "data.cache_dir",
    "data.root",
    "data.workers",
    "eval.batch_size",
    "eval.every",
    "eval.every_steps",
    "eval.keep_outputs",
    "log.layers",
    "log.wait_seconds",
    "log.writers",
    "train.checkpoint_every",
    "train.deterministic",
    "train.keep_checkpoints",
    "train.keep_every",
    "train.keep_freed_memory",
    "train.log_every",
    "train.recompute",
    "train.recompute_blocks",
    "train.shard_optimizer",
    "train.shard_parameters",
    "train.stop_at_step",
    "train.timeout_minutes",
)
"""The keys that may change when a run resumes."""


def base_config(**sections: Any) -> ConfigDict:
    """The shared keys, with a project's sections merged in, locked.

    >>> base_config(train={"epochs": 3}, model={"width": 64}).train.epochs
    3
    """
    shared: dict[str, Any] = {
        "seed": Key(0, "The root of all randomness: initial weights, data order and augmentation."),
        "data": {
            "root": Key("", "The data's folder or archive."),
            "workers": Key(0, "Processes that read data, for each training process."),
            "cache_dir": Key("", "Where converted data is kept. Empty: ~/.cache/purestep."),
            "limit": Key(0, "At most this many examples in each split, for debugging. 0 keeps all."),
            "skip_corrupt": Key(False, "Reads every file before training, and leaves out those that fail."),
            "overlap": Key("none", "What may be both trained on and scored: none, groups, or any example."),
        },
        "train": {
            "epochs": Key(1, "Passes over the training set, unless train.steps is set."),
            "steps": Key(0, "The run's length in updates. Schedules in epochs stretch to it. 0: off."),
            "patience": Key(0, "Ends after so many evaluations without a better validation score. 0: off."),
            "batch_size": Key(128, "Examples in a batch, over all processes."),
            "accumulate": Key(1, "Batches in an update."),
            "clip_norm": Key(0.0, "The largest L2 norm of the gradient. 0: no clipping."),
            "freeze": Key((), "Patterns of the parameters that do not train, such as stem.*."),
            "freeze_statistics": Key(False, "Frozen norm layers also keep their running statistics."),
            "precision": Key("auto", "float32, bfloat16, float16, or auto: half precision on a GPU only."),
            "tf32": Key(
                placeholder(bool), "TF32 for a GPU's float32. Unset: convolutions, but not products."
            ),
            "sync_bn": Key(False, "Batch norm takes its statistics over all processes."),
            "shard_optimizer": Key(False, "Divides the optimiser's state and update among the processes."),
            "shard_parameters": Key(
                False, "Divides the weights too, and gathers each only while it is used."
            ),
            "recompute": Key(False, "Each core.nn.Block recomputes its activations, to save memory."),
            "recompute_blocks": Key((), "Patterns of the layers to recompute instead, such as layers.*."),
            "compile": Key(False, "Compiles the step with torch.compile."),
            "deterministic": Key(False, "Takes only deterministic GPU kernels. Otherwise cuDNN autotunes."),
            "keep_freed_memory": Key(True, "On a Linux CPU: faster steps, for some more resident memory."),
            "stop_at_step": Key(0, "Stops there, unfinished and with the same schedules. 0: never."),
            "log_every": Key(20, "Steps between rows of metrics."),
            "checkpoint_every": Key(1000, "Steps between checkpoints, besides epochs' ends. 0: only then."),
            "keep_checkpoints": Key(3, "How many of the newest checkpoints stay."),
            "keep_every": Key(0, "Epochs between weights that are kept for good. 0: none."),
            "timeout_minutes": Key(30.0, "How long a process waits for the others."),
        },
        "eval": {
            "batch_size": Key(256, "Examples in a batch of evaluation or prediction."),
            "every": Key(1, "Epochs between evaluations. 0: only after training."),
            "keep_outputs": Key(False, "Saves each evaluation's pictures and tables, in outputs/step-<N>/."),
            "every_steps": Key(0, "Steps between further evaluations. 0: off."),
        },
        "optim": {"lr": Key(0.1, "The learning rate, before its schedule.")},
        "init": {
            "weights": Key("", "Weights to start from or to apply: a run's folder, a file, or hf:<repo>."),
            "strict": Key(True, "Refuses weights that do not fit. False takes whichever tensors do."),
        },
        "log": {
            "writers": Key(("tensorboard",), "Where metrics go besides metrics.jsonl; also wandb, mlflow."),
            "layers": Key(False, "Also logs each layer's gradient norm, weight norm and update ratio."),
            "wait_seconds": Key(30.0, "How long a run that has ended waits for a tracker to catch up."),
        },
    }
    return extended(extended(Config(), **shared), **sections)


def extended(config: ConfigDict, **sections: Any) -> ConfigDict:
    """Merges in sections that may have new keys, and locks the config. A value may be a `Key`."""
    values, meanings = separate(sections)
    with config.unlocked():
        config.update(values)
    add_meanings(config, meanings)
    return config.lock()


def check_shared(config: ConfigDict) -> None:
    """Checks the values of the shared keys."""
    between(config, 0, 2**63 - 1, "seed")
    at_least(config, 0, "data.workers", "data.limit", "eval.every", "optim.lr", "train.clip_norm")
    at_least(config, 0, "train.stop_at_step", "train.checkpoint_every", "train.keep_every")
    at_least(config, 1, "train.epochs", "train.batch_size", "train.accumulate", "eval.batch_size")
    at_least(config, 1, "train.log_every", "train.keep_checkpoints")
    at_least(config, 0, "train.steps", "train.patience", "eval.every_steps")
    between(config, 0, 86_400, "log.wait_seconds")
    one_of(config, "data.overlap", ("none", "groups", "any"))
    one_of(config, "train.precision", ("auto", "float32", "bfloat16", "float16"))
    require(config, "train.timeout_minutes", config.train.timeout_minutes > 0, "above 0")
    for key in ("train.freeze", "train.recompute_blocks"):
        are_texts = all(isinstance(pattern, str) for pattern in config.get(key, ()))
        require(config, key, are_texts, "name patterns")
