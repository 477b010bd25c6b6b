"""Trains and applies face recognition with InvReg: `python -m projects.invreg.main --help`."""

from core import datasets
from core.data.images import IMAGE_SUFFIXES
from core.launch import Project, launch
from projects.invreg import configs, data, task, weights

PROJECT = Project(
    name="invreg",
    configs=configs,
    defaults=configs.defaults,
    load_data=data.load,
    build=task.build,
    import_weights=weights.import_weights,
    takes_images=True,
    # The detector's file may move. The data's fingerprint has its content.
    harmless_keys=("head.sharded", "data.detector", *datasets.HARMLESS_KEYS),
    predict_flags={
        "pairs": "A .bin or .txt file of pairs to score. --input may name its images' folder.",
        "gallery": "A folder of enrolled people, <person>/*.jpg or <person>.jpg, to name each face after.",
        "threshold": "The least cosine at which --gallery names a face, if not the run's score_threshold.",
    },
    packed_suffixes=IMAGE_SUFFIXES,
)

if __name__ == "__main__":
    launch(PROJECT)
