"""Converts the lists of clips in packed files into the cache, and makes a source of each."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.data.packed import origin
from core.errors import CorruptFile, UserError
from projects.parallelformer import packed_files
from projects.parallelformer.data.conversion import Converted, Omitted
from projects.parallelformer.data.reading import Arrays, Reading, cache_rows, report_omissions
from projects.parallelformer.data.source import Clips
from third_party.skeleton_sets import NO_LABEL, Clip

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """A named list of clips.

    Attributes:
        files: The files that it is in, with that of the joints first.
        read: Opens them, which is needed only if the cache lacks the part.
    """

    name: str
    files: Sequence[Path]
    read: Callable[[], Iterable[Clip]]


def read_parts(reading: Reading, parts: Mapping[str, Part]) -> dict[str, Clips]:
    """A source for each split, from its part. Empty clips and empty splits are left out."""
    splits = {}
    for split, part in parts.items():
        clips = _read_part(reading, split, part)
        if clips is not None and len(clips) > 0:
            splits[split] = clips
        else:
            _log.warning("%s has no usable clips in %s.", origin(part.files[0]), part.name)
    if not splits:
        file = next(iter(parts.values())).files[0]
        raise UserError(f"{origin(file)} has no clips with anybody in them.")
    return splits


def _read_part(reading: Reading, split: str, part: Part) -> Clips | None:
    # A part's name is the file's text, and may not suit a folder.
    digest = hashlib.sha256(repr((part.name, reading.options.skip_corrupt)).encode()).hexdigest()[:8]
    arrays = reading.cached(f"part-{digest}", part.files, functools.partial(_convert_part, reading, part))
    if "label" not in arrays:
        return None

    notes = [json.loads(line) for line in arrays["notes"].tobytes().splitlines()]
    problems = [note["problem"] for note in notes]
    if all(problems):  # That is a mistake in the config rather than in the clips.
        raise CorruptFile(problems[0])
    for problem in filter(None, problems):
        _log.warning("Skipped: %s", problem)
        reading.screen.skipped.append(problem)

    labels = _labels_from_zero(np.array(arrays["label"]), max(0, reading.options.first_label), part)
    rows = np.arange(len(labels))
    titles = _made_unique([note["name"] for note in notes])
    clips = Clips(
        arrays["frames"],
        arrays["bounds"],
        labels,
        split,
        rows,
        reading.cropping,
        None,
        titles,
        arrays["digest"],
    )
    report_omissions(reading.screen, arrays["omitted"], clips.name, reading.clip_format)
    is_empty = arrays["length"] == 0
    empty_names = [clips.name(row) for row in rows[is_empty].tolist() if not problems[row]]
    reading.screen.pass_over("clips with nobody in them", empty_names)
    return clips.only(rows[~is_empty])


def _convert_part(reading: Reading, part: Part) -> Iterator[Arrays]:
    """Each clip's `cache_rows`, "label" and "digest", and in "notes" its name and any problem as JSON."""
    path = part.files[0]
    clip_format = reading.clip_format
    no_frames = np.zeros((0, clip_format.bodies, clip_format.layout.joints, 3), np.float32)
    _log.info("Converting %s of %s, once.", part.name, origin(path))
    for clip in part.read():
        problem = ""
        try:
            converted = packed_files.convert_packed(path, clip, clip_format)
        except UserError as error:
            if not reading.options.skip_corrupt:
                raise CorruptFile(str(error)) from error
            problem = str(error)
            converted = Converted(no_frames, Omitted())
        note = json.dumps({"name": clip.name, "problem": problem}) + "\n"
        # Without the zeros, so that a copy is known however it was padded.
        digest = hashlib.sha256(clip.joints[clip.joints != 0].tobytes()).digest()
        yield cache_rows(converted) | {
            "digest": np.frombuffer(digest, np.uint8)[None],
            "label": np.array([clip.label]),
            "notes": np.frombuffer(note.encode(), np.uint8),
        }


def _labels_from_zero(labels: np.ndarray, first_label: int, part: Part) -> np.ndarray:
    is_labelled = labels != NO_LABEL
    if (labels[is_labelled] < first_label).any():
        raise UserError(
            f"data.first_label is {first_label}, but {part.name} of {origin(part.files[0])} has the label "
            f"{labels[is_labelled].min()}."
        )
    return np.where(is_labelled, labels - first_label, NO_LABEL)


def _made_unique(names: Sequence[str]) -> list[str]:
    """The names, with the row added to any that has come before. `fuse` matches clips by them."""
    used = set()
    unique = []
    for row, name in enumerate(names):
        unique.append(f"{name}#{row}" if name in used else name)
        used.add(name)
    return unique
