"""All that is needed to build a pretrained network and to prepare its input, as JSON values."""

from typing import Any, Literal, NotRequired, TypedDict


class View(TypedDict):
    """How a network's makers prepare an image for evaluation.

    Attributes:
        size: The side of the square input, in pixels.
        resize: The side that the image is resized to, before the centre is cut out.
        keep_aspect: Whether that is the shorter side alone. Otherwise the image is squashed to a square.
        interpolation: The name of one of Pillow's filters, such as "bicubic".
        round_crop: Whether half an odd margin is rounded to even, as torchvision does, or else down.
        mean, std: Each channel's, for pixel values in [0, 1].
    """

    size: int
    resize: int
    keep_aspect: bool
    interpolation: str
    round_crop: bool
    mean: list[float]
    std: list[float]


class Description(TypedDict):
    """A pretrained network, without its weights.

    Attributes:
        location: `hf:<repo>`, or an absolute folder.
        revision: The repository's commit. It is empty for a folder.
        architecture: The library's own config.
        width: The length of a pooled feature, or of a token's.
        blocks: The paths of the network's layers or stages, from the input up.
        classifier: The transformers class that pools an image's features, where the plain network does not.
        family: The model type, for the few whose outputs are laid out unusually. Earlier releases saved
            none, and their runs go on reading those outputs as they began.
        map_widths: The channels of each of an image network's feature maps.
        tokenizer: A text network's, as the content of a tokenizer.json.
        padding: Its padding token's id.
    """

    location: str
    revision: str
    library: Literal["transformers", "timm"]
    architecture: dict[str, Any]
    width: int
    blocks: list[str]
    view: NotRequired[View]
    classifier: NotRequired[str]
    family: NotRequired[str]
    map_widths: NotRequired[list[int]]
    tokenizer: NotRequired[str]
    padding: NotRequired[int]
