"""What every classifier shares: its loss, metrics, predictions, validation split and figures.

Start from `Classification`, which turns a function that gives logits into the fields of a `Task`.

Logits are [B, C]. Labels are class indices [B] or, where an example may have several, multi-hot [B, C].
"""

from core.classify.classification import Classification, TaskFields
from core.classify.evaluating import evaluate, score_logits
from core.classify.figures import mistakes
from core.classify.heads import without_foreign_head
from core.classify.loss import example_loss, training_terms
from core.classify.options import best_metric, check_options, class_weights, options, prepared_splits
from core.classify.predictions import describe, describe_labels
from core.classify.scores import example_scores
