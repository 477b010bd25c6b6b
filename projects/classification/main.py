"""Trains and applies image classifiers: `python -m projects.classification.main --help`."""

from core import datasets
from core.data.images import IMAGE_SUFFIXES
from core.launch import Project, launch
from projects.classification import configs, data, task, weights

PROJECT = Project(
    name="classification",
    configs=configs,
    defaults=configs.defaults,
    load_data=data.load,
    build=task.build,
    import_weights=weights.import_weights,
    takes_images=True,
    harmless_keys=("data.download", "data.any_values", *datasets.HARMLESS_KEYS),
    inherited_keys=weights.INHERITED_KEYS,
    backbone_key="model.name",
    packed_suffixes=IMAGE_SUFFIXES,
)

if __name__ == "__main__":
    launch(PROJECT)
