"""A pretrained text encoder's own tokenizer, from its description alone."""

import json
import unicodedata
from collections.abc import Iterable

import torch
from torch import Tensor

from core.backbones.description import Description
from core.backbones.hub import library

# Tokens for each column of a word's width. In a script that it knows, a tokenizer needs about half as many.
_SPELLED_OUT = 0.75
_NARROWEST_TO_JUDGE = 6


class Tokenizer:
    """Turns sentences into ids [n, length], with the special tokens, truncated or padded at the end."""

    def __init__(self, description: Description, length: int) -> None:
        self.padding = description["padding"]
        self._tokenizer = library("tokenizers").Tokenizer.from_str(description["tokenizer"])
        self._tokenizer.enable_truncation(length)
        self._tokenizer.enable_padding(pad_id=self.padding, length=length)
        self._uncut = library("tokenizers").Tokenizer.from_str(description["tokenizer"])
        self._uncut.no_truncation()
        self._uncut.no_padding()
        model = json.loads(description["tokenizer"])["model"]
        self._unknown = model.get("unk_id", self._uncut.token_to_id(model.get("unk_token") or ""))

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        return torch.tensor([self._tokenizer.encode(sentence).ids for sentence in sentences])

    def pieces(self, text: str) -> list[int]:
        """The ids of all of some text, without special tokens or padding."""
        return self._uncut.encode(text, add_special_tokens=False).ids

    def truncates(self, sentence: str) -> bool:
        """Whether the sentence is too long to be read to its end."""
        return bool(self._tokenizer.encode(sentence).overflowing)

    def knows(self, word: str) -> bool:
        """Whether a word has tokens, other than the unknown one or the letters of a foreign script.

        Many tokenizers can spell out any text, in letters or bytes, though their network never learned it.
        """
        ids = self.pieces(word)
        width = sum(2 if unicodedata.east_asian_width(letter) == "W" else 1 for letter in word)
        is_foreign = 2 * sum(letter.isascii() for letter in word) < len(word)
        is_spelled_out = is_foreign and width >= _NARROWEST_TO_JUDGE and len(ids) > _SPELLED_OUT * width
        return bool(ids) and self._unknown not in ids and not is_spelled_out

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without the special tokens."""
        return self._tokenizer.decode(list(ids))
