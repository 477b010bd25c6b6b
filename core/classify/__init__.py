"""What every classifier shares: its loss, metrics, predictions, validation split and figures.

Start from `Classification`, which turns a function that gives logits into the fields of a `Task`.

Logits are [B, C]. Labels are class indices [B] or, where an example may have several, multi-hot [B, C].
"""

from core.classify.classification import Classification
from core.classify.options import check_options, options, prepared_splits
from core.classify.predictions import describe, describe_labels
from core.classify.scores import score_logits
