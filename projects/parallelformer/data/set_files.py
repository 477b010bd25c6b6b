"""Reads packed files, which hold many clips: NTU's .npz, ST-GCN's arrays and PYSKL's pickles."""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core.data import history
from core.data.cache import cached_arrays, cached_folder, stamp
from core.data.folders import descend, files_in, numbered, walk
from core.data.packed import exists, is_folder, origin
from core.errors import CorruptFile, UserError, abridge
from projects.parallelformer.data import benchmarks, conversion
from projects.parallelformer.data.conversion import Arrays, ClipFormat, Converted, Omitted
from projects.parallelformer.data.detection import SAMPLE_SIZE, complete_format
from projects.parallelformer.data.reading import CLASS_NAMES_FILE, Found, Reader
from projects.parallelformer.data.source import Clips
from projects.parallelformer.data.spec import action_codes
from third_party import ntu, skeleton_sets
from third_party.skeleton_sets import NO_LABEL, PYSKL_AXES, STGCN_AXES, Annotations, Clip, StgcnFiles

_log = logging.getLogger(__name__)
SUFFIXES = (".npz", ".pkl", ".pickle")
"""The files that are always packed. A .npy file is packed if it has ST-GCN's labels beside it."""


class _Part(NamedTuple):
    """A named list of clips.

    Attributes:
        files: The files that it is in, with that of the joints first.
        read: Opens them, which is needed only if the cache lacks the part.
    """

    name: str
    files: Sequence[Path]
    read: Callable[[], Iterable[Clip]]


def is_npz(path: Path) -> bool:
    """Whether a file is named as NTU's prepared arrays are."""
    return path.suffix.lower() == ".npz"


def sets_at(path: Path, clip_suffixes: Collection[str]) -> list[Path]:
    """The packed files that `--input` names. There are none if it is, or holds, a file of one clip."""
    if is_folder(path):
        return [] if _has_clip_files(path, clip_suffixes) else _sets_in(descend(path, _sets_in))
    is_packed = path.suffix.lower() in SUFFIXES or skeleton_sets.labels_of(path) is not None
    return [path] if is_packed and exists(path) else []


def _sets_in(folder: Path) -> list[Path]:
    """The packed files directly in a folder, without ST-GCN's labels."""
    stgcn_arrays = [files.array for files in skeleton_sets.find_stgcn(folder).values()]
    return [*files_in(folder, "*.npz"), *stgcn_arrays, *skeleton_sets.find_pickles(folder)]


def _has_clip_files(folder: Path, suffixes: Collection[str]) -> bool:
    """Whether there is a file of one clip, at any depth. Arrays in ST-GCN's layout do not count."""
    parents = {(folder / name).parent for name in walk(folder, suffixes)}
    return any(not skeleton_sets.find_stgcn(parent) for parent in parents)


def all_clips(path: Path) -> Iterator[Clip]:
    """Every clip of a packed file, whatever its split."""
    if is_npz(path):
        for split in ("train", "test"):
            yield from (clip._replace(name=f"{split}/{clip.name}") for clip in ntu.read_npz(path, split))
    elif labels := skeleton_sets.labels_of(path):
        yield from skeleton_sets.read_stgcn(path, labels)
    else:
        yield from skeleton_sets.read_pyskl(path).clips


def full_name(path: Path, clip: Clip) -> str:
    """What messages call a clip of a packed file."""
    return f"{origin(path)}, clip {clip.name}"


def convert(path: Path, clip: Clip, clip_format: ClipFormat) -> tuple[Converted, str]:
    """A packed file's clip and "" or, for one that `data.skip_corrupt` skips, no frames and the reason."""
    # Whoever prepares an .npz file centres it, and upstream uses it as it is.
    centre = clip_format.centre_arrays and not is_npz(path)
    try:
        return conversion.convert(clip._replace(name=full_name(path, clip)), clip_format, centre=centre), ""
    except CorruptFile as error:
        if not clip_format.config.data.skip_corrupt:
            raise
        no_frames = np.zeros((0, clip_format.bodies, clip_format.layout.joints, 3), np.float32)
        return Converted(no_frames, Omitted()), str(error)


def read_file(reader: Reader, path: Path) -> Found:
    """The data set in an .npz file or a pickle."""
    return _read_npz(reader, path) if is_npz(path) else _read_pyskl(reader, [path])


def read_folder(reader: Reader, root: Path, clip_suffixes: Collection[str]) -> Found | None:
    """The packed data set under `root`; None if its clips are files of their own."""
    has_clip_files = _has_clip_files(root, clip_suffixes)
    if not has_clip_files:
        root = descend(root, _sets_in)
    # A prepared file wins over the raw NTU recordings that it was made from.
    may_be_npz = reader.options.dataset == "ntu" or not has_clip_files
    if may_be_npz and (npz := benchmarks.choose_npz(root, reader.options.split)):
        _report_other_files(reader, root, [npz])
        return _read_npz(reader, npz)
    if has_clip_files:
        return None
    if stgcn_files := skeleton_sets.find_stgcn(root):
        return _read_stgcn(reader, root, stgcn_files)
    if pickles := skeleton_sets.find_pickles(root):
        _report_other_files(reader, root, pickles)
        return _read_pyskl(reader, pickles)
    return None


def _report_other_files(reader: Reader, root: Path, used: Sequence[Path]) -> None:
    others = [path for path in files_in(root, "*") if path not in used and path.name != CLASS_NAMES_FILE]
    reader.screen.pass_over("files beside the set", [origin(path) for path in others])


def _read_npz(reader: Reader, path: Path) -> Found:
    reader.screen.layout = f"the arrays x_train, y_train, x_test and y_test of {path}"
    parts = {
        split: _Part(f"x_{split}", [path], functools.partial(ntu.read_npz, path, split))
        for split in ("train", "test")
    }
    splits = _read_parts(reader, path, parts, list(itertools.islice(all_clips(path), SAMPLE_SIZE)))
    other_arrays, one_hot_width = ntu.describe_npz(path)
    reader.screen.pass_over("arrays of the .npz file", other_arrays)
    # One-hot labels count from 0, and tell of the classes that no clip has.
    if one_hot_width and reader.options.first_label == 1:
        raise UserError(f"{path} has one-hot labels, so data.first_label must be 0.")
    classes = reader.class_names(path.parent, action_codes(one_hot_width or _class_count(reader, splits)))
    return Found(splits, classes, has_splits=True, as_stored=True)


def _read_stgcn(reader: Reader, root: Path, files_of: dict[str, StgcnFiles]) -> Found:
    parts = {
        split: _Part(name, files_of[name], functools.partial(skeleton_sets.read_stgcn, *files_of[name]))
        for split, name in benchmarks.choose_parts(list(files_of), reader.options, root).items()
    }
    _report_other_files(reader, root, [file for part in parts.values() for file in part.files])
    sample = list(itertools.islice(next(iter(parts.values())).read(), SAMPLE_SIZE))
    splits = _read_parts(reader, root, parts, sample, STGCN_AXES)
    return _with_classes(reader, "ST-GCN's arrays and labels", root, parts, splits)


def _read_pyskl(reader: Reader, files: list[Path]) -> Found:
    load = functools.cache(skeleton_sets.read_pyskl)
    indexes = {path: _index_of(path, load, reader.options.cache_dir) for path in files}
    where = files[0] if len(files) == 1 else files[0].parent
    if len(files) > 1 and any(index.lists for index in indexes.values()):
        raise UserError(f"{where} has {abridge([path.name for path in files])}. Give one as data.root.")

    def clips_of(path: Path, part: str) -> list[Clip]:
        """In the file's order."""
        names = set(indexes[path].lists.get(part, indexes[path].names))
        return [clip for clip in load(path).clips if clip.name in names]

    # A pickle without lists is one, which has the file's name.
    file_of = {part: path for path in files for part in indexes[path].lists or [path.stem]}
    chosen = benchmarks.choose_parts(list(file_of), reader.options, where)
    parts = {
        split: _Part(name, [file_of[name]], functools.partial(clips_of, file_of[name], name))
        for split, name in chosen.items()
    }
    for path, (names, lists, _) in indexes.items():
        listed = {name for part in chosen.values() for name in (lists or {path.stem: names}).get(part, ())}
        unlisted, absent = sorted(set(names) - listed), sorted(listed - set(names))
        reader.screen.pass_over("clips outside the chosen splits", unlisted, "See data.parts.")
        reader.screen.pass_over("names in the splits that no clip has", absent)

    sample = indexes[next(iter(parts.values())).files[0]].sample
    splits = _read_parts(reader, where, parts, sample, PYSKL_AXES)
    return _with_classes(reader, "the annotations", where, parts, splits)


class _Index(NamedTuple):
    """A pickle's clips' names, its lists of those, and some evenly spaced clips."""

    names: list[str]
    lists: dict[str, list[str]]
    sample: list[Clip]


def _index_of(path: Path, load: Callable[[Path], Annotations], cache_dir: str) -> _Index:
    """It is cached, so that only the first run loads the whole pickle."""

    def write(folder: Path) -> None:
        clips, lists = load(path)
        sample = clips[:: max(1, len(clips) // SAMPLE_SIZE)]
        np.savez(folder / "sample.npz", *(clip.joints for clip in sample))
        has_scores = any(clip.has_confidence for clip in sample)
        facts = {"names": [clip.name for clip in clips], "lists": lists, "has_scores": has_scores}
        (folder / "facts.json").write_text(json.dumps(facts))

    folder = cached_folder(cache_dir, f"pickle-facts-{stamp([path])}", write)
    facts = json.loads((folder / "facts.json").read_text())
    with np.load(folder / "sample.npz") as arrays:
        sample = [Clip("", joints, NO_LABEL, PYSKL_AXES, facts["has_scores"]) for joints in arrays.values()]
    return _Index(facts["names"], facts["lists"], sample)


def _with_classes(
    reader: Reader, kind: str, where: Path, parts: dict[str, _Part], splits: dict[str, Clips]
) -> Found:
    """The end of reading ST-GCN's and PYSKL's layouts, whose labels are numbers."""
    origins = ", ".join(f"{split} from {part.name}" for split, part in parts.items())
    reader.screen.layout = f"{kind} in {where}: {origins}"
    default_names = action_codes if reader.options.dataset == "ntu" else numbered
    folder = where.parent if where.is_file() else where
    classes = reader.class_names(folder, default_names(_class_count(reader, splits)))
    return Found(splits, classes, has_splits=list(parts) != ["train"])


def _class_count(reader: Reader, splits: dict[str, Clips]) -> int:
    """One more than the largest label, unless it is unclear which label is the first."""
    labels = np.concatenate([clips.labels for clips in splits.values()])
    if reader.options.first_label < 0 and 0 not in labels and 1 in labels:
        history.refuse("No clip has the label 0. Set data.first_label to 1 or 0, whichever they count from.")
    return 1 + int(labels.max())


def _read_parts(
    reader: Reader, where: Path, parts: dict[str, _Part], sample: list[Clip], documented_axes: str = ""
) -> dict[str, Clips]:
    """A source for each split, in the format that a `sample` of clips shows. Empty splits are left out."""
    complete_format(reader.clip_format, sample, where, documented_axes)
    splits = {}
    for split, part in parts.items():
        if clips := _read_part(reader, split, part):
            splits[split] = clips
        else:
            _log.warning("%s has no usable clips in %s.", origin(part.files[0]), part.name)
    if not splits:
        file = next(iter(parts.values())).files[0]
        raise UserError(f"{origin(file)} has no clips with anybody in them.")
    reader.screen.benchmark = benchmarks.is_benchmark(reader.options, where, splits)
    return splits


def _read_part(reader: Reader, split: str, part: _Part) -> Clips | None:
    """The part's clips that have somebody in them."""
    arrays = _cached_part(reader, part)
    if "label" not in arrays:
        return None

    notes = [json.loads(line) for line in arrays["notes"].tobytes().splitlines()]
    problems = [note["problem"] for note in notes]
    if all(problems):  # That is a mistake in the config rather than in the clips.
        raise CorruptFile(problems[0])
    for problem in filter(None, problems):
        _log.warning("Skipped: %s", problem)
        reader.screen.skipped.append(problem)

    stored, first = np.array(arrays["label"]), max(0, reader.options.first_label)
    if first == 1 and 0 in stored:
        raise UserError(f"data.first_label is 1, but {part.name} of {origin(part.files[0])} has the label 0.")
    labels = np.where(stored == NO_LABEL, NO_LABEL, stored - first)
    titles, used = [], set()
    for row, note in enumerate(notes):  # `fuse` matches clips by their titles, so those must differ.
        titles.append(f"{note['name']}#{row}" if note["name"] in used else note["name"])
        used.add(note["name"])

    clips = reader.source(arrays, labels, names=split, titles=titles, digests=arrays["digest"])
    is_empty = arrays["length"] == 0
    empty_names = [clips.name(row) for row in np.flatnonzero(is_empty).tolist() if not problems[row]]
    reader.screen.pass_over("clips with nobody in them", empty_names)
    return clips.only(~is_empty)


def _cached_part(reader: Reader, part: _Part) -> Arrays:
    """Each clip's arrays with its "label" and "digest", and in "notes" its name and any problem as JSON."""

    def convert_all() -> Iterator[Arrays]:
        _log.info("Converting %s of %s, once.", part.name, origin(part.files[0]))
        for clip in part.read():
            converted, problem = convert(part.files[0], clip, reader.clip_format)
            note = json.dumps({"name": clip.name, "problem": problem}) + "\n"
            # Without the zeros, so that a copy is known however it was padded.
            digest = hashlib.sha256(clip.joints[clip.joints != 0].tobytes()).digest()
            yield converted.arrays() | {
                "digest": np.frombuffer(digest, np.uint8)[None],
                "label": np.array([clip.label]),
                "notes": np.frombuffer(note.encode(), np.uint8),
            }

    # A part's name is the file's text, and may not suit a folder.
    key = hashlib.sha256(repr((part.name, reader.options.skip_corrupt)).encode()).hexdigest()[:8]
    cache_name = f"part-{key}-{reader.clip_format.cache_key}"
    return cached_arrays(reader.options.cache_dir, cache_name, part.files, convert_all)
