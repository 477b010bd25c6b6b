"""The tensors that a new run starts with: upstream's checkpoints, backbones, and word vectors."""

import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.backbones import Description, pretrained_tensors
from core.errors import UserError, abridge
from core.paths import user_path
from core.storage import Weights, as_state_dict, load_torch
from core.tree import Params
from projects.simrec import configs
from projects.simrec.data.text import GroundingSpec
from projects.simrec.model.backbones import Backbone
from projects.simrec.model.text_encoder import are_vectors_frozen
from third_party import darknet, glove, simrec, timm

_log = logging.getLogger(__name__)

_WORD_VECTORS = "text.embedding.weight"
_STAGE_COUNTS = {"cspdarknet": 10, "darknet53": 14}
_STAGES_0_TO_10 = "backbone.stages.?[.0]*"  # A shell pattern: any one digit and a dot, or "10".


def _from_darknet(path: Path) -> Weights:
    """YOLOv3's weights have the backbone's 58 convolutions, and an ImageNet classifier's the first 52."""
    with torch.device("meta"):
        params = Backbone(configs.defaults(model={"backbone": "darknet53"})).named_parameters("backbone")
    kernels = {name.removesuffix(".conv.weight"): x.shape for name, x in params if x.ndim == 4}
    count = darknet.darknet53_convolutions(path, list(kernels.values()))
    tensors = darknet.read_units(path, dict(list(kernels.items())[:count]))
    covers = _STAGES_0_TO_10 if count < len(kernels) else "backbone.*"
    return Weights(tensors, {"model": {"backbone": "darknet53"}}, covers=covers)


def _from_resnet(resnet: Weights) -> Weights:
    """A `core.nn.ResNet`'s stem becomes stage 0, and its layers the next four. Its classifier is left out."""
    tensors = {}
    for name, tensor in resnet.tensors.items():
        if part := re.match(r"stem|layers\.(\d)", name):
            stage = int(part[1]) + 1 if part[1] else 0
            tensors[f"backbone.stages.{stage}{name[part.end() :]}"] = tensor
        elif not name.startswith("logits."):
            tensors[name] = tensor
    backbone = resnet.config.get("model", {}).get("name", "resnet")
    return Weights(tensors, {"model": {"backbone": backbone}}, covers="backbone.*")


def _from_upstream(tensors: Params) -> Weights:
    backbone = "cspdarknet" if "backbone.stages.9.cv1.conv.weight" in tensors else "darknet53"
    if _WORD_VECTORS not in tensors:
        # This is a detector's file, which goes on past the backbone's stages.
        stages = tuple(f"backbone.stages.{stage}." for stage in range(_STAGE_COUNTS[backbone]))
        own_tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(stages)}
        return Weights(own_tensors, {"model": {"backbone": backbone}}, covers="backbone.*")
    name = "mcn" if "head.aspp.out.weight" in tensors else "simrec"
    model = {"name": name, "backbone": backbone, "transposed_garan": True}
    return Weights(tensors, {"model": model}, GroundingSpec(words=len(tensors[_WORD_VECTORS])))


def import_weights(path: Path) -> Weights:
    """Reads a whole model, a darknet's or ResNet's state dict, or DarkNet53 in Darknet's own format."""
    if path.is_dir():
        files = abridge(sorted(file.name for file in path.glob("*.pth")))
        raise UserError(f"{path} is no run of ours. Give one of its files as init.weights: {files}.")
    if path.suffix == ".weights" or ".conv." in path.name:
        return _from_darknet(path)
    state_dict = as_state_dict(load_torch(path), path)
    if timm.is_resnet(state_dict):
        return _from_resnet(timm.from_resnet(state_dict))
    return _from_upstream(simrec.convert(state_dict))


class InitialWeights:
    """Supplies a task's `initial` and `adapt`, and warns where frozen tensors would be random."""

    def __init__(self, config: ConfigDict, spec: GroundingSpec, networks: Mapping[str, Description]) -> None:
        self.config = config
        self.words = spec["words"]
        self.vocabulary = spec.get("vocabulary", [])
        self.networks = networks
        if not config.init.weights:
            self._warn_of_random_vectors()

    @functools.cached_property
    def word_table(self) -> Tensor:
        """Word vectors [words, D]: those of `text.vectors`, with zeros for missing words; or random ones."""
        shape = (len(self.vocabulary), self.config.text.embedding_size)
        if not self.config.text.vectors:
            return rng.normal(rng.key(self.config.seed, "words"), shape)
        path = user_path(self.config.text.vectors)
        vectors = glove.read_vectors(path, set(self.vocabulary), shape[1])
        _log.info("%s has vectors for %d of %d words.", path, len(vectors), len(self.vocabulary))
        zeros = torch.zeros(shape[1])
        return torch.stack([torch.as_tensor(vectors.get(word, zeros)) for word in self.vocabulary])

    def from_files(self) -> Params:
        """The pretrained networks' weights, and the word vectors of `text.vectors`."""
        tensors = {_WORD_VECTORS: self.word_table} if self.config.text.vectors else {}
        for name, description in self.networks.items():
            tensors |= pretrained_tensors(description, name)
        return tensors

    def _warn_of_random_vectors(self) -> None:
        if self.config.text.freeze_embedding and not (self.config.text.vectors or self.config.text.encoder):
            _log.warning(
                "text.freeze_embedding keeps random word vectors. Give text.vectors, or weights with some."
            )

    def adapt(self, weights: Weights) -> Params:
        """The tensors of `init.weights`, with each word's vector in that word's row of our vocabulary."""
        model, text = self.config.model, self.config.text
        # DarkNet53's ImageNet files end before the three stages that YOLOv3 adds.
        is_darknet53 = weights.config.get("model", {}).get("backbone") == model.backbone == "darknet53"
        lacks_last_stages = is_darknet53 and "backbone.stages.13.conv.weight" not in weights.tensors
        if lacks_last_stages and 0 <= model.trained_stages < 3:
            _log.warning(
                f"The last 3 stages are not in {weights.origin}, and not all of them train, so some stay "
                "random. Set --config.model.trained_stages=3."
            )
        vectors = weights.tensors.get(_WORD_VECTORS)
        if vectors is None:
            self._warn_of_random_vectors()
            return weights.tensors

        their_vocabulary = cast(GroundingSpec, weights.spec).get("vocabulary")
        if not their_vocabulary and len(vectors) != self.words:
            raise UserError(
                f"{weights.origin} has {len(vectors)} word vectors but no words, and this data has "
                f"{self.words}.\n"
                "Load it with its own data first (train.stop_at_step=1, optim.lr=0), and use that run."
            )
        # Upstream's weights have no project, and their vectors are always frozen.
        were_frozen = not weights.project or are_vectors_frozen(weights.config.get("text", {}))
        if were_frozen and text.freeze_embedding is None and not text.vectors:
            _log.warning(
                f"The word vectors of {weights.origin} were frozen, and will train here. "
                "text.freeze_embedding decides that."
            )
        # Vectors of another length are left for the core to report as a mismatch.
        if not their_vocabulary or vectors.shape[1] != text.embedding_size:
            return weights.tensors

        theirs = dict(zip(their_vocabulary, vectors, strict=False))
        new_words = sorted(set(self.vocabulary) - set(theirs))
        if new_words and text.freeze_embedding and not text.vectors:
            _log.warning(
                f"{len(new_words)} words are new to {weights.origin}, and keep random vectors: "
                f"{abridge(new_words)}. text.vectors would supply them."
            )
        table = self.word_table.clone()
        for row, word in enumerate(self.vocabulary):
            table[row] = theirs.get(word, table[row])
        _log.info("Kept the vectors of %d of %d words.", len(table) - len(new_words), len(table))
        return weights.tensors | {_WORD_VECTORS: table}
