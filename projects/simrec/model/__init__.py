"""SimREC and MCN, as one module.

SimREC (Luo et al., 2022, arXiv:2204.07913) gives a box, and MCN (Luo et al., 2020, arXiv:2003.08813) a box
and a mask. Both compute:

    images → backbone → three maps ┐
    tokens → text encoder → f ─────┴→ fusions → neck → GARAN → head

SimREC fuses the sentence vector f into all three maps. MCN fuses it into the coarsest alone, and has a second
GARAN on the neck's finest map, for the mask.
"""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict
from torch import Tensor, nn

from core.backbones import Description
from projects.simrec.model.backbones import Backbone
from projects.simrec.model.fusion import Garan, Neck, ProductFusion
from projects.simrec.model.heads import AnchorFreeHead, McnHead, Outputs
from projects.simrec.model.pretrained import IMAGE_NETWORK, TEXT_NETWORK, PretrainedBackbone, Pyramid
from projects.simrec.model.text_encoder import TextEncoder


class Grounder(nn.Module):
    """Finds the object that a sentence refers to.

    Args:
        words: The number of word vectors.
        networks: Any pretrained networks, as `describe_networks` gives them.
    """

    def __init__(self, config: ConfigDict, words: int, networks: Mapping[str, Description]) -> None:
        super().__init__()
        options = config.model
        width = options.width
        is_mcn = options.name == "mcn"
        self._canvas_size = (config.data.image_size, config.data.image_size)

        self.backbone: Backbone | PretrainedBackbone
        self.pyramid: Pyramid | None = None
        if image_network := networks.get(IMAGE_NETWORK):
            self.backbone = PretrainedBackbone(config, image_network)
            self.pyramid = Pyramid(image_network["map_widths"], width, options.feature_dropout)
            map_widths: Sequence[int] = self.pyramid.widths
        else:
            self.backbone = Backbone(config)
            map_widths = self.backbone.widths
        self.text = TextEncoder(config.text, words, networks.get(TEXT_NETWORK))

        if is_mcn:
            self.fusions = nn.ModuleList([ProductFusion(map_widths[2], config.text.width, 2 * width)])
            self.neck = Neck([*map_widths[:2], 2 * width], width, fine=True)
        else:
            self.fusions = nn.ModuleList(ProductFusion(x, config.text.width, width) for x in map_widths)
            self.neck = Neck([width, width, width], width, fine=False)
        garan = (config.text.width, width, options.garan_heads, options.dropout, options.transposed_garan)
        self.box_garan = Garan(*garan)
        self.mask_garan = Garan(*garan) if is_mcn else None
        anchors, dilations = options.anchors, options.dilations
        self.head = McnHead(width, anchors, dilations) if is_mcn else AnchorFreeHead(width, width // 2)

    def ground(self, maps: Sequence[Tensor], tokens: Tensor, size: Sequence[int] = ()) -> Outputs:
        """Everything after the backbone, so that its maps can be cached, or shared by several sentences.

        Args:
            maps: The backbone's maps, each [B, C, h, w], the finest first.
            tokens: Ids [B, L].
            size: The images' (height, width), which a pretrained network's maps do not tell. By default
                it is that of `data.image_size`.
        """
        if self.pyramid is not None:
            maps = self.pyramid(maps, size or self._canvas_size)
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
