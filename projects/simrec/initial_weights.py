"""The tensors that a new run starts with, and warnings where frozen ones would not be what a user expects."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import cast

from torch import Tensor

from core.errors import UserError, abridge
from core.storage import Weights
from core.tree import Params
from projects.simrec.data import text
from projects.simrec.data.spec import GroundingSpec
from projects.simrec.options import Architecture, ModelOptions, TextOptions
from projects.simrec.pretrained import Networks

_log = logging.getLogger(__name__)

WORD_VECTORS = "text.embedding.weight"
_LAST_DARKNET53_KERNEL = "backbone.stages.13.conv.weight"
_STAGES_THAT_YOLO_ADDS = 3


def warn_of_random_vectors(options: TextOptions) -> None:
    """Warns if word vectors would be frozen at random values. Call it when no weights supply them."""
    if options.freeze_embedding and not (options.vectors or options.encoder):
        _log.warning(
            "text.freeze_embedding keeps random word vectors. Give text.vectors, or weights with some."
        )


def _warn_of_random_stages(options: ModelOptions, weights: Weights) -> None:
    """DarkNet53's ImageNet files end before the stages that YOLOv3 adds."""
    their_backbone = weights.config.get("model", {}).get("backbone")
    is_darknet53 = their_backbone == options.backbone == "darknet53"
    lacks_last_stages = is_darknet53 and _LAST_DARKNET53_KERNEL not in weights.tensors
    if lacks_last_stages and 0 <= options.trained_stages < _STAGES_THAT_YOLO_ADDS:
        _log.warning(
            "The last %d stages are not in %s, and not all of them train, so some stay random. Set "
            "--config.model.trained_stages=%d.",
            _STAGES_THAT_YOLO_ADDS,
            weights.origin,
            _STAGES_THAT_YOLO_ADDS,
        )


def _were_vectors_frozen(weights: Weights) -> bool:
    if not weights.project:
        return True  # Upstream's always are.
    their_text = weights.config.get("text", {})
    if their_text.get("freeze_embedding") is None:
        return bool(their_text.get("vectors"))
    return their_text["freeze_embedding"]


def _warn_of_unfrozen_vectors(options: TextOptions, weights: Weights) -> None:
    train_by_default = options.freeze_embedding is None and not options.vectors
    if train_by_default and _were_vectors_frozen(weights):
        _log.warning(
            "The word vectors of %s were frozen, and will train here. text.freeze_embedding decides that.",
            weights.origin,
        )


@dataclasses.dataclass(frozen=True)
class InitialWeights:
    """Supplies a task's `initial` and `adapt`.

    Attributes:
        vocabulary: The run's words. It is empty where they are not known.
        words: The number of its word vectors.
        word_table: Gives the vectors [words, D] that the run has where `init.weights` supply none.
    """

    architecture: Architecture
    networks: Networks
    vocabulary: Sequence[str]
    words: int
    word_table: Callable[[], Tensor]

    def from_files(self) -> Params:
        """The pretrained networks' weights, and the word vectors of `text.vectors`."""
        tensors = self.networks.tensors()
        if self.architecture.text.vectors:
            tensors[WORD_VECTORS] = self.word_table()
        return tensors

    def adapt(self, weights: Weights) -> Params:
        """The tensors of `init.weights`, with each word's vector in that word's row of our vocabulary."""
        options = self.architecture.text
        _warn_of_random_stages(self.architecture.model, weights)
        vectors = weights.tensors.get(WORD_VECTORS)
        if vectors is None:
            warn_of_random_vectors(options)
            return weights.tensors

        their_vocabulary = cast(GroundingSpec, weights.spec).get("vocabulary")
        if not their_vocabulary and len(vectors) != self.words:
            raise UserError(
                f"{weights.origin} has {len(vectors)} word vectors but no words, and this data has "
                f"{self.words}.\n"
                "Load it with its own data first (train.stop_at_step=1, optim.lr=0), and use that run."
            )
        _warn_of_unfrozen_vectors(options, weights)
        # Vectors of another length are left for the core to report as a mismatch.
        if not their_vocabulary or vectors.shape[1] != options.embedding_size:
            return weights.tensors

        new_words = sorted(set(self.vocabulary) - set(their_vocabulary))
        if new_words and options.freeze_embedding and not options.vectors:
            _log.warning(
                "%d words are new to %s, and keep random vectors: %s. text.vectors would supply them.",
                len(new_words),
                weights.origin,
                abridge(new_words),
            )
        remapped = text.remap_rows(vectors, their_vocabulary, self.word_table(), self.vocabulary)
        return weights.tensors | {WORD_VECTORS: remapped}
