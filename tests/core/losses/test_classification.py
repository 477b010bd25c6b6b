import pytest
import torch
from torch.nn.functional import cross_entropy

from core import losses

LOGITS = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(6) % 5


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_soft_targets_match_torch(smoothing):
    found = losses.cross_entropy(LOGITS, losses.smoothed_targets(LABELS, 5, smoothing))
    torch.testing.assert_close(
        found, cross_entropy(LOGITS, LABELS, reduction="none", label_smoothing=smoothing)
    )


def test_labels_match_torch_and_half_precision_is_widened():
    found = losses.cross_entropy(LOGITS.half(), LABELS)
    torch.testing.assert_close(found, cross_entropy(LOGITS.half().float(), LABELS, reduction="none"))
