"""Turns a classifier's logits into the records that --mode=predict prints."""

from collections.abc import Sequence

from torch import Tensor

from core.inference import PredictionRow

_TOP_K = 5


def describe(logits: Tensor, classes: Sequence[str]) -> list[PredictionRow]:
    """A JSON object for each row of logits [B, C].

    It has the likeliest class's "label" and softmax "probability", and a list of the same for the "top5".
    """
    top_indices = logits.argsort(dim=1, descending=True, stable=True)[:, :_TOP_K]
    top_probabilities = logits.softmax(1).gather(1, top_indices)
    records = []
    for indices, probabilities in zip(top_indices.tolist(), top_probabilities.tolist(), strict=True):
        top = [
            {"label": classes[index], "probability": probability}
            for index, probability in zip(indices, probabilities, strict=True)
        ]
        records.append(top[0] | {"top5": top})
    return records


def describe_labels(logits: Tensor, classes: Sequence[str]) -> list[PredictionRow]:
    """A JSON object for each row of a multi-label classifier's logits [B, C].

    It has the "labels" with a sigmoid probability over ½, the likeliest first, and all "probabilities".
    """
    records = []
    for row, probabilities in zip(logits, logits.sigmoid().tolist(), strict=True):
        ranked = row.argsort(descending=True, stable=True)
        labels = [classes[index] for index in ranked[row[ranked] > 0].tolist()]
        records.append({"labels": labels, "probabilities": dict(zip(classes, probabilities, strict=True))})
    return records
