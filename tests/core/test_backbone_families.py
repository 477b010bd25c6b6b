"""Every image family of transformers, from a tiny config: equal to the library's own results, or refused."""

import pytest
import torch
from torch import nn

from core import backbones
from core.errors import UserError
from tests.core.test_backbones import loaded

transformers = pytest.importorskip("transformers")
names = pytest.importorskip("transformers.models.auto.modeling_auto")
SIDE = 64
LABELS = ["ripe", "green", "rotten"]
QUICK = {"CLIPForImageClassification", "PvtForImageClassification", "SwiftFormerForImageClassification"}
QUICK |= {"DeiTForImageClassificationWithTeacher", "HieraModel"}
# These take no single RGB image, need another package, or have no plain image network in the library.
REFUSED = set(
    """align altclip blip blip-2 clipseg conditional_detr dab-detr deformable_detr depth_pro detr dinat
    imagegpt llama4 lw_detr_vit mllama perceiver pp_lcnet_v3 pp_lcnet_v4 rf_detr_dinov2 rt_detr_resnet
    shieldgemma2 siglip2 table-transformer timesformer timm_backbone uvdoc_backbone videomae videoprism
    videoprism_vision_model vitpose_backbone vivit""".split()
)
WIDTHS = [8, 16, 32, 64]
TRANSFORMER = {
    "image_size": SIDE,
    "patch_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_key_value_attention_heads": 2,
}
STAGED = {"image_size": SIDE, "depths": [1] * 4, "hidden_sizes": WIDTHS}
SWIN = {"image_size": SIDE, "depths": [1] * 4, "embed_dim": 8, "num_heads": [1] * 4, "window_size": 2}
PYRAMID = STAGED | {"num_attention_heads": [1] * 4}
OWN_SIZES = {
    **dict.fromkeys(("convnext", "convnextv2", "dinov3_convnext", "poolformer", "resnet"), STAGED),
    **dict.fromkeys(("dinat", "donut-swin", "maskformer-swin", "swin", "swinv2"), SWIN),
    **dict.fromkeys(("glpn", "pvt", "pvt_v2", "segformer"), PYRAMID),
    **{name: {} for name in ("mobilevit", "textnet")},
    "bit": STAGED | {"num_groups": 2, "embedding_size": 8},
    "cvt": {"embed_dim": [8, 16, 32], "num_heads": [1] * 3, "depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "focalnet": STAGED | {"embed_dim": 8},
    "hgnet_v2": {"stem_strides": [2, 1, 1, 2, 1], "stage_num_blocks": [1] * 4},
    "hiera": {"image_size": [SIDE, SIDE], "embed_dim": 8, "depths": [1] * 4},
    "levit": {"image_size": SIDE, "depths": [1] * 3},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mobilevitv2": {"width_multiplier": 0.25},
    "perceiver": {"image_size": SIDE, "num_latents": 4, "d_latents": 16, "num_self_attends_per_block": 1},
    "pp_lcnet": {"scale": 0.25},
    "regnet": STAGED | {"groups_width": 8},
    "swiftformer": {"depths": [1] * 4, "embed_dims": WIDTHS},
    "swin2sr": {"embed_dim": 8, "depths": [1], "num_heads": [1]},
    "yolos": TRANSFORMER | {"image_size": [SIDE, SIDE], "num_detection_tokens": 5},
    "depth_pro": {
        f"{part}_model_config": {"model_type": "dinov2"} | TRANSFORMER for part in ("image", "patch")
    },
}


def families():
    """Each classifier, and each family's plain network."""
    classifiers = names.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    others = (
        names.MODEL_FOR_IMAGE_MAPPING_NAMES
        | names.MODEL_FOR_BACKBONE_MAPPING_NAMES
        | names.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES
    )
    for family in sorted({*classifiers, *others} - {"timm_wrapper"}):  # That one is read as timm's.
        classes = classifiers.get(family, ())
        classes = [classes] if isinstance(classes, str) else list(classes)
        for name in (*classes, names.MODEL_MAPPING_NAMES.get(family)):
            if name:
                marks = () if name in QUICK else pytest.mark.thorough
                yield pytest.param(family, name, marks=marks, id=f"{family}-{name}")


def tiny_config(family):
    config_class = transformers.CONFIG_MAPPING[family]
    sizes = OWN_SIZES.get(family)
    if sizes is None:
        sizes = {key: value for key, value in TRANSFORMER.items() if hasattr(config_class(), key)}
    towers = [key for key in ("vision_config", "text_config") if key in config_class.sub_configs]
    if towers:
        sizes = {key: TRANSFORMER | {"vocab_size": 50} for key in towers}
    config = config_class(**sizes)
    config.num_labels = len(LABELS)
    config.id2label = dict(enumerate(LABELS))
    return config


def write_processor(folder):
    transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE}).save_pretrained(folder)


def unsettled(model, images):
    """The model with no layer left an identity, and with statistics that keep its outputs from vanishing."""
    for param in model.parameters():
        param.add_(0.1 * torch.randn_like(param))
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.weight.uniform_(0.5, 1.5)
            layer.momentum = 1.0
            layer.train()
    model(pixel_values=images)
    return model.eval()


def assert_equal(ours, theirs):
    assert theirs.std(0).max() > 1e-4 * theirs.abs().max()  # Or else anything would pass.
    torch.testing.assert_close(ours, theirs, atol=1e-5 * float(theirs.abs().max()), rtol=0)


def plain_feature(family, outputs):
    last = outputs.last_hidden_state
    if family in ("vit", "deit", "vit_mae", "vit_msn", "pvt", "data2vec-vision"):
        return last[:, 0]
    if family == "cvt":
        return outputs.cls_token_value[:, 0]
    if outputs.get("pooler_output") is not None:
        return outputs.pooler_output.flatten(1)
    return last.mean((2, 3) if last.ndim == 4 else 1)


def assert_maps_are_states(family, maps, outputs):
    """Each map is one of the library's states, with its cells in reading order."""
    states = [outputs.get("last_hidden_state"), *outputs.hidden_states]
    if family == "hiera":  # Its plain states are in the order of its mask units.
        states = [x.flatten(1, 2) for x in outputs.reshaped_hidden_states]
    tokens = [x if x.ndim == 3 else x.flatten(2).mT for x in states if x is not None]
    strides = [SIDE // x.shape[2] for x in maps]
    assert strides in ([8, 16, 32], [16], [16, 32], [8, 16]), strides
    for x in maps:
        assert x.shape[2] == x.shape[3]
        cells = x.flatten(2).mT
        count = cells.shape[1]
        patches = [y[:, 1 : 1 + count] if family == "yolos" else y[:, -count:] for y in tokens]
        assert any(y.shape == cells.shape and torch.allclose(y, cells, atol=1e-5) for y in patches)


@pytest.mark.parametrize(("family", "name"), list(families()))
@torch.no_grad()
def test_features_maps_and_logits_are_the_librarys(tmp_path, family, name):
    torch.manual_seed(0)
    write_processor(tmp_path)
    if family in REFUSED or name in ("HGNetV2Backbone", "MetaClip2Model"):
        config = tiny_config(family)
        config.architectures = [name]
        config.save_pretrained(tmp_path)
        with pytest.raises(UserError):
            backbones.describe_images(str(tmp_path))
        return
    images = torch.randn(4, 3, SIDE, SIDE)
    model = getattr(transformers, name)(tiny_config(family)).eval()
    is_classifier = "ForImageClassification" in name
    network = model if is_classifier else getattr(model, "vision_model", model)
    options = {}
    if family == "vit_mae":  # With every patch kept, and in order.
        network.config.mask_ratio = 0.0
        options["noise"] = torch.linspace(0, 1, 16).expand(4, -1)
    if family != "cohere2_vision":
        unsettled(network, images)
    model.save_pretrained(tmp_path)
    description = backbones.describe_images(str(tmp_path))
    if family == "cohere2_vision":  # Its file has the image tower under other names.
        with pytest.raises(UserError, match="would stay random"):
            loaded(description)
        return
    backbone = loaded(description)

    if is_classifier:
        inputs = []
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == len(LABELS):
                layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(1)))
        logits = model(pixel_values=images)[0]
        assert_equal(backbone(images), torch.cat(inputs, 1) if "Teacher" in name else inputs[0])
        tensors, spec = backbones.pretrained_classifier(str(tmp_path), "own", "head")
        assert_equal(backbone(images) @ tensors["head.weight"].T + tensors["head.bias"], logits)
        assert spec["classes"] == LABELS
        network = next((x for x in model.children() if isinstance(x, transformers.PreTrainedModel)), model)
    outputs = network(pixel_values=images, output_hidden_states=True, **options)
    if not is_classifier:
        assert_equal(backbone(images), plain_feature(family, outputs))
    if family in ("maskformer-swin", "swin2sr"):
        with pytest.raises(UserError, match="no feature maps"):
            backbone.feature_maps(images)
        assert description["map_widths"] == []
        return
    maps = backbone.feature_maps(images)
    assert [x.shape[1] for x in maps] == description["map_widths"]
    assert_maps_are_states(family, maps, outputs)
