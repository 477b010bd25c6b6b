"""Cuts clouds [B, N, 3] into G patches of K points. It computes in at least float32, without gradients."""

import torch
from torch import Tensor

from core.losses import full_precision
from core.nn import no_autocast

CENTRINGS = ("all", "first3")


def take(points: Tensor, indices: Tensor) -> Tensor:
    """Each cloud's points at `indices` [B, ...], as [B, ..., C]."""
    rows = indices.flatten(1)[..., None].expand(-1, -1, points.shape[2])
    return points.gather(1, rows).unflatten(1, indices.shape[1:])


def farthest_points(points: Tensor, count: int, start: Tensor | None = None) -> Tensor:
    """Indices [B, count]: `start` [B] (or 0), then each time the first point farthest from those chosen."""
    axes = full_precision(points.detach()).mT.contiguous()
    nearest = torch.full_like(axes[:, 0], torch.inf)
    chosen = [torch.zeros_like(nearest[:, 0], dtype=torch.int64) if start is None else start]
    for _ in range(count - 1):
        offsets = axes - axes.gather(2, chosen[-1][:, None, None].expand(-1, 3, 1))
        nearest = torch.minimum(nearest, (offsets * offsets).sum(1))
        chosen.append(nearest.argmax(1))
    return torch.stack(chosen, 1)


def nearest_points(points: Tensor, centres: Tensor, count: int, *, scan_order: bool = False) -> Tensor:
    """Indices [B, G, count] of the points nearest to `centres` [B, G, 3], in no particular order.

    Args:
        scan_order: By index, except that points at exactly the largest distance come last.
    """
    points, centres = full_precision(points.detach()), full_precision(centres.detach())
    with no_autocast(points):
        # A centre's own squared norm would add the same to all its distances.
        distances = torch.baddbmm((points * points).sum(2)[:, None], centres, points.mT, alpha=-2)
    closest, indices = distances.topk(count, largest=False, sorted=False)
    if not scan_order:
        return indices
    limit = closest.amax(2, keepdim=True)
    tiers = (distances >= limit).long() + (distances > limit)
    ranks = tiers * points.shape[1] + torch.arange(points.shape[1], device=points.device)
    return ranks.topk(count, largest=False).indices


def group(
    points: Tensor, groups: int, size: int, centring: str, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Centres [B, G, 3], and patches [B, G, K, C] whose first three channels are relative to them.

    "first3" centres only the first three points of a patch in scan order, as upstream's weights expect.
    """
    places = points[..., :3]
    centres = take(places, farthest_points(places, groups, start))
    patches = take(points, nearest_points(places, centres, size, scan_order=centring == "first3"))
    centred = torch.arange(size, device=points.device) < (3 if centring == "first3" else size)
    offsets = torch.nn.functional.pad(centres, (0, points.shape[2] - 3))
    return centres, patches - offsets[:, :, None] * centred[:, None]
