"""The face model: an IResNet that embeds a face, and a margin head that is only used in training."""

from ml_collections import ConfigDict
from torch import Tensor, nn

from core.data import Batch
from projects.invreg.model.head import MarginHead
from projects.invreg.model.iresnet import IResNet

PIXEL_MIDPOINT = 127.5


def normalize(pixels: Tensor) -> Tensor:
    """Maps values of 0 … 255 to the backbone's −1 … 1."""
    return pixels / PIXEL_MIDPOINT - 1


class FaceModel(nn.Module):
    """The `backbone`, and the `head` over so many identities. With 0, as for a lone backbone, it has none."""

    def __init__(self, config: ConfigDict, identities: int) -> None:
        super().__init__()
        self.backbone = IResNet(image_size=config.data.image_size, **config.model)
        if identities:
            self.head = MarginHead(config.model.embedding_size, identities, config.head)

    def embed(self, batch: Batch) -> Tensor:
        """Raw embeddings [B, D] of a batch's uint8 "image" [B, 3, S, S]."""
        return self.backbone(normalize(batch["image"]))
