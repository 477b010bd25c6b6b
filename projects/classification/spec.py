"""What training scans from the images, and saves with the weights."""

from core.data import Spec


class ImageSpec(Spec, total=False):
    """The core's entries, and these.

    Attributes:
        channels: 1 or 3.
        image_size: The side that suits the images, in pixels. `data.image_size` overrides it.
        stored_size: The [height, width] that all images of a standard set have, or None for image files.
    """

    channels: int
    image_size: int
    stored_size: list[int] | None
