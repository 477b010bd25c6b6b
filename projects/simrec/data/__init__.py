"""Builds the splits, and the spec with its vocabulary."""

import functools
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from core import rng
from core.data import Data, Screen, Source, Spec, open_root
from core.data.folders import FileList
from core.data.images import IMAGE_SUFFIXES, decode_image, image_size
from core.data.packed import is_file
from core.errors import UserError
from projects.simrec import configs, pretrained, text
from projects.simrec.data import doubts, layouts, synthetic, table
from projects.simrec.data.referents import Referent, Splits, read_mask_file
from projects.simrec.data.sources import Objects, Scenes

__all__ = ["default_spec", "load", "scan_vocabulary"]

_log = logging.getLogger(__name__)


def default_spec(config: ConfigDict) -> Spec:
    """About the sizes of RefCOCO. "words" stands in for the "vocabulary" where that is not known."""
    return {"examples": 42_404, "words": 10_000}


def _annotations(config: ConfigDict, screen: Screen) -> tuple[Path, Splits]:
    if config.data.synthetic_scenes and not config.data.root:
        root = synthetic.folder(config)
    elif config.data.dataset == "table":
        has_table = functools.partial(table.tables_in, config)
        root = open_root(config, table.LAYOUT, has_table, in_place=IMAGE_SUFFIXES)
        return root, table.read_table(config, root, screen)
    else:
        root = open_root(config, layouts.RELEASE_LAYOUT, layouts.releases_in, in_place=IMAGE_SUFFIXES)
    layouts.refuse_generalized(config, root)
    return root, layouts.read_release(config, root, screen)


def _checked(config: ConfigDict, root: Path, referents: list[Referent], screen: Screen) -> list[Referent]:
    """The referents whose files can be read, each with its image's size and a box inside that."""
    masks, upright = config.model.name == "mcn", configs.is_upright(config)
    for referent in referents:
        if masks and (
            referent.mask is None or (isinstance(referent.mask, Path) and not is_file(referent.mask))
        ):
            raise UserError(
                f"{referent.origin} has no mask, or its file is missing. Only model.name=simrec does without."
            )
    images = list(dict.fromkeys(referent.image for referent in referents))
    intact = dict(zip(images, screen.files("images", FileList(root, images), decode_image), strict=True))
    size_of = functools.cache(lambda image: image_size(root / image, upright=upright))
    sized = [x if any(x.size) else x._replace(size=size_of(x.image)) for x in referents if intact[x.image]]
    sized = [x.in_pixels(config.data.box_unit).checked() for x in sized]
    files = [x.mask for x in sized if masks and isinstance(x.mask, Path)]
    corrupt = set(itertools.compress(files, ~screen.files("masks", files, read_mask_file)))
    return [x for x in sized if not (isinstance(x.mask, Path) and x.mask in corrupt)]


def _warn_of_other_readings(config: ConfigDict, root: Path, referents: Sequence[Referent]) -> None:
    """A release's format is fixed, but a table's boxes and masks may follow any tool's conventions."""
    if not config.data.box_unit:
        doubts.warn_of_box_unit(referents)
    if config.data.upright is None:
        doubts.warn_of_turned_images(root, referents)
    if config.model.name == "mcn":
        doubts.warn_of_masks_beside_boxes(referents)


def _vocabulary(config: ConfigDict, splits: Splits, words: int | None) -> list[str]:
    everything = (sentence for referents in splits.values() for x in referents for sentence in x.sentences)
    trained = (sentence for x in splits.get("train", ()) for sentence in x.sentences)
    vocabulary = text.build_vocabulary(everything, trained, config.text.min_count)
    if words not in (None, len(vocabulary)):
        raise UserError(
            f"The weights have {words} word vectors but no words, and {config.data.dataset} has "
            f"{len(vocabulary)} words. Upstream's checkpoints fit only the data that they were trained on."
        )
    return vocabulary


def scan_vocabulary(config: ConfigDict, words: int) -> list[str]:
    """The vocabulary of weights that have only `words` vectors, from their training data."""
    if not config.data.root:
        raise UserError(
            "These weights have no vocabulary. Set data.root to the data that they were trained on."
        )
    return _vocabulary(config, _annotations(config, Screen(config))[1], words)


def _by_image(referents: Sequence[Referent], count: int) -> tuple[list[Referent], list[Referent]]:
    """Those of a fixed random `count` of the images, and the rest."""
    images = list(dict.fromkeys(referent.image for referent in referents))
    chosen = {images[place] for place in rng.permutation(rng.key(0, "images"), len(images))[:count].tolist()}
    return [x for x in referents if x.image in chosen], [x for x in referents if x.image not in chosen]


def _chosen(config: ConfigDict, splits: Splits, training: bool) -> Splits:
    """The splits that the config asks for, with any validation images held out of "train"."""
    valid = [name for name in splits if name == "val" or name.startswith("test")]
    if unknown := [name for name in config.data.splits if name not in valid]:
        raise UserError(
            f"data.splits: {config.data.dataset} has no split {unknown[0]}. "
            f"It has {', '.join(valid) or 'none'}."
        )
    chosen = {name: splits[name] for name in ("train", *(config.data.splits or valid)) if name in splits}
    if training and "train" not in chosen:
        raise UserError(f"{config.data.root} has no annotations of the train split.")
    if "train" in chosen and "val" not in chosen and (fraction := config.data.holdout or 0.1 * (not valid)):
        images = len({referent.image for referent in chosen["train"]})
        chosen["val"], chosen["train"] = _by_image(chosen["train"], max(1, round(fraction * images)))
        if not (training or valid):
            _log.warning(
                "Nothing in the data is marked val or test, so only %d of its %d objects are scored: those "
                "that training holds out. To score all of a table, give it a split column that says test.",
                len(chosen["val"]),
                len(splits["train"]),
            )
    if limit := config.data.limit:
        chosen = {name: _by_image(referents, limit)[0][:limit] for name, referents in chosen.items()}
    return {name: referents for name, referents in chosen.items() if training or name != "train"}


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring them."""
    configs.check(config)
    screen = Screen(config)
    root, annotated = _annotations(config, screen)
    found = pretrained.spec_entries(config, spec)
    if not config.text.encoder:
        known = spec or {}
        found["vocabulary"] = known.get("vocabulary") or _vocabulary(config, annotated, known.get("words"))
    tokenizer = text.tokenizer_for(config, found)
    splits: dict[str, Source] = {}
    used: list[Referent] = []
    unscored = [name for name in annotated if name not in ("train", "val") and not name.startswith("test")]
    screen.pass_over(
        "objects of splits with other names", (x.origin for name in unscored for x in annotated[name])
    )
    for name, referents in _chosen(config, annotated, training=spec is None).items():
        kind = Objects if name == "train" else Scenes
        checked = _checked(config, root, referents, screen)
        splits[name] = kind(config, root, checked, tokenizer)
        used += checked
    if config.data.dataset == "table":
        _warn_of_other_readings(config, root, used)
    too_long = (x.origin for x in used if any(map(tokenizer.cuts, x.sentences)))
    screen.pass_over("expressions' last words", too_long, "text.max_tokens says how many are read.")
    sizes = {"examples": len(splits["train"])} if "train" in splits else {}
    generator = root.name if config.data.synthetic_scenes and not config.data.root else ""
    return screen.data(splits, found | {"words": tokenizer.size} | sizes, generator)
