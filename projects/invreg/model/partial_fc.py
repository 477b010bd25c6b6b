"""The margin head for millions of identities: sharded among processes, and sampled as in Partial FC.

Partial FC (An et al., 2022) trains each step on the batch's identities and a sample of the others.
A sharded head gives each process some of the kernel's columns. It scores the whole global batch against
those, and the processes then combine a few numbers for each example.

B is this process's batch, G the global batch and D the embedding size. C is the number of identities, S
that of the sampled ones, and L that of the columns which this process holds in a step.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from core import distributed, rng
from core.data import Batch
from core.errors import InvalidArgument
from core.nn import no_autocast
from projects.invreg.model.cifp import top_false_positives
from projects.invreg.model.head import INITIAL_STD, MarginHead, Scores, closed_form_scores
from projects.invreg.model.negatives import Negatives, NegativeSoftmax, cosines_and_norms

KERNEL = "head.kernel"
_DRAWN_AT_ONCE = 2**22
_TOP_PRIORITY = 2**62


def initial_part(shape: torch.Size, part: range) -> Tensor:
    """The columns `part` of the kernel [D, C] that a single process would draw, without holding all of it.

    The flattened kernel is drawn piece by piece from torch's generator, and the wanted entries are kept.
    """
    rows, columns = shape
    total = shape.numel()
    result = torch.empty(rows, len(part))
    # torch fills in blocks of 16, and treats the end apart. So every piece but the last has whole blocks.
    starts = range(0, max(1, total - _DRAWN_AT_ONCE + 1), _DRAWN_AT_ONCE)
    stops = [*starts[1:], total]
    for start, stop in zip(starts, stops, strict=True):
        piece = torch.empty(stop - start).normal_(0, INITIAL_STD)
        for row in range(start // columns, math.ceil(stop / columns)):
            # Positions in the flattened kernel: where this row's part begins, and what the piece has of it.
            origin = row * columns + part.start
            first = max(origin, start)
            last = min(origin + len(part), stop)
            if first < last:
                result[row, first - origin : last - origin] = piece[first - start : last - start]
    return result


def sample_identities(
    identities: int, sample_rate: float, batch_size: int, key: Tensor, batches: Sequence[Batch]
) -> Tensor:
    """Chooses an update's identities: those of its examples, and a uniform sample of the others.

    Args:
        identities: C.
        sample_rate: S / C. S is raised to the number of examples in an update, if that is more.
        batch_size: G.
        batches: The update's micro-batches on this process.

    Returns:
        [S], in rising order and the same on every process.
    """
    labels = torch.cat([distributed.all_gather(batch["label"]) for batch in batches])
    weight = torch.cat([distributed.all_gather(batch["weight"]) for batch in batches])
    examples = batch_size * len(batches)
    most_padding = distributed.world_size() * len(batches) - 1
    if len(labels) > examples + most_padding:
        raise InvalidArgument(f"A sampled head takes batches of at most train.batch_size={batch_size}.")
    size = min(identities, max(int(sample_rate * identities), examples, 2))

    priorities = rng.randint(key, _TOP_PRIORITY, (identities,))
    priorities = priorities.scatter_reduce(0, labels, torch.where(weight > 0, _TOP_PRIORITY, 0), "amax")
    return priorities.topk(size, sorted=False).indices.sort().values


def scores(
    head: MarginHead, embeddings: Tensor, labels: Tensor, weight: Tensor, sample: Tensor | None
) -> Scores:
    """Scores this process's examples, whether the head is whole, sampled, sharded or both.

    Args:
        embeddings, labels, weight: As for `MarginHead.forward`.
        sample: [S], from `sample_identities`, if the kernel holds only those identities in this step.
    """
    classes = head.identities
    if sample is not None:
        # An identity goes by its position in the sample. The label of padding may lie past the last one.
        classes = len(sample)
        labels = torch.searchsorted(sample, labels).clamp(max=classes - 1)
    holds_every_identity = sample is None and head.kernel.shape[1] == classes
    if not head.sharded or distributed.world_size() == 1 or holds_every_identity:
        return head(embeddings, labels, weight)

    first_identity = distributed.own_range(head.identities).start
    first_column = first_identity if sample is None else (sample < first_identity).sum()
    with no_autocast(embeddings):
        all_units = distributed.all_gather(normalize(embeddings.to(head.kernel.dtype)))
        all_labels = distributed.all_gather(labels) - first_column
        found = _sharded_scores(head, all_units, all_labels, distributed.all_gather(weight), classes)
    own = distributed.own_rows(len(labels), labels.device)
    return Scores(found.loss[own], found.slope[own], found.accuracy[own])


def _sharded_scores(head: MarginHead, unit: Tensor, labels: Tensor, weight: Tensor, classes: int) -> Scores:
    """The scores [G] of the global batch, which come out the same on every process.

    Args:
        unit: [G, D], embeddings of length 1.
        labels: [G], counted from this process's first column. Those outside 0 … L − 1 are held elsewhere.
        classes: The number of columns on all processes.
    """
    kernel: Tensor = head.kernel
    has_target = (labels >= 0) & (labels < kernel.shape[1])
    is_left_out = has_target
    if kernel.shape[1] == 0:  # The sample has missed this shard. It gets a dummy column that all leave out.
        kernel = torch.cat([kernel, kernel.new_ones(len(kernel), 1)], 1)
        is_left_out = torch.ones_like(has_target)
    columns = labels.clamp(0, kernel.shape[1] - 1)

    cosines, norms = cosines_and_norms(unit, kernel)
    target_cosine = distributed.all_reduce(cosines.gather(1, columns[:, None])[:, 0] * has_target)
    if head.cifp:
        # CIFP's eligible pairs: negative classes that do not exceed the target, and none for padding.
        is_ineligible = cosines > torch.where(weight > 0, target_cosine, -math.inf)[:, None]
        at_targets = is_ineligible.gather(1, columns[:, None]) | is_left_out[:, None]
        is_ineligible.scatter_(1, columns[:, None], at_targets)
        count = distributed.all_reduce(is_ineligible.numel() - is_ineligible.count_nonzero())
        false_positives = top_false_positives(
            cosines.masked_fill(is_ineligible, -math.inf), count, classes, length=len(unit)
        )
        columns = torch.cat([columns, false_positives.columns])

    *summary, picked = NegativeSoftmax.apply(unit, kernel, cosines, norms, columns, is_left_out, head.scale)

    # The target's φ(t) − (1 + t) · r, with t from the one process that has it, and r from all of them.
    targets, rivals = normalize(picked.T).tensor_split([len(unit)])
    own_cosines = torch.stack([(unit * targets).sum(1), (unit * targets.detach()).sum(1)])
    cosine, with_fixed_kernel = distributed.all_reduce(own_cosines * has_target).clamp(-1, 1)
    margined = head.with_margin(cosine)
    if head.cifp:
        total, count = head.false_positive_sums(unit, margined, rivals, false_positives)
        total, count = distributed.all_reduce(torch.stack([total, count.to(total.dtype)]))
        margined = margined - (1 + with_fixed_kernel) * total / count.clamp(min=1)

    # The processes' summaries of their own columns combine into that of all columns.
    log_sums, means, largest = distributed.all_gather(torch.stack(summary)[None]).unbind(1)
    mean = (log_sums.softmax(0) * means).sum(0)
    negatives = Negatives(log_sums.logsumexp(0), mean, largest.amax(0))
    return closed_form_scores(negatives, head.scale * margined, head.scale * target_cosine)
