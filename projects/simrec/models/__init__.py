"""SimREC and MCN, which differ in where the sentence is fused and in their heads."""

from collections.abc import Sequence

from ml_collections import ConfigDict
from torch import Tensor, nn

from core.backbones import Description
from projects.simrec.models.backbones import Backbone
from projects.simrec.models.fusion import Garan, Neck, ProductFusion
from projects.simrec.models.heads import AnchorFreeHead, McnHead, Outputs
from projects.simrec.models.pretrained import PretrainedBackbone, Pyramid
from projects.simrec.models.text_encoder import TextEncoder

__all__ = ["Grounder", "Outputs"]


class Grounder(nn.Module):
    """Images [B, 3, H, W] in 0 … 1, with sides that are multiples of 32, and tokens [B, L] → `Outputs`."""

    def __init__(
        self,
        config: ConfigDict,
        words: int,
        image_network: Description | None = None,
        text_network: Description | None = None,
    ) -> None:
        super().__init__()
        options, sentence, width = config.model, config.text.width, config.model.width
        masks = options.name == "mcn"
        freezing = (options.trained_stages, options.frozen_statistics)
        statistics = (config.data.mean, config.data.std) if config.data.mean else ()
        self.backbone: nn.Module
        self.pyramid: Pyramid | None = None
        if image_network:
            self.backbone = PretrainedBackbone(image_network, *freezing, statistics)
            self.pyramid = Pyramid(image_network["map_widths"], width, options.feature_dropout)
            widths: Sequence[int] = self.pyramid.widths
        else:
            self.backbone = Backbone(
                options.backbone, options.backbone_base, options.backbone_depth, *freezing, statistics
            )
            widths = self.backbone.widths
        self.text = TextEncoder(config.text, words, text_network)
        # MCN fuses the coarsest map alone, and SimREC all three.
        *plain, coarsest = widths
        sizes = [(coarsest, 2 * width)] if masks else [(channels, width) for channels in widths]
        self.fusions = nn.ModuleList(ProductFusion(inputs, sentence, outputs) for inputs, outputs in sizes)
        self.neck = Neck([*plain, 2 * width] if masks else [width] * 3, width, fine=masks)
        garan = (sentence, width, options.garan_heads, options.dropout, options.transposed_garan)
        self.box_garan = Garan(*garan)
        self.mask_garan = Garan(*garan) if masks else None
        self.head = (
            McnHead(width, width // 2, options.anchors, options.dilations)
            if masks
            else AnchorFreeHead(width, width // 2)
        )

    def ground(self, maps: Sequence[Tensor], tokens: Tensor, size: Sequence[int] = ()) -> Outputs:
        """Everything after the backbone, whose `maps` may be shared by several sentences.

        Args:
            size: The images' (height, width), which a pretrained network's maps do not tell.
        """
        if self.pyramid is not None:
            maps = self.pyramid(maps, size)
        sentence, split = self.text(tokens), len(maps) - len(self.fusions)
        fused = [fusion(x, sentence) for fusion, x in zip(self.fusions, maps[split:], strict=True)]
        top, *bottom = self.neck(*maps[:split], *fused)
        coarse, coarse_spread = self.box_garan(top, sentence)
        if self.mask_garan is None:
            return self.head(coarse)
        fine, fine_spread = self.mask_garan(*bottom, sentence)
        return self.head(coarse, fine, coarse_spread, fine_spread)

    def forward(self, images: Tensor, tokens: Tensor) -> Outputs:
        return self.ground(self.backbone(images), tokens, images.shape[2:])
