"""What a run saves about its data, so that prediction and export need none."""

from core.data import Spec


class GroundingSpec(Spec, total=False):
    """The core's spec, with the words.

    Attributes:
        vocabulary: The words, in the order of their ids. It is absent with a pretrained text encoder, and
            from upstream's checkpoints, which do not store it.
        words: The number of token ids, which is known even where the vocabulary is not.
    """

    vocabulary: list[str]
    words: int
