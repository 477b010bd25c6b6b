"""The pretrained image and text networks that a config names."""

from typing import NamedTuple

from ml_collections import ConfigDict

from core import backbones
from core.backbones import Description
from core.tree import Params
from projects.simrec.data.spec import GroundingSpec


class Networks(NamedTuple):
    """The descriptions of a model's pretrained networks.

    Attributes:
        image: That of `model.backbone`, or None if it is one of the project's own.
        text: That of `text.encoder`, or None if the model has word vectors.
        spec: The entries in which a run saves them.
    """

    image: Description | None
    text: Description | None
    spec: GroundingSpec

    @staticmethod
    def from_config(config: ConfigDict, spec: GroundingSpec | None) -> "Networks":
        """Takes each description from the spec if it is there, and otherwise from the hub or a folder."""
        by_name = {}
        image = None
        text = None
        if backbones.is_pretrained(config.model.backbone):
            image = backbones.describe_images(config.model.backbone, spec)
            by_name[config.model.backbone] = image
        if config.text.encoder:
            text = backbones.describe_text(config.text.encoder, spec)
            by_name[config.text.encoder] = text
        return Networks(image, text, {"backbones": by_name} if by_name else {})

    def by_prefix(self) -> dict[str, Description]:
        """Those that there are, by their names in the model."""
        described = {"backbone": self.image, "text.embedding": self.text}
        return {prefix: description for prefix, description in described.items() if description}

    def tensors(self) -> Params:
        """Reads their pretrained weights, under the model's names."""
        tensors: Params = {}
        for prefix, description in self.by_prefix().items():
            tensors |= backbones.pretrained_tensors(description, prefix)
        return tensors
