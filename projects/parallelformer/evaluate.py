"""What a trained encoder or classifier computes, how an encoder is scored, and the exported graph."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from core import rng
from core.data import Batch, Data
from core.inference import Runner
from core.task import Export
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.model import Pretrainer

_QUERIES_AT_ONCE = 1024
_VARIANCE_EPS = 1e-6


def output(preprocessing: Preprocessing, model: nn.Module, clips: Tensor) -> Tensor:
    """Centred joints [N, M, T, V, 3] → a classifier's logits [N, classes], or a pretrained model's embedding.

    The embedding [N, D] is the encoder's mean feature over bodies, time and joints.
    """
    inputs = preprocessing(clips)
    if not isinstance(model, Pretrainer):
        return model(inputs)
    bodies = clips.shape[1]
    return model.encoder(inputs).unflatten(0, (-1, bodies)).mean((1, 2, 3))


def evaluate_encoder(
    preprocessing: Preprocessing, runner: Runner, data: Data, split: str
) -> dict[str, float]:
    """Nearest-neighbour accuracy in percent, as "nearest_top1".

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


def export(
    preprocessing: Preprocessing,
    clip_shape: tuple[int, int, int, int],
    eval_share: float,
    classes: Sequence[str] | None,
) -> Export:
    """The graph of `output`, with what its user must know to prepare clips as metadata.

    Args:
        clip_shape: (M, T, V, 3).
        eval_share: The fraction of a recording, from its middle, that evaluation resizes to T frames.
        classes: The classifier's class names; None for a pretrained model.
    """
    metadata: dict[str, object] = {
        "frames": clip_shape[1],
        "centre_joint": preprocessing.layout.centre,
        "eval_share": eval_share,
        "channels": "xyc" if preprocessing.confidences else "xyz",
    }
    if classes is not None:
        metadata["classes"] = classes

    def sample_inputs(key: Tensor, size: int) -> Batch:
        return {"clips": rng.normal(key, (size, *clip_shape))}

    return Export(
        function=functools.partial(output, preprocessing),
        inputs=sample_inputs,
        outputs=["embedding" if classes is None else "logits"],
        metadata=metadata,
    )
