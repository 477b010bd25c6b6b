"""The margin head for millions of identities: sharded among processes, and sampled as in Partial FC.

That is An et al., 2022. G is the global batch, S the identities that take part in a step, and L this
process's share of those.
"""

import math
from collections.abc import Sequence

import torch
from ml_collections import ConfigDict
from torch import Tensor
from torch.nn.functional import normalize

from core import distributed, rng
from core.data import Batch
from core.errors import InvalidArgument
from core.nn import no_autocast
from core.task import Context
from projects.invreg.head import (
    INITIAL_DEVIATION,
    MarginHead,
    Rivals,
    Scores,
    column_norms,
    ranked_confusions,
    scores_against,
)

KERNEL = "head.kernel"
_DRAWN_AT_ONCE = 2**22


def initial_part(shape: torch.Size, part: range) -> Tensor:
    """The columns `part` of the kernel [D, C] that one process would draw, without ever holding that."""
    (rows, columns), total = shape, shape.numel()
    result = torch.empty(rows, len(part))
    # torch fills in blocks of 16, and treats the end apart. So every piece but the last has whole blocks.
    starts = range(0, max(1, total - _DRAWN_AT_ONCE + 1), _DRAWN_AT_ONCE)
    for start, stop in zip(starts, [*starts[1:], total], strict=True):
        piece = torch.empty(stop - start).normal_(0, INITIAL_DEVIATION)
        for row in range(start // columns, math.ceil(stop / columns)):
            origin = row * columns + part.start
            first, last = max(origin, start), min(origin + len(part), stop)
            if first < last:
                result[row, first - origin : last - origin] = piece[first - start : last - start]
    return result


def sample_identities(config: ConfigDict, identities: int, key: Tensor, batches: Sequence[Batch]) -> Tensor:
    """[S], rising: every identity of the update's examples, and a uniform sample of the others.

    S is `head.sample_rate` of all, or the number of examples in an update if that is more.
    """
    labels = torch.cat([distributed.all_gather(batch["label"]) for batch in batches])
    weight = torch.cat([distributed.all_gather(batch["weight"]) for batch in batches])
    examples = config.train.batch_size * len(batches)
    if len(labels) >= examples + distributed.world_size() * len(batches):
        raise InvalidArgument(
            f"A sampled head takes batches of at most train.batch_size={config.train.batch_size}."
        )
    size = min(identities, max(int(config.head.sample_rate * identities), examples, 2))
    priorities = rng.randint(key, 2**62, (identities,))
    priorities = priorities.scatter_reduce(0, labels, torch.where(weight > 0, 2**62, 0), "amax")
    return priorities.topk(size, sorted=False).indices.sort().values


def scores(head: MarginHead, embeddings: Tensor, labels: Tensor, weight: Tensor, context: Context) -> Scores:
    """The scores of this process's examples, whether the head is whole, sampled, sharded or both."""
    sample, columns = context.sampled.get(KERNEL), head.kernel.shape[1]
    classes, first = head.identities, distributed.own_range(head.identities).start
    if sample is not None:  # An identity goes by its place in the sample. That of padding may not be in it.
        classes, labels = len(sample), torch.searchsorted(sample, labels).clamp(max=len(sample) - 1)
    if not (head.sharded and distributed.world_size() > 1 and (sample is not None or columns < classes)):
        return head(embeddings, labels, weight)
    offset = first if sample is None else (sample < first).sum()
    with no_autocast(embeddings):
        all_units = distributed.all_gather(normalize(embeddings.to(head.kernel.dtype)))
        all_labels = distributed.all_gather(labels)
        found = _sharded_scores(head, all_units, all_labels, distributed.all_gather(weight), offset, classes)
    own = distributed.own_rows(len(labels), labels.device)
    return Scores(*(values[own] for values in found))


def _sharded_scores(
    head: MarginHead, unit: Tensor, labels: Tensor, weight: Tensor, offset: Tensor | int, classes: int
) -> Scores:
    """[G] each, the same on every process, from its kernel [D, L], whose first column is number `offset`."""
    kernel: Tensor = head.kernel
    is_here = (labels >= offset) & (labels < offset + kernel.shape[1])
    left_out = is_here[:, None]
    if kernel.shape[1] == 0:  # The sample has missed this shard. It gets one column, which no row counts.
        kernel, left_out = torch.cat([kernel, kernel.new_ones(len(kernel), 1)], 1), torch.ones_like(left_out)
    columns = (labels - offset).clamp(0, kernel.shape[1] - 1)
    with torch.no_grad():
        norms = column_norms(kernel).clamp_(min=1e-12)
        cosines = (unit @ kernel).div_(norms)
        own_cosine = distributed.all_reduce(cosines.gather(1, columns[:, None])[:, 0] * is_here)
    found = None
    if head.cifp:
        excluded = cosines > torch.where(weight > 0, own_cosine, -math.inf)[:, None]
        excluded.scatter_(1, columns[:, None], excluded.gather(1, columns[:, None]) | left_out)
        count = distributed.all_reduce(excluded.numel() - excluded.count_nonzero())
        found = ranked_confusions(cosines.masked_fill(excluded, -math.inf), count, classes, len(unit))
        columns = torch.cat([columns, found.columns])
    log_sum, mean, top, picked = Rivals.apply(unit, kernel, norms, cosines, columns, left_out, head.scale)

    # The own logit, from the one process that has its column.
    own, rivals = normalize(picked.T).tensor_split([len(unit)])
    both = torch.stack([(unit * own).sum(1), (unit * own.detach()).sum(1)])
    live, held = distributed.all_reduce(both * is_here).clamp(-1, 1)
    margined = head.with_margin(live)
    if found is not None:
        total, members = head.confusion_sums(unit, margined, rivals, found)
        total, members = distributed.all_reduce(torch.stack([total, members.to(total.dtype)]))
        margined = margined - (1 + held) * total / members.clamp(min=1)

    # The softmax over all processes' columns, from each one's own.
    log_sums, means, tops = distributed.all_gather(torch.stack([log_sum, mean, top])[None]).unbind(1)
    mean = (log_sums.softmax(0) * means).sum(0)
    correct = head.scale * own_cosine > tops.amax(0)
    return scores_against(log_sums.logsumexp(0), mean, head.scale * margined, correct)
