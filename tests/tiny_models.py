"""Pretrained models' folders as transformers saves them, with tiny sizes and random weights."""

import json
import shutil

import torch

from core.backbones import is_pretrained
from core.config import apply_override

WORDS = "the a on left right top bottom of red green blue small large circle square triangle".split()
_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_STAGES = {"hidden_sizes": [8, 8, 16, 24], "depths": [1, 1, 1, 1]}
_STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_CROPPING = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}, "resample": 3}
# The class that is saved, with any head; its config; and its image processor's file.
IMAGE_MODELS = {
    "dinov2": (
        "Dinov2Model",
        _TRANSFORMER | {"patch_size": 8, "image_size": 64},
        _CROPPING | {"image_processor_type": "BitImageProcessor"},
    ),
    "vit": (
        "ViTForImageClassification",
        _TRANSFORMER | {"patch_size": 8, "image_size": 32},
        {"image_processor_type": "ViTImageProcessor", "size": 32},
    ),
    "vit_mae": (
        "ViTMAEModel",
        _TRANSFORMER | {"patch_size": 8, "image_size": 32},
        {"image_processor_type": "ViTImageProcessor", "size": 32},
    ),
    "resnet": (
        "ResNetForImageClassification",
        _STAGES | {"embedding_size": 8},
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.875, "resample": 3},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        _STAGES,
        {"image_processor_type": "ConvNextImageProcessor", "size": 64, "crop_pct": 0.9},
    ),
    "clip": (
        "CLIPModel",
        {
            "vision_config": _TRANSFORMER | {"patch_size": 8, "image_size": 32},
            "text_config": _TRANSFORMER | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2},
        },
        _CROPPING | {"image_processor_type": "CLIPImageProcessor"},
    ),
}


def write_image_model(folder, name):
    """Saves one of `IMAGE_MODELS` with its image processor, and returns the library's own module."""
    import transformers

    class_name, config, processor = IMAGE_MODELS[name]
    model_class = getattr(transformers, class_name)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = model_class(model_class.config_class(**config))
        for key, buffer in model.named_buffers():
            if "running" in key:
                buffer.uniform_(0.5, 1.0)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_STATISTICS | processor))
    return model.eval()


def write_text_model(folder):
    """A RoBERTa, whose padding is not token 0, with a WordPiece tokenizer. Returns both."""
    import transformers

    vocabulary = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s"]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(vocabulary)})
    config = transformers.RobertaConfig(**_TRANSFORMER, vocab_size=len(vocabulary), pad_token_id=1)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = transformers.RobertaForMaskedLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def replace_hub_models(config, folder):
    """Changes any pretrained networks that a config names to tiny ones, which are written into `folder`."""
    for key in ("model.name", "model.backbone"):
        if is_pretrained(config.get(key, "")):
            if not (folder / "images").exists():
                write_image_model(folder / "images", "dinov2")
            apply_override(config, key, str(folder / "images"))
    if "text" in config and is_pretrained(config.text.encoder):
        if not (folder / "text").exists():
            write_text_model(folder / "text")
        config.text.encoder = str(folder / "text")
    return config


def put_in_hub_cache(cache, repository, revision, folder):
    """Makes `folder` the main branch of a repository, as far as an offline client can tell."""
    home = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, home / "snapshots" / revision)
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs/main").write_text(revision)
