"""Words and their ids, and the spec in which a run saves them."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import backbones
from core.data import Spec

Reading = Literal["upstream", "words", "characters", "typed"]
"""How a phrase is prepared for its tokenizer.

upstream: Lower-cased, without punctuation, and split at spaces, hyphens and slashes.
words: The same, but numbers keep their signs and separators, and # and * are words.
characters: As "words", and each character of a script without spaces is a word.
typed: Not at all.
"""
SPECIALS = ("PAD", "UNK", "CLS")
"""The first words of every vocabulary. CLS is unused, but upstream's word vectors have a row for it."""
_PADDING = SPECIALS.index("PAD")
_UNKNOWN = SPECIALS.index("UNK")
_CLEANING = str.maketrans("-/", "  ", ".,'!?\"()*#:;")
# The marks in 2.5, 1/2 and 10:30, and those that begin -1 and .5.
_MARK_IN_NUMBER = re.compile(r"((?<=\d)[-/.,:](?=\d)|(?<![\w.])[-.](?=\.?\d))")
_CLEANING_BUT_SYMBOLS = _CLEANING | str.maketrans({"#": " # ", "*": " * "})
# Thai, Lao and Tibetan; Burmese; Khmer; kana and Chinese characters, with their punctuation.
_UNSPACED = re.compile(
    r"[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff61-\uff9f\U00020000-\U0003ffff]"
)


class GroundingSpec(Spec, total=False):
    """The core's spec, with the words, so that prediction and export need no data.

    Attributes:
        vocabulary: The words, in the order of their ids. It is absent with a pretrained text encoder, and
            from upstream's checkpoints, which do not store it.
        words: The number of token ids, which is known even where the vocabulary is not.
        reading: That of the phrases. Without it, as in upstream's and earlier releases' weights, "upstream".
    """

    vocabulary: list[str]
    words: int
    reading: Reading


def words_of(sentence: str, reading: Reading = "upstream") -> list[str]:
    """A sentence's words, as `Reading` describes them."""
    if reading == "typed":
        return sentence.split()
    if reading == "upstream":
        return sentence.lower().translate(_CLEANING).split()
    if reading == "characters":
        sentence = _UNSPACED.sub(r" \g<0> ", sentence)
    parts = _MARK_IN_NUMBER.split(sentence.lower())  # Those marks are at the odd places.
    parts[::2] = [part.translate(_CLEANING_BUT_SYMBOLS) for part in parts[::2]]
    return "".join(parts).split()


def build_vocabulary(
    sentences: Iterable[str], trained_on: Iterable[str] = (), least: int = 0, reading: Reading = "upstream"
) -> list[str]:
    """The special words, then those of `sentences` in order of first appearance, as upstream numbers them.

    Args:
        trained_on, least: A word is kept only if these sentences have it at least so many times.
    """
    counts = collections.Counter(word for sentence in trained_on for word in words_of(sentence, reading))
    words = dict.fromkeys(word for sentence in sentences for word in words_of(sentence, reading))
    return [*SPECIALS, *(word for word in words if counts[word] >= least)]


class Tokenizer:
    """Turns sentences into the ids of a vocabulary's words.

    Attributes:
        ids: Each word's id.
        length: The number of ids in a sentence, which is cut short or padded to that.
        size: The number of distinct ids.
        opposites: What the ids of "left" and "right" become in a mirror image.
    """

    def __init__(self, vocabulary: Sequence[str], length: int, reading: Reading = "upstream") -> None:
        self.ids = {word: number for number, word in enumerate(vocabulary)}
        self.length = length
        self.size = len(vocabulary)
        self.reading = reading
        sides = {"left": "right", "right": "left"}
        self.opposites = {self.ids[x]: self.ids.get(sides[x], _UNKNOWN) for x in sides if x in self.ids}

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        """Ids [n, length] of n sentences."""
        rows = []
        for sentence in sentences:
            ids = [self.ids.get(word, _UNKNOWN) for word in words_of(sentence, self.reading)[: self.length]]
            rows.append(ids + [_PADDING] * (self.length - len(ids)))
        return torch.tensor(rows)

    def mirror(self, tokens: Tensor) -> Tensor:
        """Exchanges "left" and "right". One whose opposite is not in the vocabulary becomes unknown."""
        mirrored = tokens
        for side, opposite in self.opposites.items():
            mirrored = torch.where(tokens == side, opposite, mirrored)
        return mirrored

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without padding."""
        words = list(self.ids)
        return " ".join(words[number] for number in ids if number != _PADDING)

    def unknown_words(self, sentence: str) -> list[str]:
        """The sentence's words that are not in the vocabulary."""
        return [word for word in words_of(sentence, self.reading) if word not in self.ids]

    def truncates(self, sentence: str) -> bool:
        """Whether the sentence is too long to be read to its end."""
        return len(words_of(sentence, self.reading)) > self.length


class PretrainedTokenizer(Tokenizer):
    """The tokenizer of a pretrained text network."""

    def __init__(self, description: backbones.Description, length: int, reading: Reading = "typed") -> None:
        super().__init__((), length, reading)
        self._tokenizer = backbones.Tokenizer(description, length)
        self.size = len(self._tokenizer)

        # A tokenizer may have other tokens for a word after a space, or with capitals.
        for space in ("", " "):
            for sides in ("left right", "Left Right", "LEFT RIGHT"):
                left, right = (self._tokenizer.pieces(space + side) for side in sides.split())
                if len(left) == len(right) == 1:
                    self.opposites |= {left[0]: right[0], right[0]: left[0]}

    def _prepared(self, sentence: str) -> str:
        return sentence if self.reading == "typed" else " ".join(words_of(sentence, self.reading))

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        return self._tokenizer(map(self._prepared, sentences))

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    def unknown_words(self, sentence: str) -> list[str]:
        return [word for word in words_of(sentence, self.reading) if not self._tokenizer.knows(word)]

    def truncates(self, sentence: str) -> bool:
        return self._tokenizer.truncates(self._prepared(sentence))


def tokenizer_for(config: ConfigDict, spec: GroundingSpec) -> Tokenizer:
    """The tokenizer of `text.encoder`, or else that of the spec's vocabulary."""
    length, reading = config.text.max_tokens, spec.get("reading", "upstream")
    if config.text.encoder:
        return PretrainedTokenizer(backbones.describe_text(config.text.encoder, spec), length, reading)
    return Tokenizer(spec.get("vocabulary", []), length, reading)
