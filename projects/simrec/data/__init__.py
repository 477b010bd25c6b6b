"""Loads the splits that a config names, and the spec with their vocabulary.

`layouts` reads the annotations as `Referent`s, `splitting` chooses among their splits, `checking` makes sure
that the files and boxes fit, `doubts` warns of other readings, and `sources` turns them into batches.
"""

from ml_collections import ConfigDict

from core.data import Data, Screen, Source
from core.errors import UserError
from projects.simrec import configs, text
from projects.simrec.data import doubts
from projects.simrec.data.checking import checked_referents
from projects.simrec.data.layouts import is_synthetic, read_annotations
from projects.simrec.data.referents import Annotations, Referent, Splits
from projects.simrec.data.sources import Objects, Scenes, SourceOptions
from projects.simrec.data.splitting import choose_splits, is_scored
from projects.simrec.pretrained import Networks
from projects.simrec.spec import GroundingSpec

__all__ = ["default_spec", "load", "scan_vocabulary"]


def default_spec(config: ConfigDict) -> GroundingSpec:
    """About the sizes of RefCOCO, for building a task without data."""
    return {"examples": 42_404, "words": 10_000}


def _sentences(referents: list[Referent]) -> list[str]:
    return [sentence for referent in referents for sentence in referent.sentences]


def _vocabulary(splits: Splits, min_count: int, expected_size: int | None) -> list[str]:
    """The words of all splits, in upstream's order. Weights that store no words give the `expected_size`."""
    sentences = [sentence for referents in splits.values() for sentence in _sentences(referents)]
    vocabulary = text.build_vocabulary(sentences, _sentences(splits.get("train", [])), min_count)
    if expected_size is not None and expected_size != len(vocabulary):
        raise UserError(
            f"The weights have {expected_size} word vectors but no words, and this data has "
            f"{len(vocabulary)} words. Upstream's checkpoints fit only the data that they were trained on."
        )
    return vocabulary


def scan_vocabulary(config: ConfigDict, words: int) -> list[str]:
    """The vocabulary of weights that have `words` vectors but store no words, from their training data."""
    if not config.data.root:
        raise UserError(
            "These weights have no vocabulary. Set data.root to the data that they were trained on."
        )
    return _vocabulary(read_annotations(config).splits, config.text.min_count, words)


def _text_spec(config: ConfigDict, splits: Splits, saved: GroundingSpec) -> GroundingSpec:
    """The pretrained networks and the vocabulary: those that were `saved` with some weights, or new ones."""
    spec = Networks.from_config(config, saved).spec
    if config.text.encoder:
        return spec
    vocabulary = saved.get("vocabulary") or _vocabulary(splits, config.text.min_count, saved.get("words"))
    return spec | {"vocabulary": vocabulary}


def _warn_of_other_readings(config: ConfigDict, annotations: Annotations, referents: list[Referent]) -> None:
    """Each warning is left out if its key has been set."""
    if annotations.is_coco_format:
        return
    if not config.data.box_unit:
        doubts.warn_of_box_unit(referents)
    if config.model.name == "mcn":
        doubts.warn_of_masks_beside_boxes(referents)
    if config.data.dataset == "table":
        doubts.warn_of_several_targets(referents)
        doubts.warn_of_other_proportions(annotations.root, referents, configs.is_upright(config))
        if config.data.upright is None:
            doubts.warn_of_turned_images(annotations.root, referents)


def _note_what_is_unused(screen: Screen, annotations: Annotations) -> None:
    for what, names in annotations.passed_over.items():
        screen.pass_over(what, names)
    for name, referents in annotations.splits.items():
        if name != "train" and not is_scored(name):
            origins = [referent.origin for referent in referents]
            advice = f"Their split {name!r} is neither train, val, nor a name that starts with test."
            screen.pass_over("objects of splits with other names", origins, advice)


def load(config: ConfigDict, spec: GroundingSpec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring those."""
    configs.check(config)
    annotations = read_annotations(config)
    screen = Screen(config)
    screen.layout = annotations.layout
    _note_what_is_unused(screen, annotations)

    new_spec = _text_spec(config, annotations.splits, spec or {})
    tokenizer = text.tokenizer_for(config, new_spec)
    new_spec["words"] = tokenizer.size

    chosen = choose_splits(
        annotations.splits,
        wanted=config.data.splits,
        holdout=config.data.holdout,
        limit=config.data.limit,
        is_training=spec is None,
    )
    options = SourceOptions.from_config(config)
    sources: dict[str, Source] = {}
    used: list[Referent] = []
    for name, referents in chosen.items():
        referents = checked_referents(referents, annotations.root, screen, options, config.data.box_unit)
        used += referents
        if name == "train":
            sources[name] = Objects(options, annotations.root, referents, tokenizer)
            new_spec["examples"] = len(referents)
        else:
            sources[name] = Scenes(options, annotations.root, referents, tokenizer)

    _warn_of_other_readings(config, annotations, used)
    too_long = [referent.origin for referent in used if any(map(tokenizer.truncates, referent.sentences))]
    screen.pass_over("expressions' last words", too_long, "text.max_tokens says how many are read.")
    generator = annotations.root.name if is_synthetic(config) else ""
    return screen.data(sources, new_spec, generator)
