"""Words, their ids, and their vectors."""

import collections
import logging
from collections.abc import Iterable, Sequence

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones, rng
from core.data import Spec
from core.errors import UserError
from core.paths import user_path
from third_party import glove

_log = logging.getLogger(__name__)
SPECIALS = ("PAD", "UNK", "CLS")
_CLEANING = str.maketrans("-/", "  ", ".,'!?\"()*#:;")


def words_of(sentence: str) -> list[str]:
    """Lower-cased, without punctuation, and split at spaces, hyphens and slashes."""
    return sentence.lower().translate(_CLEANING).split()


def build_vocabulary(sentences: Iterable[str], trained_on: Iterable[str] = (), least: int = 0) -> list[str]:
    """The specials, then in order of appearance each word that `trained_on` has at least `least` times."""
    counts = collections.Counter(word for sentence in trained_on for word in words_of(sentence))
    words = dict.fromkeys(word for sentence in sentences for word in words_of(sentence))
    return [*SPECIALS, *(word for word in words if counts[word] >= least)]


class Tokenizer:
    """Turns sentences into ids [n, length], padded with 0. An unknown word is 1."""

    def __init__(self, vocabulary: Sequence[str], length: int) -> None:
        self.ids, self.length = {word: number for number, word in enumerate(vocabulary)}, length
        self.size = len(vocabulary)

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        rows = ([self.ids.get(word, 1) for word in words_of(sentence)] for sentence in sentences)
        return torch.tensor([(row + [0] * self.length)[: self.length] for row in rows])

    def mirror(self, tokens: Tensor) -> Tensor:
        """Exchanges "left" and "right". One that has no opposite in the vocabulary becomes unknown."""
        mirrored = tokens
        for word, opposite in (("left", "right"), ("right", "left")):
            if word in self.ids:
                mirrored = torch.where(tokens == self.ids[word], self.ids.get(opposite, 1), mirrored)
        return mirrored

    def decode(self, ids: Iterable[int]) -> str:
        """The words of some ids, without padding."""
        words = list(self.ids)
        return " ".join(words[number] for number in ids if number)

    def unknown_words(self, sentence: str) -> list[str]:
        """Those that are not in the vocabulary."""
        return [word for word in words_of(sentence) if word not in self.ids]

    def cuts(self, sentence: str) -> bool:
        """Whether the sentence is too long to be read to its end."""
        return len(words_of(sentence)) > self.length


class PretrainedTokenizer(Tokenizer):
    """A `text.encoder`'s own tokenizer, which is given a sentence's `words_of`."""

    def __init__(self, description: backbones.Description, length: int) -> None:
        super().__init__((), length)
        self._own = backbones.Tokenizer(description, length)
        self._longer = backbones.Tokenizer(description, length + 1)
        # Some tokenizers have one token for a word at the start, and another for it after a space.
        pairs = [(self._own.pieces(f"{space}left"), self._own.pieces(f"{space}right")) for space in ("", " ")]
        self._opposites = {(left[0], right[0]) for left, right in pairs if len(left) == len(right) == 1}
        self.can_mirror = all(len(left) == len(right) == 1 for left, right in pairs)
        self.size = len(self._own)

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        return self._own(" ".join(words_of(sentence)) for sentence in sentences)

    def mirror(self, tokens: Tensor) -> Tensor:
        mirrored = tokens
        for left, right in sorted(self._opposites):
            mirrored = torch.where(tokens == left, right, torch.where(tokens == right, left, mirrored))
        return mirrored

    def decode(self, ids: Iterable[int]) -> str:
        return self._own.decode(ids)

    def unknown_words(self, sentence: str) -> list[str]:
        return []

    def cuts(self, sentence: str) -> bool:
        [ids] = self._longer([" ".join(words_of(sentence))])
        return int(ids[-1]) != self._longer.padding


def tokenizer_for(config: ConfigDict, spec: Spec) -> Tokenizer:
    """That of `text.encoder`, or else of the spec's "vocabulary"."""
    if not config.text.encoder:
        return Tokenizer(spec.get("vocabulary", []), config.text.max_tokens)
    tokenizer = PretrainedTokenizer(
        backbones.describe_text(config.text.encoder, spec), config.text.max_tokens
    )
    if config.augment.flip and not tokenizer.can_mirror:
        raise UserError(
            f'{config.text.encoder} does not have one token each for "left" and "right", so a mirror image '
            "would contradict its text. Set --config.augment.flip=0."
        )
    return tokenizer


def word_table(config: ConfigDict, vocabulary: Sequence[str]) -> Tensor:
    """[words, text.embedding_size]: those of text.vectors, zero where it has none; or else random ones."""
    size = config.text.embedding_size
    if not config.text.vectors:
        return rng.normal(rng.key(config.seed, "words"), (len(vocabulary), size))
    found = glove.read_vectors(user_path(config.text.vectors), set(vocabulary), size)
    _log.info("%s has vectors for %d of %d words.", config.text.vectors, len(found), len(vocabulary))
    return torch.stack(
        [torch.from_numpy(found[word]) if word in found else torch.zeros(size) for word in vocabulary]
    )


def remap_rows(table: Tensor, old: Sequence[str], base: Tensor, new: Sequence[str]) -> Tensor:
    """`base`, a table for the words `new`, with the row of `table` for each word that is also in `old`."""
    rows = {word: row for row, word in enumerate(old)}
    _log.info("Kept the vectors of %d of %d words.", sum(word in rows for word in new), len(new))
    return torch.stack(
        [table[rows[word]].to(row) if word in rows else row for word, row in zip(new, base, strict=True)]
    )
