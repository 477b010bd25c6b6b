"""Trains and applies SimREC and MCN: `python -m projects.simrec.main --help`."""

from core.data.images import IMAGE_SUFFIXES
from core.launch import Project, launch
from projects.simrec import configs, data, task, weights

PROJECT = Project(
    name="simrec",
    configs=configs,
    defaults=configs.defaults,
    load_data=data.load,
    build=task.build,
    import_weights=weights.import_weights,
    takes_images=True,
    predict_flags={
        "text": "The expression to look for in each image of --input.",
        "pictures": "The folder for pictures of the predictions. By default predictions/; empty for none.",
    },
    inherited_keys=("model.transposed_garan", "model.garan_heads", "text.heads", "data.mean", "data.std"),
    packed_suffixes=IMAGE_SUFFIXES,
)

if __name__ == "__main__":
    launch(PROJECT)
