"""Images that are measurements, such as radar, CT or satellite bands: one scale for a whole set."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core.data import identity
from core.data.cache import cached_arrays
from core.data.file_list import FileList
from core.data.images import decode_bands, deep_bands
from core.data.packed import origin
from core.errors import UserError, abridge

_log = logging.getLogger(__name__)
_KINDS = ("8-bit values", "integers", "floats")
_BYTES, _INTEGERS, _FLOATS = range(3)
_LARGEST_VALUE = 1e30  # Beyond it are the infinities, and float32's own limits, which mark missing data.
_PIXEL_TAIL = 0.01
_FILE_TAIL = 0.05
# Distances, in widths of the training range.
_UNUSUAL = 0.25
_FAR = 1
_FLAT = 0.05
_FILL_VALUE = 100

Survey = dict[str, np.ndarray]
"""Arrays with a row for each of N files, as `_surveyed` describes them."""


def are_measurements(files: Sequence[Path]) -> bool:
    """Whether any of the files is no picture, or all of them have more than 8 bits."""
    pictures = [bands and bands.is_picture for bands in map(deep_bands, files)]
    return False in pictures or None not in pictures


def warn_of_squeezing(files: Sequence[Path]) -> None:
    """For a run that takes every file as a picture: names those that are measurements."""
    names = [origin(file) for file in files if (bands := deep_bands(file)) and not bands.is_picture]
    if names:
        _log.warning("This run squeezes measurements into 8-bit pictures: %s.", abridge(names, 3))


def _read(file: Path, bands: Sequence[int], no_data: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """All of a file's bands as stored, and the chosen ones [C, H, W] as float64, with NaN where missing."""
    stored, declared = decode_bands(file)
    if max(bands, default=0) > len(stored):
        raise UserError(f"data.bands has {max(bands)}, but {origin(file)} has {len(stored)} bands.")
    chosen = stored[[band - 1 for band in bands]] if bands else stored
    values = chosen.astype(np.float64)
    is_missing = ~(np.abs(values) < _LARGEST_VALUE)
    with np.errstate(over="ignore"):
        for marker in (declared, *no_data):
            is_missing |= chosen == marker  # In the file's type, where -9999.9 is rounded alike.
    return stored, np.where(is_missing, np.nan, values)


def _surveyed(stored: np.ndarray, values: np.ndarray) -> Survey:
    """One file's row.

    Returns:
        "count": Its number of bands. "side": Its shorter side. "missing": Its pixels that lack a value.
        "kind": Its type's place in `_KINDS`. "least_kind": That of the first kind that holds its values.
        "tails": [C, 2], each band's 1st and 99th percentile.
        "levels": [C, 3], the 1st, 50th and 99th without the lowest and the highest value, which are often a
            background or a sensor's limit.
    """
    tails = np.full((len(values), 2), np.nan)
    levels = np.full((len(values), 3), np.nan)
    is_present = ~np.isnan(values)
    for band in np.flatnonzero(is_present.any((1, 2))):
        present = values[band][is_present[band]]
        inner = present[(present > present.min()) & (present < present.max())]
        tails[band] = np.quantile(present, (_PIXEL_TAIL, 1 - _PIXEL_TAIL), method="nearest")
        typical = inner if inner.size else np.median(present)
        levels[band] = np.quantile(typical, (_PIXEL_TAIL, 0.5, 1 - _PIXEL_TAIL))
    present = values[is_present]
    row = {
        "count": len(stored),
        "side": min(stored.shape[1:]),
        "missing": np.count_nonzero(~is_present.all(0)),
        "kind": _FLOATS if stored.dtype.kind == "f" else _INTEGERS if stored.itemsize > 1 else _BYTES,
        "least_kind": _FLOATS if (present % 1).any() else _INTEGERS if (abs(present) > 255).any() else _BYTES,
        "tails": tails,
        "levels": levels,
    }
    return {name: np.array([value]) for name, value in row.items()}


def survey(files: FileList, bands: Sequence[int], no_data: Sequence[float], cache_dir: str) -> Survey:
    """Reads each file once, and again only when one has changed. The arguments are the `data` keys."""

    def rows() -> Iterator[Survey]:
        _log.info("Reading the values of %s images, once.", f"{len(files):,}")
        for number, file in enumerate(files):
            stored, values = _read(file, bands, no_data)
            if number == 0:
                count = len(values)
            if len(values) != count:
                raise UserError(
                    f"{origin(files[0])} has {count} bands, and {origin(file)} {len(values)}. Choose the "
                    "same in all with data.bands, or set data.photographs=true if they are only pictures."
                )
            yield _surveyed(stored, values)

    [settings] = identity.of_names([f"{list(bands)}{list(no_data)}"])
    return cached_arrays(cache_dir, f"survey-{settings:x}", files, rows)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Brings a set's values to the levels of a photograph, as floats.

    With u = (value − low) / (high − low) and c = clip(u, 0, 1), a level is 255 · (c + sign(u − c) ·
    log(1 + |u − c|)). So a glint stays the brightest pixel without outweighing the rest. A missing value has
    the level 127.5. The fields are JSON values, and lists have an entry for each chosen band.

    Attributes:
        count, kind: The training files' number of bands, and their type's place in `_KINDS`.
        bands, no_data: `data.bands`, which count from 1, and `data.no_data`.
        low, high: The values that become 0 and 255.
        clipped: Whether those are `data.range`. A level is then 255 · c.
        lowest, highest: The span of the training files' usual values, which other files are compared with.
    """

    count: int
    kind: int
    bands: list[int]
    no_data: list[float]
    low: list[float]
    high: list[float]
    clipped: bool
    lowest: list[float]
    highest: list[float]

    @staticmethod
    def of_training(found: Survey, options: ConfigDict) -> "Scale":
        """The range that holds 98% of the pixels in most training files, unless `data.range` gives one."""
        levels, tails = found["levels"], found["tails"]
        for band in np.flatnonzero(np.isnan(levels).all((0, 2))):
            raise UserError(
                f"Band {(options.bands or range(1, band + 2))[band]} has no value in any training image. "
                "Leave it out with data.bands, or check data.no_data."
            )
        low = np.nanquantile(levels[..., 0], _FILE_TAIL, 0, method="higher")
        high = np.nanquantile(levels[..., 2], 1 - _FILE_TAIL, 0, method="lower")
        is_flat = high <= low  # As in a mask.
        low = np.where(is_flat, np.nanmin(tails, (0, 2)), low)
        high = np.where(is_flat, np.nanmax(tails, (0, 2)), high)
        high = np.where(high > low, high, low + 1)
        lowest = np.minimum(low, np.nanmin(levels[..., 1], 0))
        highest = np.maximum(high, np.nanmax(levels[..., 1], 0))
        if options.range:
            if len(options.range) not in (2, 2 * len(low)):
                raise UserError(f"data.range must be LOW,HIGH, or such a pair for each of {len(low)} bands.")
            low, high = np.resize(np.array(options.range, float), (len(low), 2)).T
            lowest, highest = np.minimum(lowest, low), np.maximum(highest, high)
        return Scale(
            count=int(np.bincount(found["count"]).argmax()),
            kind=int(found["kind"].min()),
            bands=list(options.bands),
            no_data=list(options.no_data),
            low=low.tolist(),
            high=high.tolist(),
            clipped=bool(options.range),
            lowest=lowest.tolist(),
            highest=highest.tolist(),
        )

    def has_keys(self, options: ConfigDict) -> bool:
        """Whether it was made with these `data.bands` and `data.range`."""
        pairs = np.stack([self.low, self.high], 1).ravel()
        is_same_range = not options.range or (np.resize(options.range, len(pairs)) == pairs).all()
        return self.bands == list(options.bands) and self.clipped == bool(options.range) and is_same_range

    def read(self, file: Path, *, review: bool = False, any_values: bool = False) -> Tensor:
        """A file's levels, float32 [C, H, W]. One that no survey has seen needs a `review`."""
        stored, values = _read(file, self.bands, self.no_data)
        if review:
            self.review(_surveyed(stored, values), [file], any_values)
        low, high = np.array([self.low, self.high])[:, :, None, None]
        shares = (values - low) / (high - low)
        inside = shares.clip(0, 1)
        beyond = 0 if self.clipped else np.sign(shares - inside) * np.log1p(np.abs(shares - inside))
        return torch.from_numpy(255 * np.nan_to_num(inside + beyond, nan=0.5)).float()

    def is_far(self, found: Survey, widths: float = _UNUSUAL) -> np.ndarray:
        """A mask [N] of the files in which a band's median lies so far outside the training files' span."""
        return _beyond(found["levels"][..., 1:2], self.lowest, self.highest) > widths

    def _misfits(self, found: Survey) -> dict[str, np.ndarray]:
        """Masks [N] of the files that are not what the scale was made for, by what is wrong with them."""
        is_narrower = (found["kind"] == _BYTES) & (self.kind != _BYTES)
        is_other_kind = is_narrower | (found["least_kind"] > self.kind)
        is_filled = _beyond(found["tails"], self.low, self.high) > _FILL_VALUE
        # Linear power lies just above decibels, but is all of one level there.
        is_flat = (np.ptp(found["levels"], 2) < _FLAT * np.subtract(self.highest, self.lowest)).all(1)
        is_far = self.is_far(found, _FAR) | (self.is_far(found) & is_flat)
        span = _spans(self.lowest, self.highest)
        return {
            f"do not have the {self.count} bands of most training images": found["count"] != self.count,
            f"are of another type than training images of {_KINDS[self.kind]}, and so may be in another unit "
            "(if they are only pictures, train with data.photographs=true)": is_other_kind,
            f"lie far outside the training images' values, {span}, and so may be in another unit": is_far,
            f"have many pixels very far outside {_spans(self.low, self.high)} (name a value that marks "
            "missing data in data.no_data, or train with a data.range)": is_filled & (not self.clipped),
        }

    def review(self, found: Survey, files: Sequence[Path] | FileList, any_values: bool) -> None:
        """Counts what is missing, and refuses misfits. With `any_values`, those are only a warning."""

        def named(mask: np.ndarray) -> str:
            names = [origin(files[row]) for row in np.flatnonzero(mask).tolist()]
            return f"{len(names):,} of {len(files):,} images ({abridge(names, 3)})"

        if found["levels"].shape[1] != len(self.low):
            count = found["count"][0]
            raise UserError(f"{origin(files[0])} has {count} bands, and the training images {self.count}.")
        for problem, mask in self._misfits(found).items():
            if mask.any() and not any_values:
                raise UserError(
                    f"{named(mask)} {problem}.\nConvert them, or set data.any_values=true to take them as "
                    "they are."
                )
            if mask.any():
                _log.warning("%s %s.", named(mask), problem)
        if (is_unusual := self.is_far(found) & ~self.is_far(found, _FAR)).any():
            span = _spans(self.lowest, self.highest)
            _log.warning("%s lie outside the training images' values, %s.", named(is_unusual), span)
        if found["missing"].any():
            total = f"{found['missing'].sum():,} pixels without data"
            _log.warning("%s have %s, which get the middle of the range.", named(found["missing"]), total)

    def __str__(self) -> str:
        return f"measurements of {_spans(self.low, self.high)}"


def _beyond(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """How far each file's values [N, C, K] lie outside the bands' ranges at most [N], in their widths."""
    low, high = np.array([low, high])[:, :, None]
    return np.nan_to_num(np.maximum(low - values, values - high) / (high - low)).max((1, 2))


def _spans(low: list[float], high: list[float]) -> str:
    return abridge([f"{start:.5g} … {stop:.5g}" for start, stop in zip(low, high, strict=True)], 4)
