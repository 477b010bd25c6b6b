"""Pretrains, fine-tunes and applies ViPFormer: `python -m projects.vipformer.main --help`."""

from core import datasets
from core.launch import Project, launch
from projects.vipformer import configs, data, task, weights
from projects.vipformer.data.formats import SHAPE_SUFFIXES

PROJECT = Project(
    name="vipformer",
    configs=configs,
    defaults=configs.defaults,
    load_data=data.load,
    build=task.build,
    import_weights=weights.import_weights,
    inherited_keys=(
        "model.width",
        "model.heads",
        "model.layers",
        "model.mlp_ratio",
        "model.groups",
        "model.group_size",
        "model.patch_width",
        "model.centring",
        "model.cross_layers",
        "model.cross_heads",
        "data.channels",
        "data.normals",
    ),
    predict_flags={
        "category": "Part segmentation: the shapes' category. By default the name of each one's folder.",
        "pictures": "Part segmentation: the pictures' folder. By default predictions/; none if empty.",
    },
    harmless_keys=datasets.HARMLESS_KEYS,
    packed_suffixes=SHAPE_SUFFIXES,
)

if __name__ == "__main__":
    launch(PROJECT)
