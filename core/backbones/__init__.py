"""Pretrained networks of the transformers and timm libraries, as parts of a model.

A name is `hf:<repo>[@revision]`, `timm:<name>` or a local folder. `describe_images` and `describe_text`
turn one into a JSON description, which goes into the data's spec under "backbones". Networks are built from
that alone, so a trained run needs neither the hub nor the folder.
"""

from core.backbones.describing import (
    describe_images,
    describe_text,
    pretrained_classifier,
    pretrained_tensors,
)
from core.backbones.description import Description, View
from core.backbones.hub import is_pretrained
from core.backbones.networks import ImageBackbone, TextBackbone, block_patterns, layer_groups
from core.backbones.processors import evaluation_view, resized
from core.backbones.tokenizing import Tokenizer
