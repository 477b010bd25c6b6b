"""What a run saves about its data, so that new clips are read alike, and what the published sets have."""

from ml_collections import ConfigDict

from core.data import Spec
from third_party import kinect_sets

KINECT_CLASSES = {"nw_ucla": tuple(kinect_sets.UCLA_ACTIONS.values()), "utd_mhad": kinect_sets.UTD_ACTIONS}
_KINECT_TRAINING_CLIPS = {"nw_ucla": 1_020, "utd_mhad": 431}
_NTU_TRAINING_CLIPS = {"60_xsub": 40_091, "60_xview": 37_646, "120_xsub": 63_026, "120_xset": 54_468}


class SkeletonSpec(Spec, total=False):
    """The core's spec, and how the clips were read. Imported weights lack most of these.

    Attributes:
        channels: "xyz", or "xyc" for 2-D joints with a confidence. Absent means "xyz".
        axes: The axis order of the data set's arrays, such as "MTVC", or "" if they had no single one.
        bodies: The number of body slots, M.
        off_centre: The data set's arrays were not centred, and were used as stored.
        pose_size: The median size of a person, in the data's own unit.
        stream: The input stream of an imported checkpoint. A run of ours has it in its config.
        untold: The keys of the architecture that an imported checkpoint does not tell.
        protocol: That of the NTU benchmark whose labels were trained on, such as "xsub".
    """

    channels: str
    axes: str
    bodies: int
    off_centre: bool
    pose_size: float
    stream: str
    untold: str
    protocol: str


def action_codes(count: int) -> list[str]:
    """NTU's names for its first classes: A001 and so on."""
    return [f"A{action:03d}" for action in range(1, count + 1)]


def default_spec(config: ConfigDict) -> SkeletonSpec:
    """The size and the classes of the full published data set, for building a task without data."""
    dataset = config.data.dataset
    if dataset in KINECT_CLASSES:
        return {"examples": _KINECT_TRAINING_CLIPS[dataset], "classes": list(KINECT_CLASSES[dataset])}
    action_count, _, _ = config.data.split.partition("_")
    return {"examples": _NTU_TRAINING_CLIPS[config.data.split], "classes": action_codes(int(action_count))}
