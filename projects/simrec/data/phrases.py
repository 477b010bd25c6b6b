"""Refuses phrases whose meaning would not reach the model, judging by the tokens that it would be given."""

import collections
import logging
import re
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from core.data import history
from core.errors import UserError, abridge
from core.paths import user_path
from projects.simrec.data import text
from projects.simrec.data.referents import Referent, Splits
from third_party import glove

_log = logging.getLogger(__name__)

_MULTILINGUAL_ENCODER = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_STRAY_SHARE = 0.1  # Of the phrases. Any real set has some misspellings and symbols.
_STRAY_WORDS = 5  # So few unknown words do no harm, unless they are what tells two phrases apart.
_SIDE = re.compile(r"\b(?:left|right)\b", re.IGNORECASE)

Tokens = Mapping[str, tuple[int, ...]]
"""The ids of each distinct phrase."""


def _unreadable(tokens: Tokens, tokenizer: text.Tokenizer) -> set[str]:
    """The phrases with unknown words, and those with the tokens of a phrase that has other words."""
    unknown = {phrase: tokenizer.unknown_words(phrase) for phrase in tokens}
    are_many = len(set().union(*unknown.values())) > _STRAY_WORDS
    wordings = collections.defaultdict(set)
    for phrase, ids in tokens.items():
        wordings[ids].add("".join(text.words_of(phrase, "words")))
    return {x for x, ids in tokens.items() if (are_many and unknown[x]) or len(wordings[ids]) > 1}


def _confused(referents: Sequence[Referent], tokens: Tokens) -> list[list[str]]:
    """Each group of different phrases that name different objects in one image with the same tokens."""
    groups = collections.defaultdict(list)
    for referent in referents:
        for phrase in referent.sentences:
            wording = " ".join(phrase.split()).rstrip(".")
            groups[referent.image, tokens[phrase]].append((wording, tuple(referent.box)))
    confused = []
    for group in groups.values():
        wordings, boxes = map(set, zip(*group, strict=True))
        if len(wordings) > 1 and len(boxes) > 1:
            confused.append(sorted(wordings))
    return confused


def _problem(referents: Sequence[Referent], tokenizer: text.Tokenizer, config: ConfigDict) -> str:
    """What is lost of the phrases, and the keys that would keep it; or ""."""
    phrases = [phrase for referent in referents for phrase in referent.sentences]
    tokens = {phrase: tuple(tokenizer([phrase])[0].tolist()) for phrase in dict.fromkeys(phrases)}
    are_rare_words_dropped = config.text.min_count and not config.text.encoder
    unreadable = set() if are_rare_words_dropped else _unreadable(tokens, tokenizer)
    count = sum(phrase in unreadable for phrase in phrases)
    if count > _STRAY_SHARE * len(phrases):
        return (
            f"{config.text.encoder or config.text.vectors or 'The model'} cannot read {count:,} of "
            f"{len(phrases):,} phrases: {abridge([repr(x) for x in sorted(unreadable)])}. Set text.encoder "
            f"to one that knows their language, such as the multilingual {_MULTILINGUAL_ENCODER}. If they "
            "are only too long, raise text.max_tokens."
        )
    confused = _confused(referents, tokens)
    if confused:
        examples = list(dict.fromkeys(" and ".join(map(repr, group)) for group in confused))
        return (
            f"{sum(map(len, confused)):,} phrases have the same tokens as that of another object in their "
            f"image: {abridge(examples)}. Reword them, raise text.max_tokens, lower text.min_count, or set "
            f"text.encoder to one that tells them apart, such as the multilingual {_MULTILINGUAL_ENCODER}."
        )
    return ""


def check(splits: Splits, tokenizer: text.Tokenizer, config: ConfigDict, *, is_training: bool) -> None:
    """Refuses a set in a language that the model cannot read, or with phrases that it cannot tell apart.

    A run that has begun goes on. Trained word vectors are scored on any words, since new data has new ones.
    """
    options = config.text
    past = history.current()
    is_new_run = is_training and (past.is_initial or not past.spec)
    if is_new_run and options.vectors and options.freeze_embedding is not False:
        # The words that the file lacks all keep a vector of zeros.
        known = glove.read_vectors(user_path(options.vectors), set(tokenizer.ids), options.embedding_size)
        tokenizer = text.Tokenizer([*text.SPECIALS, *known], tokenizer.length, tokenizer.reading)
    problem = _problem([referent for split in splits.values() for referent in split], tokenizer, config)
    if not problem:
        return
    if not options.any_phrases and (is_new_run or tokenizer.reading == "typed"):
        raise UserError(f"{problem} To go on regardless, set text.any_phrases.")
    _log.warning("%s", problem)


def check_sides(referents: Sequence[Referent], tokenizer: text.Tokenizer) -> None:
    """Refuses to flip if a "left" or "right" has no token of its own, which `mirror` could exchange."""
    kept = []
    for phrase in dict.fromkeys(phrase for referent in referents for phrase in referent.sentences):
        tokens = tokenizer([phrase])
        exchanged = int((tokenizer.mirror(tokens) != tokens).sum())
        if exchanged < len(_SIDE.findall(phrase)) and not tokenizer.truncates(phrase):
            kept.append(repr(phrase))
    if kept:
        history.refuse(
            f'In {len(kept):,} phrases, text.encoder has no single token for "left" or "right", so a mirror '
            f"image would contradict them: {abridge(kept)}. Set augment.flip=0."
        )
