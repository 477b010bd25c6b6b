"""Chooses the splits to train on and to score. An image's objects always stay together."""

import logging
from collections.abc import Sequence

from core import rng
from core.errors import UserError
from projects.simrec.data.referents import Referent, Splits

_log = logging.getLogger(__name__)
_DEFAULT_HOLDOUT = 0.1


def is_scored(split: str) -> bool:
    """Whether a split is for evaluation: "val", or a name such as "test" or "testA"."""
    return split == "val" or split.startswith("test")


def _images(referents: Sequence[Referent]) -> list[str]:
    return list(dict.fromkeys(referent.image for referent in referents))


def _split_by_image(referents: Sequence[Referent], count: int) -> tuple[list[Referent], list[Referent]]:
    """The referents in `count` random images, and the others. The choice does not depend on a run's seed."""
    images = _images(referents)
    order = rng.permutation(rng.key(0, "images"), len(images)).tolist()
    drawn = {images[index] for index in order[:count]}
    inside = [referent for referent in referents if referent.image in drawn]
    outside = [referent for referent in referents if referent.image not in drawn]
    return inside, outside


def _limited(referents: Sequence[Referent], limit: int) -> list[Referent]:
    drawn, _ = _split_by_image(referents, limit)
    return drawn[:limit]


def choose_splits(
    splits: Splits, *, wanted: Sequence[str], holdout: float, limit: int, is_training: bool
) -> Splits:
    """The splits to score, and "train" if `is_training`.

    Args:
        wanted: The names of the splits to score; empty for all.
        holdout: The fraction of the training images that becomes "val", if that is not among them. If the
            data has nothing to score, 0 stands for a tenth.
        limit: The most referents in a split; 0 for all.
    """
    scored = [name for name in splits if is_scored(name)]
    for name in wanted:
        if name not in scored:
            raise UserError(
                f"data.splits: the data has no split {name}. It has {', '.join(scored) or 'none'}."
            )
    if is_training and "train" not in splits:
        raise UserError("data.root has no annotations of the train split.")
    chosen = {name: splits[name] for name in ("train", *(wanted or scored)) if name in splits}

    if not holdout and not scored:
        holdout = _DEFAULT_HOLDOUT
    if holdout and "train" in chosen and "val" not in chosen:
        held_out_images = max(1, round(holdout * len(_images(chosen["train"]))))
        chosen["val"], chosen["train"] = _split_by_image(chosen["train"], held_out_images)
        if not is_training and not scored:
            _log.warning(
                "Nothing in the data is marked val or test, so only %d of its %d objects are scored: those "
                "that training holds out. To score all of a table, give it a split column that says test.",
                len(chosen["val"]),
                len(splits["train"]),
            )

    if not is_training:
        chosen.pop("train", None)
    if limit:
        chosen = {name: _limited(referents, limit) for name, referents in chosen.items()}
    return chosen
