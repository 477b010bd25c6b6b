"""Builds and loads networks with their makers' libraries. A repository's own code is never run."""

import contextlib
import copy
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from core.backbones.description import Description
from core.backbones.hub import HUB_PREFIX, Snapshot, fetch_weights, library
from core.errors import UserError, abridge

# These take the class token as it is. Their classifiers' files have no weights for the pooling layer.
_WITHOUT_POOLER = ("vit", "deit")
# The classifiers whose output layer reads the plain network's pooled feature, and so can be left out.
_PLAIN_CLASSIFIER = re.compile(
    "(Beit|Bit|ConvNext(V2)?|DeiT|DonutSwin|EfficientNet|FocalNet|Hiera|IJepa|MobileNetV[12]"
    "|MobileViT(V2)?|PvtV2|RegNet|ResNet|Segformer|Swin(v2)?|ViT(MSN)?)ForImageClassification"
)
_UNUSUAL_WIDTH = 1009
_NOT_ARCHITECTURE = ("_name_or_path", "auto_map", "dtype")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its progress bars and its reports of heads that go unused."""
    transformers = library("transformers")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def transformers_config(snapshot: Snapshot, tower: str) -> dict[str, Any]:
    """The whole config or, of a model with two towers such as CLIP, its "vision" or "text" one."""
    folder, settings = snapshot.folder, snapshot.settings
    with quiet_transformers() as transformers:
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            reason = "a newer release may have it"
            if "auto_map" in settings:
                reason = "it needs the repository's own code, which is never run"
            raise UserError(
                f"transformers {transformers.__version__} has no model type {settings.get('model_type')!r}, "
                f"which {folder} is: {reason}."
            )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, f"{tower}_config", None) or config
    if config.model_type == "vit_mae":  # Its encoder hides most patches, even in evaluation mode.
        config.mask_ratio = 0.0
    found = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in found.items() if key not in _NOT_ARCHITECTURE}


def _classifier_name(settings: Mapping[str, Any]) -> str:
    """The class that a config was saved from, if it classifies images."""
    name = (settings.get("architectures") or [""])[0]
    return name if "ForImageClassification" in name and hasattr(library("transformers"), name) else ""


def pooling_classifier(settings: Mapping[str, Any]) -> str:
    """The class that a config was saved from, if it is a classifier with a pooling of its own."""
    name = _classifier_name(settings)
    return "" if _PLAIN_CLASSIFIER.fullmatch(name) else name


def _transformers_constructor(architecture: Mapping[str, Any], classifier: str) -> tuple[Any, Any, dict]:
    """The transformers class of a network, its config, and its other arguments."""
    transformers = library("transformers")
    config = transformers.CONFIG_MAPPING[architecture["model_type"]].from_dict(dict(architecture))
    if classifier:
        return getattr(transformers, classifier), config, {}
    if type(config) not in transformers.MODEL_MAPPING:
        raise UserError(f"transformers has no plain network for the model type {config.model_type!r}.")
    model_class = transformers.MODEL_MAPPING[type(config)]
    skips_pooler = config.model_type in _WITHOUT_POOLER or model_class.main_input_name == "input_ids"
    can_skip = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    options = {"add_pooling_layer": False} if skips_pooler and can_skip else {}
    return model_class, config, options


def build_network(description: Description) -> nn.Module:
    """The library's network, with random weights and no head."""
    architecture = description["architecture"]
    if description["library"] == "timm":
        return _timm_network(architecture["architecture"], **architecture.get("model_args", {}))
    classifier = description.get("classifier", "")
    model_class, config, options = _transformers_constructor(architecture, classifier)
    network = model_class(config, **options)
    return _without_heads(network) if classifier else network


def _timm_network(name: str, **options: Any) -> nn.Module:
    timm = library("timm")
    options["num_classes"] = 0  # Without its head, whatever the saved arguments say.
    network = timm.create_model(name, **options)
    if hasattr(network, "dynamic_img_size"):  # A transformer that can resize its position table.
        options["dynamic_img_size"] = True
        network = timm.create_model(name, **options)
    return network


def _head_names(classifier: Any) -> list[str]:
    """The output layers of a transformers classifier, which are those as wide as its labels are many."""
    config = copy.deepcopy(classifier.config)
    config.num_labels = _UNUSUAL_WIDTH
    with torch.device("meta"):
        layers = type(classifier)(config).named_modules()
    return [name for name, layer in layers if getattr(layer, "out_features", 0) == _UNUSUAL_WIDTH]


class _Slot(nn.Module):
    """[B, D] → [B, count · D], such that the mean over the slots 0 … count − 1 joins their inputs."""

    def __init__(self, index: int, count: int) -> None:
        super().__init__()
        self.index = index
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        return nn.functional.pad(self.count * x, (self.index * width, (self.count - 1 - self.index) * width))


def _without_heads(classifier: nn.Module) -> nn.Module:
    """Makes its "logits" the input of its output layer. A distilled one's two layers have an input each."""
    names = _head_names(classifier)
    is_distilled = type(classifier).__name__.endswith("WithTeacher")
    for index, name in enumerate(names):
        classifier.set_submodule(name, _Slot(index, len(names)) if is_distilled else nn.Identity())
    return classifier


def load_network(description: Description) -> nn.Module:
    """`build_network`'s network, with its pretrained weights."""
    if description["library"] == "timm":
        return _load_timm(description, _timm_network)
    classifier = description.get("classifier", "")
    network = _load_transformers(description, classifier)
    return _without_heads(network) if classifier else network


def load_classifier(description: Description) -> tuple[Any, list[Any]]:
    """The library's whole classifier with its weights, and its output layers, of which there may be none."""
    if description["library"] == "timm":
        network = _load_timm(description, library("timm").create_model)
        heads = network.get_classifier() if network.num_classes else ()
        return network, list(heads) if isinstance(heads, tuple) else [heads]
    classifier = _classifier_name(description["architecture"])
    if not classifier:
        return None, []
    network = _load_transformers(description, classifier)
    return network, [network.get_submodule(name) for name in _head_names(network)]


def _load_timm(description: Description, create: Callable[..., Any]) -> Any:
    folder = fetch_weights(description["location"], description["revision"])
    name = description["architecture"]["architecture"]
    if "." not in name or not description["revision"]:  # Then it came from the folder's config.
        return create(f"local-dir:{folder}", pretrained=True)
    source = f"{description['location'].removeprefix(HUB_PREFIX)}@{description['revision']}"
    return create(name, pretrained=True, pretrained_cfg_overlay={"hf_hub_id": source})


def _load_transformers(description: Description, classifier: str) -> Any:
    folder = fetch_weights(description["location"], description["revision"])
    model_class, config, options = _transformers_constructor(description["architecture"], classifier)
    # Without this, newer releases want the `kernels` package.
    if "use_kernels" in inspect.getsource(model_class.from_pretrained):
        options["use_kernels"] = False
    with quiet_transformers():
        network, report = model_class.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    missing = [key for key in sorted(report["missing_keys"]) if not key.endswith("num_batches_tracked")]
    if missing:
        raise UserError(f"The weights in {folder} lack {abridge(missing)}, which would stay random.")
    return network
