"""Pretrained networks against their own libraries. Nothing is downloaded unless HUB_MODELS is set."""

import http.server
import json
import os
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from core import backbones, optim
from core.data.augment import normalize
from core.errors import UserError
from tests import tiny_models

transformers = pytest.importorskip("transformers")
needs_the_hub = pytest.mark.skipif(not os.environ.get("HUB_MODELS"), reason="HUB_MODELS=1 allows downloads")


def pictures():
    noise = np.random.default_rng(0)
    small = (noise.integers(256, size=(9, 11, 3), dtype=np.uint8) for _ in range(3))
    sizes = ((301, 240), (250, 333), (20, 20))
    return [Image.fromarray(x).resize(size) for x, size in zip(small, sizes, strict=True)]


def loaded(description, kind=backbones.ImageBackbone):
    holder = nn.ModuleDict({"own": kind(json.loads(json.dumps(description)))}).eval()
    holder.load_state_dict(backbones.pretrained_tensors(description, "own"))
    return holder.own.requires_grad_(False)


def prepared(view):
    images = [torch.from_numpy(np.array(picture)).permute(2, 0, 1) for picture in pictures()]
    crops = torch.stack([backbones.evaluation_view(image, view) for image in images])
    return normalize(crops, view["mean"], view["std"])


def pooled(outputs, name):
    return outputs.last_hidden_state[:, 0] if "vit" in name else outputs.pooler_output.flatten(1)


@pytest.mark.parametrize("name", tiny_models.IMAGE_MODELS)
def test_pixels_features_and_maps_are_the_librarys(tmp_path, name):
    model = tiny_models.write_image_model(tmp_path, name)
    network = model.vision_model if name == "clip" else model.base_model
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pixels = processor(pictures(), return_tensors="pt").pixel_values
    options = {}
    if name == "vit_mae":  # With every patch kept, and in order.
        network.config.mask_ratio = 0.0
        options["noise"] = torch.linspace(0, 1, 16).expand(3, -1)
    expected = network(pixel_values=pixels, output_hidden_states=True, **options)

    description = backbones.describe_images(str(tmp_path))
    backbone = loaded(description)
    images = prepared(description["view"])
    torch.testing.assert_close(images, pixels, atol=1e-5, rtol=0)
    torch.testing.assert_close(backbone(images), pooled(expected, name), atol=1e-4, rtol=0)
    maps = backbone.feature_maps(images)
    assert [x.shape[1] for x in maps] == description["map_widths"]
    if name in ("resnet", "convnext"):
        torch.testing.assert_close(maps, list(expected.hidden_states[2:]), atol=1e-4, rtol=0)
    else:
        torch.testing.assert_close(
            maps[0].flatten(2).mT, expected.last_hidden_state[:, 1:], atol=1e-4, rtol=0
        )
        assert backbone.feature_maps(torch.zeros(1, 3, 47, 64))[0].shape[2:] == (6, 8)


SQUARE = {"height": 32, "width": 32}
SHORTER = {"shortest_edge": 32}


def with_processor(folder, kind, settings):
    tiny_models.write_image_model(folder, "resnet")
    settings = settings | {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {"size": SQUARE, "include_top": True, "resample": 0}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("PoolFormer", {"size": SHORTER, "crop_size": SQUARE, "crop_pct": 0.9}),
        ("Levit", {"size": SHORTER, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": SQUARE, "do_normalize": False}),
    ],
)
def test_settings_that_we_never_read_still_give_the_processors_pixels(tmp_path, kind, settings):
    with_processor(tmp_path, kind, settings)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    expected = processor(pictures(), return_tensors="pt").pixel_values
    view = backbones.describe_images(str(tmp_path))["view"]
    torch.testing.assert_close(prepared(view), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileViT", {"size": SHORTER, "crop_size": SQUARE}),  # BGR.
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"size": {"shortest_edge": 24}, "crop_size": SQUARE}),  # It pads.
        ("Bit", {"size": SHORTER, "do_center_crop": False}),
        ("Perceiver", {"size": SQUARE, "crop_size": {"height": 40, "width": 40}}),  # It crops first.
    ],
)
def test_a_processor_whose_pixels_we_cannot_give_is_refused(tmp_path, kind, settings):
    with_processor(tmp_path, kind, settings)
    with pytest.raises(UserError, match="other pixels than it was trained on"):
        backbones.describe_images(str(tmp_path))


def test_a_description_of_an_earlier_release_pools_as_it_did(tmp_path):
    config = transformers.PvtConfig(image_size=32, depths=[1] * 4)
    model = transformers.PvtModel(config).eval()
    model.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=SQUARE).save_pretrained(tmp_path)
    description = backbones.describe_images(str(tmp_path))
    images = prepared(description["view"])
    tokens = model(images).last_hidden_state
    torch.testing.assert_close(loaded(description)(images), tokens[:, 0])
    del description["family"]
    torch.testing.assert_close(loaded(description)(images), tokens.mean(1))


def test_layer_decay_counts_the_embeddings_and_each_block(tmp_path):
    tiny_models.write_image_model(tmp_path, "dinov2")
    description = backbones.describe_images(str(tmp_path))
    model = nn.ModuleDict({"backbone": backbones.ImageBackbone(description), "head": nn.Linear(2, 2)})
    params = dict(model.named_parameters())
    rates = optim.layer_decay(backbones.layer_groups(description, "backbone", params), 0.5)(params)
    rate_of_part = {"embeddings": 0.125, ".0.": 0.25, ".1.": 0.5, "layernorm": 0.5, "head": 1}
    for name in params:
        assert rates.get(name, 1) == next(rate for part, rate in rate_of_part.items() if part in name)


def test_a_text_encoder_and_its_tokenizer_are_the_librarys(tmp_path):
    model, tokenizer = tiny_models.write_text_model(tmp_path)
    sentences = ["the red squares on the left of a small blue circle", "top zebra"]
    inputs = tokenizer(sentences, padding="max_length", truncation=True, max_length=8, return_tensors="pt")
    description = backbones.describe_text(str(tmp_path))
    tokens = backbones.Tokenizer(description, 8)(sentences)
    assert torch.equal(tokens, inputs.input_ids)
    expected = model.base_model(**inputs).last_hidden_state
    torch.testing.assert_close(
        loaded(description, backbones.TextBackbone)(tokens), expected, atol=1e-4, rtol=0
    )


def test_a_repositorys_own_code_is_never_run(tmp_path):
    tiny_models.write_image_model(tmp_path, "vit")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded(backbones.describe_images(str(tmp_path)))
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "homemade"}))
    with pytest.raises(UserError, match="own code, which is never run"):
        backbones.describe_images(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_lacks_something_says_what(tmp_path):
    from safetensors.torch import load_file, save_file

    with pytest.raises(UserError, match=r"no config\.json"):
        backbones.describe_images(str(tmp_path))
    tiny_models.write_image_model(tmp_path, "dinov2")
    description = backbones.describe_images(str(tmp_path))
    file = tmp_path / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "cls_token" not in name}, file)
    with pytest.raises(UserError, match=r"lack embeddings\.cls_token"):
        backbones.pretrained_tensors(description, "own")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot use"):
        backbones.pretrained_tensors(description, "own")
    file.unlink()
    with pytest.raises(UserError, match="has no weights"):
        backbones.pretrained_tensors(description, "own")
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="size and normalisation are unknown"):
        backbones.describe_images(str(tmp_path))


class Refusals(http.server.BaseHTTPRequestHandler):
    """Answers as the hub does, with the error code that the repository is named for."""

    def do_GET(self):
        code = self.path.split("/")[4]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("GatedRepo", "is gated"),
        ("RepoNotFound", "has no model"),
        ("RevisionNotFound@v9", "no revision 'v9'"),
        ("unreachable", "Cannot fetch hf:own/unreachable"),
    ],
)
def test_the_hubs_refusals_are_explained(tmp_path, monkeypatch, name, message):
    with http.server.HTTPServer(("127.0.0.1", 0), Refusals) as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", name == "unreachable")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(UserError, match=message):
                backbones.describe_images(f"hf:own/{name}")
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_folder_that_timm_saved(tmp_path, name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(model, str(tmp_path), safe_serialization=True)
    assert_as_timms(timm, model, str(tmp_path))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "deit_tiny_distilled_patch16_224"])
def test_timms_head_and_label_names(tmp_path, name):
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, num_classes=3).eval()
    labels = {"label_names": ["ripe", "green", "rotten"]}
    timm.models._hub.save_for_hf(model, str(tmp_path), model_config=labels, safe_serialization=True)
    if "distilled" in name:  # Its features are the mean of two tokens, which have a head each.
        with pytest.raises(UserError, match="not those of a linear layer"):
            backbones.pretrained_classifier(str(tmp_path), "own", "head")
        return
    tensors, spec = backbones.pretrained_classifier(str(tmp_path), "own", "head")
    assert spec["classes"] == labels["label_names"]
    torch.testing.assert_close(tensors["head.weight"], model.get_classifier().weight)


@pytest.mark.parametrize("change", [{"crop_pct": 1.15}, {"crop_mode": "border"}, {"input_size": (3, 64, 48)}])
def test_timms_transforms_that_pad_or_are_not_square_are_refused(tmp_path, change):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", pretrained_cfg_overlay=change)
    timm.models._hub.save_for_hf(model, str(tmp_path), safe_serialization=True)
    with pytest.raises(UserError, match="other pixels than it was trained on"):
        backbones.describe_images(str(tmp_path))


def test_a_timm_name_has_timms_repository_and_keeps_its_own_architecture(tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # As timm's QuickGELU models do, this one shares the repository of a twin with another activation.
    name = "test_resnet.r160_in1k"
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs[name], "hf_hub_id", "other/twin")
    model = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(
        model, str(tmp_path / "twin"), model_args={"act_layer": "gelu"}, safe_serialization=True
    )
    tiny_models.put_in_hub_cache(tmp_path / "hub", "other/twin", "ab" * 20, tmp_path / "twin")
    assert_as_timms(timm, model, f"timm:{name}")
    for unknown in ("test_resnet.no_such_tag", "no_such_net", "legacy_xception.tf_in1k"):
        with pytest.raises(UserError, match="with weights on the hub"):
            backbones.describe_images(f"timm:{unknown}")


def assert_as_timms(timm, model, name):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(torch.stack([transform(x) for x in pictures()]))
    description = backbones.describe_images(name)
    backbone = loaded(description)
    images = prepared(description["view"])
    torch.testing.assert_close(
        backbone(images), model.forward_head(features, pre_logits=True), atol=1e-4, rtol=0
    )
    last = backbone.feature_maps(images)[-1]
    expected = features if features.ndim == 4 else features[:, 1:].mT.reshape(last.shape)
    torch.testing.assert_close(last, expected, atol=1e-4, rtol=0)


@needs_the_hub
def test_a_published_model_of_timms():
    timm = pytest.importorskip("timm")
    assert_as_timms(
        timm, timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), "timm:resnet18.a1_in1k"
    )


@needs_the_hub
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_published_models_of_transformers(name):
    inputs = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(
        pictures(), return_tensors="pt"
    )
    expected = pooled(transformers.AutoModel.from_pretrained(name, use_kernels=False)(**inputs), name)
    description = backbones.describe_images(f"hf:{name}")
    torch.testing.assert_close(
        loaded(description)(prepared(description["view"])), expected, atol=1e-4, rtol=0
    )
