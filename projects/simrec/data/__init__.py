"""Loads the splits that a config names, and the spec with their vocabulary.

`table` and `releases` read the annotations as `Referent`s, `checking` refuses those that are wrong or have
two readings, `phrases` those whose words would not reach the model, `splitting` keeps the splits apart, and
`sources` turns them into batches.
"""

import dataclasses

from ml_collections import ConfigDict

from core.data import Data, Screen, history, open_root
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError
from projects.simrec import configs
from projects.simrec.data import checking, phrases, releases, splitting, synthetic, table, text
from projects.simrec.data.referents import Annotations, Splits
from projects.simrec.data.sources import Listing, Objects, Scenes
from projects.simrec.data.text import GroundingSpec, Reading
from projects.simrec.model.pretrained import IMAGE_NETWORK, TEXT_NETWORK, describe_networks


def _read_annotations(config: ConfigDict, screen: Screen) -> Annotations:
    """The annotations under `data.root`, or else synthetic ones."""
    options = config.data
    if options.synthetic_scenes and not options.root:
        root = synthetic.folder(options.synthetic_scenes, options.cache_dir)
        return releases.read(root, options, screen)._replace(generated=root.name)
    if options.dataset == "table" or (options.table and not history.current().is_legacy):
        return table.read(config, screen)
    root = open_root(config, releases.LAYOUT, releases.releases_in, in_place=IMAGE_SUFFIXES)
    return releases.read(root, options, screen)


def _vocabulary(splits: Splits, min_count: int, expected_size: int | None, reading: Reading) -> list[str]:
    """The words of all splits, in their order. Weights that store no words give the `expected_size`."""
    sentences = [sentence for split in splits.values() for x in split for sentence in x.sentences]
    trained_on = [sentence for x in splits.get("train", []) for sentence in x.sentences]
    vocabulary = text.build_vocabulary(sentences, trained_on, min_count, reading)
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
    splits = _read_annotations(config, Screen(config)).splits
    return _vocabulary(splits, config.text.min_count, words, "upstream")


def _reading(config: ConfigDict, saved: GroundingSpec) -> Reading:
    """A run keeps its own. So do upstream's checkpoints, whose words are known only by their numbers."""
    past = history.current()
    earlier = saved or past.spec
    if "words" in earlier:
        has_only_numbers = not (config.text.encoder or "vocabulary" in earlier or "backbones" in earlier)
        if has_only_numbers or not past.is_initial:
            return earlier.get("reading", "upstream")
    if config.text.encoder:
        return "typed"
    # Vectors that were made elsewhere are those of whole words.
    return "words" if config.text.vectors or config.text.freeze_embedding else "characters"


def _text_spec(config: ConfigDict, given: Splits, listed: Splits, saved: GroundingSpec) -> GroundingSpec:
    """The pretrained networks and the vocabulary: those that were `saved` with some weights, or new ones.

    Words are numbered in the splits that manifest.csv `listed`, so that it gives the same numbers. Upstream's
    checkpoints and earlier releases' runs numbered them in the splits as they are `given`.
    """
    spec = GroundingSpec()
    for name, description in describe_networks(config, saved).items():
        source = {IMAGE_NETWORK: config.model.backbone, TEXT_NETWORK: config.text.encoder}[name]
        spec.setdefault("backbones", {})[source] = description
    spec["reading"] = _reading(config, saved)
    if config.text.encoder:
        return spec
    is_as_given = "words" in saved or config.model.transposed_garan or history.current().is_legacy
    splits = given if is_as_given else listed
    vocabulary = saved.get("vocabulary") or _vocabulary(
        splits, config.text.min_count, saved.get("words"), spec["reading"]
    )
    return spec | {"vocabulary": vocabulary}


def load(config: ConfigDict, spec: GroundingSpec | None = None) -> Data:
    """The data for training or, given the spec of some weights, for scoring those."""
    configs.check(config)
    screen = Screen(config)
    annotations = checking.in_pixels(_read_annotations(config, screen), config)
    root = annotations.root
    listed, used = splitting.prepared(annotations, config.data, screen, is_training=spec is None)

    new_spec = _text_spec(config, annotations.splits, listed, spec or {})
    tokenizer = text.tokenizer_for(config, new_spec)
    new_spec["words"] = tokenizer.size

    sources: dict[str, Objects | Scenes] = {}
    for name, referents in used.items():
        kind = Objects if name == "train" else Scenes
        sources[name] = kind(config, root, checking.usable(referents, root, screen, config), tokenizer)
    if "train" in sources:
        new_spec["examples"] = len(sources["train"])

    every = [referent for source in sources.values() for referent in source.referents]
    is_users_own = not (screen.benchmark or annotations.generated)
    if is_users_own:
        checking.check_readings(annotations, every, config)
    if config.augment.flip and config.text.encoder and spec is None:
        phrases.check_sides(used.get("train", []), tokenizer)
    if is_users_own:
        phrases.check(listed, tokenizer, config, is_training=spec is None)
    too_long = [referent.origin for referent in every if any(map(tokenizer.truncates, referent.sentences))]
    screen.pass_over("expressions' last words", too_long, "text.max_tokens says how many are read.")
    data = screen.data(sources, new_spec, annotations.generated)
    return dataclasses.replace(data, listed=Listing.of_splits(root, listed))
