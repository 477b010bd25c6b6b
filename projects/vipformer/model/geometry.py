"""Cuts clouds of N points in G patches of K points. Distances are in float32 or wider, with no gradient."""

import torch
from torch import Tensor

from core.losses import full_precision
from core.nn import no_autocast


def take(points: Tensor, indices: Tensor) -> Tensor:
    """Gathers from each cloud of `points` [B, N, C] its points at `indices` [B, ...], as [B, ..., C]."""
    rows = indices.flatten(1)[..., None].expand(-1, -1, points.shape[2])
    return points.gather(1, rows).unflatten(1, indices.shape[1:])


def farthest_points(points: Tensor, count: int, start: Tensor | None = None) -> Tensor:
    """Farthest point sampling: each next point is the farthest from those chosen, and the first on a tie.

    Args:
        points: Coordinates [B, N, 3].
        start: The index [B] of the first point to choose. By default 0.

    Returns:
        Indices [B, count].
    """
    xyz = full_precision(points.detach()).mT.contiguous()  # [B, 3, N], which makes the loop faster.
    squared_distances = torch.full_like(xyz[:, 0], torch.inf)
    if start is None:
        start = torch.zeros_like(squared_distances[:, 0], dtype=torch.int64)
    chosen = [start]
    for _ in range(count - 1):
        latest = xyz.gather(2, chosen[-1][:, None, None].expand(-1, 3, 1))
        offsets = xyz - latest
        squared_distances = torch.minimum(squared_distances, (offsets * offsets).sum(1))
        chosen.append(squared_distances.argmax(1))
    return torch.stack(chosen, 1)


def nearest_points(points: Tensor, centres: Tensor, count: int, *, scan_order: bool = False) -> Tensor:
    """The k nearest neighbours of each centre.

    Args:
        points, centres: Coordinates [B, N, 3] and [B, G, 3].
        scan_order: Orders the neighbours as PyTorch's unsorted top-k does on CUDA: by index, with those at
            exactly the largest distance last. Otherwise their order is unspecified.

    Returns:
        Indices [B, G, count].
    """
    points = full_precision(points.detach())
    centres = full_precision(centres.detach())
    with no_autocast(points):
        # |p|² − 2 c·p. The missing |c|² is the same for all of a centre's distances.
        distances = torch.baddbmm((points * points).sum(2)[:, None], centres, points.mT, alpha=-2)
    closest, indices = distances.topk(count, largest=False, sorted=False)
    if not scan_order:
        return indices

    # Sorts by tier, and then by index. Tier 0 is closer than the k-th distance, 1 at it, and 2 beyond it.
    kth_distance = closest.amax(2, keepdim=True)
    tiers = torch.where(distances > kth_distance, 2, torch.where(distances >= kth_distance, 1, 0))
    ranks = tiers * points.shape[1] + torch.arange(points.shape[1], device=points.device)
    return ranks.topk(count, largest=False).indices


def group(
    points: Tensor, groups: int, size: int, centring: str, start: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Picks G = `groups` centres by farthest point sampling, and the K = `size` points nearest to each.

    Args:
        points: Clouds [B, N, C], whose first three channels are coordinates.
        centring: "all" subtracts a patch's centre from all of its points. "first3" does so only from the
            first three in scan order, as upstream's weights expect.
        start: The index [B] of the first centre. By default 0.

    Returns:
        The centres [B, G, 3], and the patches [B, G, K, C].
    """
    xyz = points[..., :3]
    centres = take(xyz, farthest_points(xyz, groups, start))
    patches = take(points, nearest_points(xyz, centres, size, scan_order=centring == "first3"))
    offsets = torch.nn.functional.pad(centres, (0, points.shape[2] - 3))[:, :, None]
    if centring == "first3":
        is_centred = torch.arange(size, device=points.device) < 3
        offsets = torch.where(is_centred[:, None], offsets, 0)
    return centres, patches - offsets
