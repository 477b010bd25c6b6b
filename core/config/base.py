"""The keys that every project's config has."""

from typing import Any

from ml_collections import ConfigDict

from core.config.checks import at_least, between, one_of, require

HARMLESS_KEYS = (
    "data.cache_dir",
    "data.root",
    "data.workers",
    "eval.batch_size",
    "eval.every",
    "train.checkpoint_every",
    "train.deterministic",
    "train.keep_checkpoints",
    "train.keep_every",
    "train.keep_freed_memory",
    "train.log_every",
    "train.recompute",
    "train.recompute_blocks",
    "train.stop_at_step",
    "train.timeout_minutes",
)
"""The keys that may change when a run resumes."""


def base_config(**sections: Any) -> ConfigDict:
    """The shared keys, with a project's sections merged in, locked.

    >>> base_config(train={"epochs": 3}, model={"width": 64}).train.epochs
    3
    """
    shared = {
        "seed": 0,
        "data": {
            "root": "",
            "workers": 0,  # Processes that read data, for each training process.
            "cache_dir": "",  # Empty: ~/.cache/purestep.
            "limit": 0,  # At most this many examples in each split; 0 keeps all.
            "skip_corrupt": False,  # Reads every file once before training, and leaves out those that fail.
        },
        "train": {
            "epochs": 1,
            "batch_size": 128,  # Over all processes.
            "accumulate": 1,  # Batches in an update.
            "clip_norm": 0.0,  # 0: no clipping.
            "freeze": (),  # Patterns of parameter names, such as "stem.*".
            "freeze_statistics": False,  # Whether frozen norm layers also keep their running statistics.
            "precision": "auto",
            "sync_bn": False,
            "recompute": False,  # Each core.nn.Block recomputes its activations.
            "recompute_blocks": (),  # Patterns of layer names, such as "layers.*", to recompute instead.
            "compile": False,
            "deterministic": False,  # Otherwise cuDNN autotunes.
            "keep_freed_memory": True,  # On a Linux CPU: faster steps, for some more resident memory.
            "stop_at_step": 0,  # 0: train to the end.
            "log_every": 20,  # Steps.
            "checkpoint_every": 1000,  # Steps, besides each epoch's end; 0: only then.
            "keep_checkpoints": 3,
            "keep_every": 0,  # Epochs between weights that are kept for good; 0: none.
            "timeout_minutes": 30.0,  # How long a process waits for the others.
        },
        "eval": {"batch_size": 256, "every": 1},  # In epochs; 0: only after training.
        "optim": {"lr": 0.1},
        "init": {
            "weights": "",  # A run's folder, a file, or hf:<repo>.
            "strict": True,  # False takes whichever tensors fit.
        },
    }
    return extended(ConfigDict(shared), **sections)


def extended(config: ConfigDict, **sections: Any) -> ConfigDict:
    """Merges in sections that may have new keys, and locks the config."""
    with config.unlocked():
        config.update(sections)
    return config.lock()


def check_shared(config: ConfigDict) -> None:
    """Checks the values of the shared keys."""
    between(config, 0, 2**63 - 1, "seed")
    at_least(config, 0, "data.workers", "data.limit", "eval.every", "optim.lr", "train.clip_norm")
    at_least(config, 0, "train.stop_at_step", "train.checkpoint_every", "train.keep_every")
    at_least(config, 1, "train.epochs", "train.batch_size", "train.accumulate", "eval.batch_size")
    at_least(config, 1, "train.log_every", "train.keep_checkpoints")
    one_of(config, "train.precision", ("auto", "float32", "bfloat16", "float16"))
    require(config, "train.timeout_minutes", config.train.timeout_minutes > 0, "above 0")
    for key in ("train.freeze", "train.recompute_blocks"):
        require(
            config, key, all(isinstance(pattern, str) for pattern in config.get(key, ())), "name patterns"
        )
