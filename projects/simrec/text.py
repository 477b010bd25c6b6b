"""Words, their ids, and their vectors."""

import collections
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones, rng
from core.errors import UserError
from core.paths import user_path
from projects.simrec.spec import GroundingSpec
from third_party import glove

_log = logging.getLogger(__name__)

SPECIALS = ("PAD", "UNK", "CLS")
"""The first words of every vocabulary. CLS is unused, but upstream's word vectors have a row for it."""
_PADDING = SPECIALS.index("PAD")
_UNKNOWN = SPECIALS.index("UNK")
_CLEANING = str.maketrans("-/", "  ", ".,'!?\"()*#:;")


def words_of(sentence: str) -> list[str]:
    """A sentence's words: lower-cased, without punctuation, and split at spaces, hyphens and slashes."""
    return sentence.lower().translate(_CLEANING).split()


def build_vocabulary(sentences: Iterable[str], trained_on: Iterable[str] = (), least: int = 0) -> list[str]:
    """The special words, then those of `sentences` in order of first appearance, as upstream numbers them.

    Args:
        trained_on, least: A word is kept only if these sentences have it at least so many times.
    """
    counts = collections.Counter(word for sentence in trained_on for word in words_of(sentence))
    words = dict.fromkeys(word for sentence in sentences for word in words_of(sentence))
    kept = [word for word in words if counts[word] >= least]
    return [*SPECIALS, *kept]


class Tokenizer:
    """Turns sentences into the ids of a vocabulary's words.

    Attributes:
        ids: Each word's id.
        length: The number of ids in a sentence, which is cut short or padded to that.
        size: The number of distinct ids.
    """

    def __init__(self, vocabulary: Sequence[str], length: int) -> None:
        self.ids = {word: number for number, word in enumerate(vocabulary)}
        self.length = length
        self.size = len(vocabulary)

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        """Ids [n, length] of n sentences."""
        rows = []
        for sentence in sentences:
            ids = [self.ids.get(word, _UNKNOWN) for word in words_of(sentence)[: self.length]]
            padding = [_PADDING] * (self.length - len(ids))
            rows.append(ids + padding)
        return torch.tensor(rows)

    def mirror(self, tokens: Tensor) -> Tensor:
        """Exchanges "left" and "right". One whose opposite is not in the vocabulary becomes unknown."""
        mirrored = tokens
        for word, opposite in (("left", "right"), ("right", "left")):
            if word in self.ids:
                mirrored = torch.where(tokens == self.ids[word], self.ids.get(opposite, _UNKNOWN), mirrored)
        return mirrored

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without padding."""
        words = list(self.ids)
        return " ".join(words[number] for number in ids if number != _PADDING)

    def unknown_words(self, sentence: str) -> list[str]:
        """The sentence's words that are not in the vocabulary."""
        return [word for word in words_of(sentence) if word not in self.ids]

    def truncates(self, sentence: str) -> bool:
        """Whether the sentence is too long to be read to its end."""
        return len(words_of(sentence)) > self.length


class PretrainedTokenizer(Tokenizer):
    """The tokenizer of a pretrained text network. It is given sentences as `words_of` cleans them.

    Attributes:
        can_mirror: Whether "left" and "right" are one token each, so that `mirror` can exchange them.
    """

    def __init__(self, description: backbones.Description, length: int) -> None:
        super().__init__((), length)
        self._tokenizer = backbones.Tokenizer(description, length)
        self._one_token_longer = backbones.Tokenizer(description, length + 1)
        self.size = len(self._tokenizer)

        # Some tokenizers have one token for a word at the start, and another for it after a space.
        self.can_mirror = True
        self._opposites: set[tuple[int, int]] = set()
        for space in ("", " "):
            left = self._tokenizer.pieces(f"{space}left")
            right = self._tokenizer.pieces(f"{space}right")
            if len(left) == len(right) == 1:
                self._opposites.add((left[0], right[0]))
            else:
                self.can_mirror = False

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        return self._tokenizer(" ".join(words_of(sentence)) for sentence in sentences)

    def mirror(self, tokens: Tensor) -> Tensor:
        mirrored = tokens
        for left, right in sorted(self._opposites):
            mirrored = torch.where(tokens == left, right, mirrored)
            mirrored = torch.where(tokens == right, left, mirrored)
        return mirrored

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    def unknown_words(self, sentence: str) -> list[str]:
        return []

    def truncates(self, sentence: str) -> bool:
        [ids] = self._one_token_longer([" ".join(words_of(sentence))])
        return int(ids[-1]) != self._one_token_longer.padding


def tokenizer_for(config: ConfigDict, spec: GroundingSpec) -> Tokenizer:
    """The tokenizer of `text.encoder`, or else that of the spec's vocabulary."""
    if not config.text.encoder:
        return Tokenizer(spec.get("vocabulary", []), config.text.max_tokens)
    description = backbones.describe_text(config.text.encoder, spec)
    tokenizer = PretrainedTokenizer(description, config.text.max_tokens)
    if config.augment.flip and not tokenizer.can_mirror:
        raise UserError(
            f'{config.text.encoder} does not have one token each for "left" and "right", so a mirror image '
            "would contradict its text. Set --config.augment.flip=0."
        )
    return tokenizer


def _glove_table(path: Path, vocabulary: Sequence[str], size: int) -> Tensor:
    vectors = glove.read_vectors(path, set(vocabulary), size)
    _log.info("%s has vectors for %d of %d words.", path, len(vectors), len(vocabulary))
    table = torch.zeros(len(vocabulary), size)
    for row, word in enumerate(vocabulary):
        if word in vectors:
            table[row] = torch.from_numpy(vectors[word])
    return table


def word_table(config: ConfigDict, vocabulary: Sequence[str]) -> Tensor:
    """Word vectors [words, D]: those of `text.vectors`, with zeros for missing words; or random ones."""
    size = config.text.embedding_size
    if config.text.vectors:
        return _glove_table(user_path(config.text.vectors), vocabulary, size)
    return rng.normal(rng.key(config.seed, "words"), (len(vocabulary), size))


def remap_rows(table: Tensor, old: Sequence[str], base: Tensor, new: Sequence[str]) -> Tensor:
    """Moves word vectors into another vocabulary.

    Args:
        table: Vectors [len(old), D] for the vocabulary `old`.
        base: Vectors [len(new), D] for the vocabulary `new`.

    Returns:
        A copy of `base`, with the vector from `table` for each word that both vocabularies have.
    """
    old_rows = {word: row for row, word in enumerate(old)}
    remapped = base.clone()
    for row, word in enumerate(new):
        if word in old_rows:
            remapped[row] = table[old_rows[word]]
    _log.info("Kept the vectors of %d of %d words.", len(old_rows.keys() & set(new)), len(new))
    return remapped
