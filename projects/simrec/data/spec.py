"""What a run saves about its data, so that prediction and export need none."""

from typing import Literal

from core.data import Spec

Reading = Literal["upstream", "words", "characters", "typed"]
"""How a phrase is prepared for its tokenizer.

upstream: Lower-cased, without punctuation, and split at spaces, hyphens and slashes.
words: The same, but numbers keep their signs and separators, and # and * are words.
characters: As "words", and each character of a script without spaces is a word.
typed: Not at all.
"""


class GroundingSpec(Spec, total=False):
    """The core's spec, with the words.

    Attributes:
        vocabulary: The words, in the order of their ids. It is absent with a pretrained text encoder, and
            from upstream's checkpoints, which do not store it.
        words: The number of token ids, which is known even where the vocabulary is not.
        reading: That of the phrases. Without it, as in upstream's and earlier releases' weights, "upstream".
    """

    vocabulary: list[str]
    words: int
    reading: Reading
