"""CIFP's search for false positives (Xu et al., CVPR 2021).

B is this process's batch and C the number of identities. c_ij is the cosine between embedding i and
identity j, and t_i is the cosine with the example's own identity, its target.

1. A pair (i, j) is eligible if j is a negative class of i and c_ij ≤ t_i.
2. K is the number of eligible pairs on all processes, divided by C − 1 and rounded up.
3. The false positives are the eligible pairs above the K-th largest eligible cosine.

Nothing here carries a gradient. `head.MarginHead` turns the false positives into a larger margin.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from core import distributed


class FalsePositives(NamedTuple):
    """This process's M largest eligible pairs. M is fixed, so that no step has to wait for the device.

    Attributes:
        members: [B, M], true where pair m is a false positive of that example.
        rows: [M], each pair's example.
        columns: [M], each pair's identity.
        rank: K.
        threshold: The K-th largest eligible cosine, which a false positive exceeds.
    """

    members: Tensor
    rows: Tensor
    columns: Tensor
    rank: Tensor
    threshold: Tensor


def find_false_positives(cosines: Tensor, labels: Tensor, weight: Tensor) -> FalsePositives:
    """The false positives of this process's examples, when it holds every identity.

    Args:
        cosines: [B, C].
        labels: [B], each example's identity.
        weight: [B], 0 for padding, which has no eligible pairs.
    """
    batch, classes = cosines.shape
    is_example = weight > 0
    target = torch.where(is_example[:, None], cosines.gather(1, labels[:, None]), -math.inf)
    above_target = cosines > target
    eligible = cosines.masked_fill(above_target, -math.inf)
    rows = torch.arange(batch, device=labels.device)
    eligible[rows, labels] = eligible.new_full((), -math.inf)
    own_count = batch * classes - above_target.count_nonzero() - is_example.sum()
    # K is at most the global batch size, so no process needs a longer list than that.
    length = batch * min(distributed.world_size(), classes)
    return top_false_positives(eligible, distributed.all_reduce(own_count), classes, length)


def top_false_positives(eligible: Tensor, count: Tensor, classes: int, length: int) -> FalsePositives:
    """Steps 2 and 3, over all processes.

    Args:
        eligible: This process's cosines [examples, identities], with −∞ for pairs that are not eligible.
        count: The number of eligible pairs on all processes.
        classes: C.
        length: M, which is at least K.
    """
    negatives = classes - 1
    rank = (count + negatives - 1) // negatives

    # The largest entries lie in the columns with the largest maxima, which are far fewer to rank.
    shortlist = eligible.amax(0).topk(min(length, eligible.shape[1])).indices
    values, positions = eligible[:, shortlist].flatten().topk(length)
    rows = positions // len(shortlist)
    columns = shortlist[positions % len(shortlist)]

    descending = distributed.all_gather(values).sort(descending=True).values
    threshold = descending.gather(0, (rank - 1).clamp(min=0)[None])[0]
    examples = torch.arange(len(eligible), device=rows.device)
    members = (rows == examples[:, None]) & (values > threshold)
    return FalsePositives(members, rows, columns, rank, threshold)
