"""What training scans from the images, and saves with the weights."""

from core.data import Spec


class ImageSpec(Spec, total=False):
    """The core's entries, and these.

    Attributes:
        channels: 1 or 3.
        image_size: The side that suits the images, in pixels. `data.image_size` overrides it.
        stored_size: The [height, width] that all images of a standard set have, or None for image files.
        unsplit: If the training data had no splits, a signature of it: the sizes of its class folders, or a
            hash of its table's file names. Other data without splits is scored whole, as a test set.
        unsplit_sample: Hashes of a few of that data's files, by which it is recognised.
    """

    channels: int
    image_size: int
    stored_size: list[int] | None
    unsplit: list[int] | str
    unsplit_sample: list[str]
