"""What every classifier shares: its loss, metrics, predictions, hold-outs and figures.

Logits are [B, C]. Labels are class numbers [B] or, where an example may have several, zeros and ones [B, C].
"""

from core.classify.balance import class_weights, prepared_splits
from core.classify.evaluating import evaluate, score_logits
from core.classify.figures import mistakes
from core.classify.heads import without_foreign_head
from core.classify.options import best_metric, check_options, options
from core.classify.predictions import describe, describe_labels
from core.classify.scores import example_loss, example_scores, training_terms

__all__ = [
    "best_metric",
    "check_options",
    "class_weights",
    "describe",
    "describe_labels",
    "evaluate",
    "example_loss",
    "example_scores",
    "mistakes",
    "options",
    "prepared_splits",
    "score_logits",
    "training_terms",
    "without_foreign_head",
]
