"""The data source: clips that are cropped in time and resized to a fixed number of frames."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core import rng
from core.data import Batch, Content, Draw, Source
from core.data.cache import take_rows
from core.data.folders import FileList
from core.data.packed import origin
from core.data.sampling import base_rows

_FRAMES_IN_IDENTITY = 64


class Cropping(NamedTuple):
    """How a clip of any length becomes one of `frames` frames.

    Attributes:
        least_share: Training keeps a random window, of a fraction U(least_share, 1) of the clip.
        least_frames: The shortest such window, for a clip that is long enough.
        eval_share: Evaluation keeps this fraction, from the middle.
        confidences: The third channel is a confidence, and 0 marks a joint that was not seen.
    """

    frames: int
    least_share: float
    least_frames: int
    eval_share: float
    confidences: bool = False

    def random_lengths(self, lengths: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """min(max(⌊n · p⌋, least_frames), n), for clips of n frames [N] and the fractions p [N] drawn."""
        return np.minimum(np.maximum(np.floor(lengths * shares), self.least_frames), lengths).astype(np.int64)

    def windows(self, lengths: np.ndarray, keys: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """The first frame [N] to keep of each clip, and one past the last [N].

        Args:
            lengths: [N], in frames.
            keys: [N] random keys for training, or None for evaluation's centre crop.
        """
        if keys is None:
            margins = ((1 - self.eval_share) * lengths / 2).astype(np.int64)
            return margins, lengths - margins
        shares = rng.uniform(rng.fold(keys, "share"), (), self.least_share, 1).numpy()
        kept = self.random_lengths(lengths, shares)
        starts = rng.randint(rng.fold(keys, "start"), torch.from_numpy(lengths - kept + 1)).numpy()
        return starts, starts + kept

    def resize(self, clips: Sequence[np.ndarray]) -> Tensor:
        """N clips [n, M, V, 3] of any lengths → [N, M, frames, V, 3].

        It interpolates linearly in time, as torch's `interpolate` does with `align_corners=False`.
        """
        joined = torch.from_numpy(np.concatenate(clips))
        lengths = torch.tensor([len(clip) for clip in clips])[:, None]
        offsets = lengths.cumsum(0) - lengths
        times = ((torch.arange(self.frames).double() + 0.5) * lengths / self.frames - 0.5).clamp(min=0)
        earlier = joined[offsets + times.long()]
        later = joined[offsets + torch.minimum(times.long() + 1, lengths - 1)]
        fraction = times.frac().float()[..., None, None, None]
        resized = earlier + fraction * (later - earlier)
        if self.confidences:  # A joint must not glide to or from the origin as it comes and goes.
            seen_in_both = (earlier[..., 2:] > 0) & (later[..., 2:] > 0)
            nearest = torch.where(fraction < 0.5, earlier, later)
            resized = torch.where(seen_in_both, resized, nearest)
        return resized.transpose(1, 2).contiguous()

    def for_evaluation(self, clip: np.ndarray) -> Tensor:
        """One clip [n, M, V, 3] → its centre crop, resized: [M, frames, V, 3]."""
        [start], [stop] = self.windows(np.array([len(clip)]), None)
        return self.resize([clip[start:stop]])[0]


@dataclasses.dataclass(frozen=True)
class Clips:
    """A `Source` of some rows of a stored collection. Batches have "clip" [B, M, T, V, 3], "label" and "row".

    Attributes:
        frames: [total, M, V, 3], every clip of the collection end to end.
        bounds: [n + 1], the frame at which each clip starts, and then the total.
        labels: [n], with −1 for none.
        names: Each clip's file or, if they share a file, the name of their split.
        rows: The clips of the collection that this source has.
        group_names: [n], such as each clip's subject, if any has one.
        titles: [n], the names that a shared file gives its clips.
        digests: [n, bytes], hashes of the joints that it stores for them.
    """

    frames: np.ndarray
    bounds: np.ndarray
    labels: np.ndarray
    names: FileList | str
    rows: np.ndarray
    cropping: Cropping
    group_names: np.ndarray | None = None
    titles: Sequence[str] = ()
    digests: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, kept: np.ndarray) -> "Clips":
        """A source of some of these clips, which are given by their indices or by a mask."""
        return dataclasses.replace(self, rows=self.rows[kept])

    def sample_id(self, row: int) -> str:
        """A name for a row of the collection that is the same in every run, wherever the data lies."""
        if not isinstance(self.names, str):
            return self.names[row].relative_to(self.names.root).as_posix()
        return f"{self.names}/{self.titles[row]}"

    def name(self, index: int) -> str:
        """What messages call this source's example."""
        row = self.rows[index]
        return self.sample_id(row) if isinstance(self.names, str) else origin(self.names[row])

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        """A batch, with random crops if there is a `draw`. Only the cropped frames are read from disk."""
        rows = self.rows[indices]
        offsets = self.bounds[rows]
        lengths = self.bounds[rows + 1] - offsets
        starts, stops = self.cropping.windows(lengths, draw.keys if draw else None)
        runs = zip((offsets + starts).tolist(), (stops - starts).tolist(), strict=True)
        crops = [take_rows(self.frames, np.array([first]), length) for first, length in runs]
        return {
            "clip": self.cropping.resize(crops),
            "label": torch.from_numpy(self.labels[rows]),
            "row": torch.from_numpy(rows),
        }

    def class_labels(self) -> np.ndarray:
        """Each example's label, with −1 for none."""
        return self.labels[self.rows]

    def groups(self) -> np.ndarray | None:
        """Each example's group, which stays on one side of a split."""
        return None if self.group_names is None else self.group_names[self.rows]

    def inputs(self) -> FileList | np.ndarray:
        """What tells each example from the others: its file, or else its digest."""
        if isinstance(self.names, FileList):
            return self.names.take(self.rows)
        assert self.digests is not None
        return self.digests[self.rows]

    def identity(self) -> bytes:
        """A quick hash, of the lengths, the labels, the rows and a few evenly spaced frames."""
        total = len(self.frames)
        sampled = take_rows(self.frames, np.arange(0, total, 1 + total // _FRAMES_IN_IDENTITY))
        arrays = (self.bounds, self.labels, self.rows, sampled)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    def contents(self) -> list[Content]:
        """What the data's fingerprint covers."""
        clips = self.frames if isinstance(self.names, str) else self.names
        return [self.identity(), clips]


def sample_ids(source: Source) -> list[str]:
    """The `Clips.sample_id` of each example of a source of clips, or of a subset of one."""
    clips, indices = base_rows(source)
    return [clips.sample_id(row) for row in clips.rows[indices].tolist()]
