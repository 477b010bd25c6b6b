"""Pretrains, fine-tunes and applies ParallelFormer: `python -m projects.parallelformer.main --help`."""

from core.data import class_folders
from core.launch import Project, launch
from projects.parallelformer import configs, data, task, weights
from projects.parallelformer.clip_files import PACKED_SUFFIXES

_ARCHITECTURE = (
    "mode",
    "width",
    "heads",
    "depth",
    "mlp_ratio",
    "patch_frames",
    "patch_joints",
    "qk_scale",
    "qkv_bias",
)

PROJECT = Project(
    name="parallelformer",
    configs=configs,
    defaults=configs.defaults,
    load_data=data.load,
    build=task.build,
    import_weights=weights.import_weights,
    inherited_keys=tuple(f"model.{key}" for key in _ARCHITECTURE),
    harmless_keys=("data.axes", *class_folders.HARMLESS_KEYS),  # The fingerprint covers what the axes give.
    packed_suffixes=PACKED_SUFFIXES,
)

if __name__ == "__main__":
    launch(PROJECT)
