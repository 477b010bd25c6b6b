"""What a run saves about its data, so that evaluation and prediction treat new clips the same way."""

from core.data import Spec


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
