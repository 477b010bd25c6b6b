"""Fits `init.weights` to a new run, and says where its frozen tensors would not be what a user expects."""

import logging
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict
from torch import Tensor

from core.errors import UserError, abridge
from core.storage import Weights
from core.tree import Params
from projects.simrec import text

_log = logging.getLogger(__name__)
TABLE = "text.embedding.weight"
_STAGES_AFTER_IMAGENET = 3


def warn_of_random_vectors(config: ConfigDict) -> None:
    """For a run whose `init.weights`, if any, bring no word vectors."""
    if config.text.freeze_embedding and not (config.text.vectors or config.text.encoder):
        _log.warning(
            "text.freeze_embedding keeps random word vectors. Give text.vectors, or weights with some."
        )


def _warn_of_random_stages(config: ConfigDict, weights: Weights) -> None:
    lacks_last_stages = (
        weights.config.get("model", {}).get("backbone") == config.model.backbone == "darknet53"
        and "backbone.stages.13.conv.weight" not in weights.tensors
    )
    if lacks_last_stages and 0 <= config.model.trained_stages < _STAGES_AFTER_IMAGENET:
        _log.warning(
            "%s lacks the last %d stages, and not all of those train, so some stay random. Set "
            "--config.model.trained_stages=%d.",
            *(weights.origin, _STAGES_AFTER_IMAGENET, _STAGES_AFTER_IMAGENET),
        )


def _warn_of_thawed_vectors(config: ConfigDict, weights: Weights) -> None:
    theirs = weights.config.get("text", {})
    were_frozen = theirs.get("freeze_embedding")
    if were_frozen is None:
        were_frozen = theirs.get("vectors") or not weights.project  # Upstream's always are.
    if were_frozen and config.text.freeze_embedding is None and not config.text.vectors:
        _log.warning(
            "The word vectors of %s were frozen, and will train here. text.freeze_embedding decides that.",
            weights.origin,
        )


def adapt(
    config: ConfigDict, vocabulary: Sequence[str], words: int, table: Callable[[], Tensor], weights: Weights
) -> Params:
    """The tensors, with each word's vector in that word's row of the new vocabulary.

    Args:
        words: The number of rows, which is known even where the vocabulary is not.
        table: Gives the vectors [words, D] that the run would have without these weights.
    """
    _warn_of_random_stages(config, weights)
    rows, known = weights.tensors.get(TABLE), weights.spec.get("vocabulary")
    if rows is None:
        warn_of_random_vectors(config)
        return weights.tensors
    if not known and len(rows) != words:
        raise UserError(
            f"{weights.origin} has {len(rows)} word vectors but no words, and this data has {words}.\n"
            "Load it with its own data first (train.stop_at_step=1, optim.lr=0), and use that run."
        )
    _warn_of_thawed_vectors(config, weights)
    if not known or rows.shape[1] != config.text.embedding_size:
        return weights.tensors
    new_words = sorted(set(vocabulary) - set(known))
    if new_words and config.text.freeze_embedding and not config.text.vectors:
        _log.warning(
            "%d words are new to %s, and keep random vectors: %s. text.vectors would supply them.",
            *(len(new_words), weights.origin, abridge(new_words)),
        )
    return weights.tensors | {TABLE: text.remap_rows(rows, known, table(), vocabulary)}
