"""What training scans from the images, and saves with the weights."""

from core.data import Spec


class ImageSpec(Spec, total=False):
    """The core's entries, and these.

    Attributes:
        channels: 1 or 3, or the number of bands of measurements.
        image_size: The side that suits the images, in pixels. `data.image_size` overrides it.
        stored_size: The [height, width] that all images of a standard set have, or None for image files.
        squeezes: Whether measurements are taken as 8-bit pictures, as earlier releases took them.
        decodes_crops: Whether training decodes a file at the scale that its crop needs. A run that began
            with whole images goes on with them.
    """

    channels: int
    image_size: int
    stored_size: list[int] | None
    squeezes: bool
    decodes_crops: bool


def reading_of(spec: ImageSpec | None) -> ImageSpec:
    """The entries that say how some weights read a file. An earlier release saved a spec without them."""
    if not spec:
        return ImageSpec()
    squeezes = spec.get("squeezes", "stored_size" in spec)
    return ImageSpec(squeezes=squeezes, measurements=spec.get("measurements"))
