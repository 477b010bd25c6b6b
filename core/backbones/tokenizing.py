"""A pretrained text encoder's own tokenizer, from its description alone."""

from collections.abc import Iterable

import torch
from torch import Tensor

from core.backbones.description import Description
from core.backbones.hub import library


class Tokenizer:
    """Turns sentences into ids [n, length], with the special tokens, truncated or padded at the end."""

    def __init__(self, description: Description, length: int) -> None:
        self.padding = description["padding"]
        self._tokenizer = library("tokenizers").Tokenizer.from_str(description["tokenizer"])
        self._tokenizer.enable_truncation(length)
        self._tokenizer.enable_padding(pad_id=self.padding, length=length)

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def __call__(self, sentences: Iterable[str]) -> Tensor:
        return torch.tensor([self._tokenizer.encode(sentence).ids for sentence in sentences])

    def pieces(self, text: str) -> list[int]:
        """The ids of some text, without special tokens or padding."""
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in ids if token != self.padding]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without the special tokens."""
        return self._tokenizer.decode(list(ids))
