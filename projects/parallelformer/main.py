"""Pretrains, fine-tunes and applies ParallelFormer: `python -m projects.parallelformer.main --help`."""

from core import datasets
from core.launch import Project, launch
from projects.parallelformer import configs, data, task, weights
from projects.parallelformer.data.clip_files import IN_ARCHIVE_SUFFIXES

_SIZE_KEYS = ("model.width", "model.depth", "model.mlp_ratio", "model.patch_frames", "model.patch_joints")
_ATTENTION_KEYS = ("model.mode", "model.heads", "model.qk_scale", "model.qkv_bias")
# If these change the clips or their labels, the data's fingerprint stops the resume.
_READING_KEYS = ("data.axes", "data.first_label", "data.any_geometry", "skeleton.drop_bodies")

PROJECT = Project(
    name="parallelformer",
    configs=configs,
    defaults=configs.defaults,
    load_data=data.load,
    build=task.build,
    import_weights=weights.import_weights,
    inherited_keys=(*_SIZE_KEYS, *_ATTENTION_KEYS),
    harmless_keys=(*_READING_KEYS, "model.confirmed", *datasets.HARMLESS_KEYS),
    packed_suffixes=IN_ARCHIVE_SUFFIXES,
)

if __name__ == "__main__":
    launch(PROJECT)
