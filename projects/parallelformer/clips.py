"""The source of clips, cropped in time and resized to a fixed number of frames."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data import Batch, Content, Draw
from core.data.cache import take_rows
from core.data.folders import FileList
from core.data.packed import origin


class Cropping(NamedTuple):
    """Training keeps a share U(`least_share`, 1), of at least `least_frames`; evaluation the middle.

    Attributes:
        confidences: The last channel is one, and 0 marks a joint that was not seen.
    """

    frames: int
    least_share: float
    least_frames: int
    eval_share: float
    confidences: bool = False

    def random_lengths(self, lengths: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """min(max(⌊n · p⌋, least_frames), n)."""
        return np.minimum(np.maximum(np.floor(lengths * shares), self.least_frames), lengths).astype(np.int64)

    def windows(self, lengths: np.ndarray, keys: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """The first and one past the last frame [N] to keep of clips with these lengths."""
        if keys is None:
            margins = ((1 - self.eval_share) * lengths / 2).astype(np.int64)
            return margins, lengths - margins
        kept = self.random_lengths(
            lengths, rng.uniform(rng.fold(keys, "share"), (), self.least_share, 1).numpy()
        )
        starts = rng.randint(rng.fold(keys, "start"), torch.from_numpy(lengths - kept + 1)).numpy()
        return starts, starts + kept

    def resize(self, clips: Sequence[np.ndarray]) -> Tensor:
        """[N, M, frames, V, 3] from clips [n, M, V, 3] of any lengths: linear, with half-frame centres."""
        joined = torch.from_numpy(np.concatenate(clips))
        lengths = torch.tensor([len(clip) for clip in clips])[:, None]
        times = ((torch.arange(self.frames).double() + 0.5) * lengths / self.frames - 0.5).clamp(min=0)
        before, offsets = times.long(), lengths.cumsum(0) - lengths
        first, second = joined[offsets + before], joined[offsets + torch.minimum(before + 1, lengths - 1)]
        share = times.frac().float()[..., None, None, None]
        between = first + share * (second - first)
        if self.confidences:  # A joint does not glide to or from the origin as it comes and goes.
            both_seen = (first[..., 2:] > 0) & (second[..., 2:] > 0)
            between = torch.where(both_seen, between, torch.where(share < 0.5, first, second))
        return between.transpose(1, 2).contiguous()


@dataclasses.dataclass(frozen=True)
class Clips:
    """Some `rows` of a collection, as "clip" [B, M, T, V, 3], "label" [B] and "row" [B].

    Attributes:
        frames: [total, M, V, 3], every clip of the collection end to end.
        bounds: [n + 1], where each starts.
        labels: [n], with −1 for none.
        names: Each clip's file or, if they share one, what to call them before their number.
        titles: The names that such a file gives them.
    """

    frames: np.ndarray
    bounds: np.ndarray
    labels: np.ndarray
    names: FileList | str
    rows: np.ndarray
    cropping: Cropping
    titles: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, rows: np.ndarray) -> "Clips":
        """These rows of the collection."""
        return dataclasses.replace(self, rows=rows)

    def sample_id(self, row: int) -> str:
        """A name that is the same in every run on this data, wherever it lies."""
        if isinstance(self.names, str):
            return f"{self.names}/{row}"
        return self.names[row].relative_to(self.names.root).as_posix()

    def name(self, index: int) -> str:
        row = self.rows[index]
        if not isinstance(self.names, str):
            return origin(self.names[row])
        return f"{self.names}/{self.titles[row] if self.titles else row}"

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        rows = self.rows[indices]
        offsets = self.bounds[rows]
        starts, stops = self.cropping.windows(self.bounds[rows + 1] - offsets, draw.keys if draw else None)
        runs = zip((offsets + starts)[:, None], (stops - starts).tolist(), strict=True)
        clips = [take_rows(self.frames, first, length) for first, length in runs]
        return {
            "clip": self.cropping.resize(clips),
            "label": torch.from_numpy(self.labels[rows]),
            "row": torch.from_numpy(rows),
        }

    def class_labels(self) -> np.ndarray:
        return self.labels[self.rows]

    def inputs(self) -> FileList | np.ndarray:
        if not isinstance(self.names, str):
            return self.names.take(self.rows)
        first, last = self.bounds[self.rows], self.bounds[self.rows + 1] - 1
        return np.stack([take_rows(self.frames, x) for x in (first, (first + last) // 2, last)], 1)

    def identity(self) -> bytes:
        samples = take_rows(self.frames, np.arange(0, len(self.frames), 1 + len(self.frames) // 64))
        return hashlib.sha256(
            b"".join(x.tobytes() for x in (self.bounds, self.labels, self.rows, samples))
        ).digest()

    def contents(self) -> list[Content]:
        clips: list[Content] = [self.frames] if isinstance(self.names, str) else [self.names]
        return [self.identity(), *clips]
