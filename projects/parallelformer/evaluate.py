"""Monitors pretraining by nearest neighbours, and draws its masks. `core.classify` scores a classifier."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from core import rng
from core.data import Batch, Data, Source, name_of
from core.inference import Runner
from core.reporting import Html, Tile, gallery
from projects.parallelformer.data.pictures import strip
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.losses import MaskedPrediction, hidden_mask
from projects.parallelformer.predict import output

_QUERIES_AT_ONCE = 1024
_VARIANCE_EPS = 1e-6
_MASKED_EXAMPLES = 3
_FRAMES_PER_MASKED_EXAMPLE = 10


def nearest_top1(preprocessing: Preprocessing, runner: Runner, data: Data, split: str) -> dict[str, float]:
    """Nearest-neighbour accuracy, in percent.

    Each clip gets the label of the nearest labelled training clip, by the cosine of standardised embeddings.
    """

    def embed(model: nn.Module, batch: Batch) -> Batch:
        return {"embedding": output(preprocessing, model, batch["clip"]), "label": batch["label"]}

    neighbours = runner.collect(embed, data.splits["neighbours"], everywhere=False)
    queries = runner.collect(embed, data.splits[split], everywhere=False)
    if not neighbours:  # Only rank 0 has them.
        return {}
    variance, mean = torch.var_mean(neighbours["embedding"], 0, correction=0)

    def unit_vectors(embeddings: Tensor) -> Tensor:
        return nn.functional.normalize((embeddings - mean) / (variance + _VARIANCE_EPS).sqrt())

    candidates = unit_vectors(neighbours["embedding"])
    chunks = unit_vectors(queries["embedding"]).split(_QUERIES_AT_ONCE)
    nearest = torch.cat([(chunk @ candidates.T).argmax(1) for chunk in chunks])
    correct = neighbours["label"][nearest] == queries["label"]
    return {"nearest_top1": 100 * float(correct.double().mean()), "count": len(correct)}


def masked_examples(preprocessing: Preprocessing, objective: MaskedPrediction, source: Source) -> Html:
    """A gallery of a few evenly spaced clips, each with a mask that pretraining could draw for it."""
    patch_frames, patch_joints = objective.patch
    tiles = []
    for index in range(0, len(source), math.ceil(len(source) / _MASKED_EXAMPLES)):
        clips = source.read(np.array([index]), None)["clip"]
        steps = clips.shape[2] // patch_frames
        visible = objective.sample_visible(preprocessing(clips), rng.key(index)[None])
        hidden = hidden_mask(visible, steps)
        hidden_joints = hidden.repeat_interleave(patch_frames, 1).repeat_interleave(patch_joints, 2)
        pixels = strip(preprocessing, clips[0], min(_FRAMES_PER_MASKED_EXAMPLE, steps), hidden_joints)
        tiles.append(Tile(pixels, name_of(source, index)))
    return gallery("Training clips, with the masked joints in orange", tiles)
