"""A linear head on a pretrained network of transformers or timm."""

from torch import Tensor, nn

from core.backbones import Description, ImageBackbone


class PretrainedClassifier(nn.Module):
    """Normalised images [B, 3, S, S] → the `backbone`'s pooled features → `logits` [B, classes]."""

    def __init__(self, description: Description, classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.backbone = ImageBackbone(description)
        self.dropout = nn.Dropout(dropout)
        self.logits = nn.Linear(description["width"], classes)
        # Small, so that the first gradients do not undo what the backbone has learned.
        nn.init.normal_(self.logits.weight, std=0.001)
        nn.init.zeros_(self.logits.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.logits(self.dropout(self.backbone(images)))
