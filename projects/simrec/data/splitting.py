"""Chooses the splits to train on and to score. The core keeps an image, its copies and its group together."""

import functools
import itertools
from collections.abc import Sequence

from ml_collections import ConfigDict

from core.data import Screen, history, identity
from core.data.sampling import base_rows
from core.data.source import is_scored, random_rows
from core.data.splitting import Holdout, held_out
from core.errors import UserError
from projects.simrec.data.referents import Annotations, Referent, Splits
from projects.simrec.data.sources import Listing

_DEFAULT_HOLDOUT = 0.1


def _images(referents: Sequence[Referent]) -> list[str]:
    return list(dict.fromkeys(referent.image for referent in referents))


def _split_by_image(referents: Sequence[Referent], count: int) -> tuple[list[Referent], list[Referent]]:
    """The referents in `count` images, drawn by their positions and without a seed, and the others."""
    images = _images(referents)
    drawn = set(itertools.compress(images, random_rows(len(images), count, "images")))
    return [x for x in referents if x.image in drawn], [x for x in referents if x.image not in drawn]


def prepared(
    annotations: Annotations, options: ConfigDict, screen: Screen, *, is_training: bool
) -> tuple[Splits, Splits]:
    """All the splits, without leaks and with any hold-out; and what `data.splits` and `data.limit` leave.

    `data.holdout` of the training images become "val", if that is not among the splits to score. If the data
    has nothing to score, 0 stands for a tenth.
    """
    root, past = annotations.root, history.current()
    scored = [name for name in annotations.splits if is_scored(name)]
    for name in options.splits:
        if name not in scored:
            present = ", ".join(scored) or "none"
            raise UserError(f"data.splits: the data has no split {name}. It has {present}.")
    splits = {name: x for name, x in annotations.splits.items() if name in ("train", *scored)}
    if not splits or (is_training and "train" not in splits):
        raise UserError("data.root has no annotations of the train split.")
    wanted = list(options.splits or scored)
    fraction = options.holdout or (0 if scored else _DEFAULT_HOLDOUT)
    if not (scored or is_training):
        files = Listing(root, splits["train"]).inputs()
        if not past.is_training_set(files, functools.partial(identity.of_files, files, options.cache_dir)):
            splits, wanted = {"test": splits["train"]}, ["test"]
    if fraction and "train" in splits and "val" not in wanted:
        wanted.append("val")
        if not annotations.is_manifest:  # A manifest's val is the hold-out.
            splits.pop("val", None)

    holds_out = "val" in wanted and "val" not in splits
    if holds_out and (screen.benchmark or annotations.generated or past.is_legacy):
        past.has_held_out, holds_out = True, False
        count = max(1, round(fraction * len(_images(splits["train"]))))
        splits["val"], splits["train"] = _split_by_image(splits["train"], count)
    if not (is_training or holds_out):
        splits.pop("train", None)
    if not annotations.generated:
        kept = screen.separate(Listing.of_splits(root, splits))
        splits = {name: [splits[name][row] for row in base_rows(source)[1]] for name, source in kept.items()}
    if holds_out:
        train = Listing(root, splits["train"])
        identities = identity.of_files(train.inputs(), options.cache_dir)
        is_held = held_out(Holdout(fraction), len(train), identities, groups=train.groups())
        splits["train"] = list(itertools.compress(train.referents, ~is_held))
        splits["val"] = list(itertools.compress(train.referents, is_held))

    used = {name: splits[name] for name in (["train"] if is_training else []) + wanted}
    if options.limit:
        used = {name: _split_by_image(x, options.limit)[0][: options.limit] for name, x in used.items()}
    return splits, used
