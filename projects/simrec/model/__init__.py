"""SimREC and MCN, as one module.

SimREC (Luo et al., 2022, arXiv:2204.07913) gives a box, and MCN (Luo et al., 2020, arXiv:2003.08813) a box
and a mask. Both compute:

    images → backbone → three maps ┐
    tokens → text encoder → f ─────┴→ fusions → neck → GARAN → head

SimREC fuses the sentence vector f into all three maps. MCN fuses it into the coarsest alone, and has a second
GARAN on the neck's finest map, for the mask.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from core.backbones import Description
from projects.simrec.model.backbones import Backbone
from projects.simrec.model.fusion import Garan, Neck, ProductFusion
from projects.simrec.model.heads import AnchorFreeHead, McnHead, Outputs
from projects.simrec.model.pretrained import PretrainedBackbone, Pyramid
from projects.simrec.model.text_encoder import TextEncoder
from projects.simrec.options import Architecture, ModelOptions


def _garan(options: ModelOptions, sentence_width: int) -> Garan:
    return Garan(
        sentence_width, options.width, options.garan_heads, options.dropout, options.transposed_garan
    )


class Grounder(nn.Module):
    """Finds the object that a sentence refers to.

    Args:
        config: The architecture.
        words: The number of word vectors.
        image_network: A pretrained network, in place of one of the project's own backbones.
        text_network: A pretrained network, in place of word vectors.
    """

    def __init__(
        self,
        config: Architecture,
        words: int,
        image_network: Description | None = None,
        text_network: Description | None = None,
    ) -> None:
        super().__init__()
        options = config.model
        width = options.width
        sentence_width = config.text.width
        pixel_statistics = (config.data.mean, config.data.std) if config.data.mean else ()

        self.backbone: Backbone | PretrainedBackbone
        self.pyramid: Pyramid | None = None
        if image_network:
            self.backbone = PretrainedBackbone(
                image_network, options.trained_stages, options.frozen_statistics, pixel_statistics
            )
            self.pyramid = Pyramid(image_network["map_widths"], width, options.feature_dropout)
            map_widths: Sequence[int] = self.pyramid.widths
        else:
            self.backbone = Backbone(
                options.backbone,
                options.backbone_base,
                options.backbone_depth,
                options.trained_stages,
                options.frozen_statistics,
                pixel_statistics,
            )
            map_widths = self.backbone.widths
        self.text = TextEncoder(config.text, words, text_network)

        self.mask_garan: Garan | None
        self.head: McnHead | AnchorFreeHead
        if options.name == "mcn":
            fine_width, middle_width, coarse_width = map_widths
            self.fusions = nn.ModuleList([ProductFusion(coarse_width, sentence_width, 2 * width)])
            self.neck = Neck([fine_width, middle_width, 2 * width], width, fine=True)
            self.box_garan = _garan(options, sentence_width)
            self.mask_garan = _garan(options, sentence_width)
            self.head = McnHead(width, width // 2, options.anchors, options.dilations)
        else:
            self.fusions = nn.ModuleList(
                ProductFusion(channels, sentence_width, width) for channels in map_widths
            )
            self.neck = Neck([width, width, width], width, fine=False)
            self.box_garan = _garan(options, sentence_width)
            self.mask_garan = None
            self.head = AnchorFreeHead(width, width // 2)

    def ground(self, maps: Sequence[Tensor], tokens: Tensor, size: Sequence[int] = ()) -> Outputs:
        """Everything after the backbone, so that its maps can be cached, or shared by several sentences.

        Args:
            maps: The backbone's maps, each [B, C, h, w], the finest first.
            tokens: Ids [B, L].
            size: The images' (height, width), which a pretrained network's maps do not tell.
        """
        if self.pyramid is not None:
            maps = self.pyramid(maps, size)
        sentence = self.text(tokens)

        fused = list(maps)
        first_fused_level = len(maps) - len(self.fusions)
        for level, fusion in enumerate(self.fusions, first_fused_level):
            fused[level] = fusion(maps[level], sentence)

        neck_maps = self.neck(*fused)
        coarse, coarse_attention = self.box_garan(neck_maps[0], sentence)
        if self.mask_garan is None:
            return self.head(coarse)
        fine, fine_attention = self.mask_garan(neck_maps[1], sentence)
        return self.head(coarse, fine, coarse_attention, fine_attention)

    def forward(self, images: Tensor, tokens: Tensor) -> Outputs:
        """From images [B, 3, height, width] in 0 … 1, whose sides are multiples of 32, and ids [B, L]."""
        return self.ground(self.backbone(images), tokens, images.shape[2:])
