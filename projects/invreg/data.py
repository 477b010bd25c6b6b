"""Builds the splits and the spec: labelled faces to train on, and pairs to verify."""

import functools
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Data, Screen, Source, Spec, limit, open_root
from core.data.cache import cached_arrays
from core.data.folders import composed, numbered
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError, abridge
from projects.invreg import configs, groups, identities, synthetic
from projects.invreg.faces import Faces, Files, PairedFaces, PairList, Records, decode_face
from projects.invreg.identities import People
from projects.invreg.pairs import descent, find_pairs, open_pairs
from third_party import lfw, recordio

_log = logging.getLogger(__name__)
_LAYOUT = """\
  FOLDER/train.rec (and train.idx), or FOLDER/[train/ or images/]<identity>/*.jpg
  FOLDER/<name>.bin or <name>.txt, for each name in data.val_pairs and data.test_pairs
with every face aligned."""
_SPARSE_LABELS = 400_000
"""Labels may exceed the number of records up to here, as in a sample of the largest public sets."""


def default_spec(config: ConfigDict) -> Spec:
    """The sizes of the synthetic set, or else of MS1MV2."""
    if people := config.data.synthetic_identities:
        return {"identities": people, "examples": people * synthetic.IMAGES_EACH}
    return {"identities": 85_742, "examples": 5_822_653}


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, only the pairs that score them."""
    configs.check(config)
    generated = config.data.synthetic_identities and not config.data.root
    root = synthetic.folder(config) if generated else open_root(config, _LAYOUT, in_place=IMAGE_SUFFIXES)
    screen = Screen(config)
    lists = {split: _pair_lists(config, root, split, screen) for split in ("val", "test")}
    generator = root.name if generated else ""
    records = [path for folder in descent(root) if (path := folder / "train.rec").is_file()]
    makes_pairs = config.data.holdout > 0 and not records and not any(lists.values())
    if spec is None or makes_pairs:
        if records:
            faces, roster = _from_records(config, records[0], screen)
            names = numbered(int(faces.labels.max(initial=-1)) + 1)
        else:
            faces, names, made = _from_folders(config, root, screen, spec, makes_pairs)
            roster = repr(names).encode()
            lists = lists | made
    splits: dict[str, Source] = {
        x: PairedFaces(own, config.data.image_size) for x, own in lists.items() if own
    }
    if spec is not None:
        return screen.data(splits, spec, generator)

    count = int(faces.labels.max(initial=-1)) + 1
    if count < 2:
        raise UserError(f"{root} has faces of fewer than two people. Lay it out as\n{_LAYOUT}")
    train = limit(faces, config.data.limit)
    found = {"identities": count, "examples": len(train), "roster": _short_hash(roster)}
    found |= groups.spec_entries(config, names[:count], bool(generated))
    return screen.data({"train": train} | splits, found, generator)


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _pair_files(config: ConfigDict, root: Path, split: str) -> list[tuple[str, Path]]:
    """Each group's name and file. Where pairs would otherwise be made, RFW's own lists are taken."""
    names = config.data[f"{split}_pairs"]
    if split == "test" and config.data.holdout and not (names or config.data.val_pairs):
        return list(lfw.rfw_lists(descent(root)).items())
    return [find_pairs(str(name), root, f"data.{split}_pairs") for name in names]


def _pair_lists(config: ConfigDict, root: Path, split: str, screen: Screen) -> dict[str, PairList]:
    lists = {}
    for group, path in _pair_files(config, root, split):
        store, pairs, same = open_pairs(path, config.data.cache_dir, root, config.data[f"{split}_folds"])
        inputs = store.files if isinstance(store, Files) else [path]
        intact = screen.records("faces", inputs, len(store), functools.partial(decode_face, store))[
            pairs
        ].all(1)
        pairs, same = pairs[intact], same[intact]
        if group in lists:
            raise UserError(f"data.{split}_pairs has two files named {group}, which names their results.")
        if set(same.tolist()) != {0, 1}:
            raise UserError(
                f"To be scored, {path} must label every pair, and have genuine and impostor ones."
            )
        if config.data.limit:
            kinds = (np.flatnonzero(same == kind)[: max(1, config.data.limit // 2)] for kind in (0, 1))
            kept = np.sort(np.concatenate([*kinds]))
            pairs, same = pairs[kept], same[kept]
        lists[group] = PairList(store, pairs, same)
    return lists


def _from_records(config: ConfigDict, path: Path, screen: Screen) -> tuple[Faces, bytes]:
    inputs, cache_dir = [path, path.with_suffix(".idx")], config.data.cache_dir
    offsets = cached_arrays(
        cache_dir, "image-offsets", inputs, lambda: [{"all": recordio.image_offsets(path)}]
    )["all"]
    store = Records(path, offsets)
    if not (
        intact := screen.records("records", inputs, len(store), functools.partial(decode_face, store))
    ).all():
        store = Records(path, offsets[intact])

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Reading the labels of %s, once.", path)
        with path.open("rb", buffering=0) as file:
            found = (recordio.read_record(file, int(offset)).labels for offset in store.offsets)
            table = np.fromiter(((x[0], len(x)) for x in found), (np.float32, 2))
            yield {"all": table[:, 0], "most": table[:, 1].max(initial=0, keepdims=True)}

    screen.layout = f"the records of {path}"
    cached = cached_arrays(cache_dir, f"first-labels-{len(store)}", inputs, chunks)
    labels = cached["all"]
    if cached["most"][0] > 2:  # InsightFace's own records may have two.
        screen.pass_over("files' labels after each record's first", [str(path)])
    if labels.max(initial=0) > 2**24:
        _log.warning(
            "%s has labels above 2²⁴, where float32 cannot tell neighbouring identities apart.", path
        )
    count = recordio.identity_count(path) or max(len(store), _SPARSE_LABELS)
    if len(wrong := np.flatnonzero(~((labels >= 0) & (labels < count) & (labels == np.floor(labels))))):
        raise UserError(
            f"{store.name(wrong[0])} has the label {labels[wrong[0]]:g}, outside the whole "
            f"numbers 0 … {count - 1}."
        )
    faces = Faces(store, np.array(labels, np.int64), config.data.image_size)
    return faces, np.bincount(faces.labels).tobytes()


def _people(config: ConfigDict, root: Path, split: str, folds: tuple[int, ...]) -> set[str]:
    """The people whom some folds of a split's text files name."""
    files = [path for _, path in _pair_files(config, root, split) if path.suffix.lower() != ".bin"]
    faces = (face for path in files for pair in lfw.read_pairs(path, folds) for face in pair[:2])
    return {composed(Path(face.name).parent.name if face.number is None else face.name) for face in faces}


def _from_folders(
    config: ConfigDict, root: Path, screen: Screen, spec: Spec | None, makes_pairs: bool
) -> tuple[Faces, list[str], dict[str, dict[str, PairList]]]:
    """The training faces, who they are, and by split any pairs that are made from other identities."""
    folder = descent(root)[-1]
    screen.layout = f"<identity>/ in {folder}"
    names = identities.identity_folders(config, folder, screen)
    if config.data.train_folds:
        wanted = _people(config, root, "test", config.data.train_folds)
        screen.pass_over(
            "identities outside data.train_folds", (x for x in names if composed(x) not in wanted)
        )
        names = [name for name in names if composed(name) in wanted]
    for split in ("val", "test"):
        listed = _people(config, root, split, config.data[f"{split}_folds"])
        if seen := {composed(name.rpartition("/")[2]) for name in names} & listed:
            _log.warning(
                "%d people of the %s pairs are trained on, which flatters its scores.", len(seen), split
            )
    people = identities.scan_people(config, folder, names, screen)
    held: dict[str, People] = {}
    if makes_pairs:
        people, held = _held_out(config, root, people, screen, spec)
    made = {split: identities.make_pairs(own) for split, own in held.items()}
    faces = Faces(Files(people.files), people.labels, config.data.image_size)
    return faces, people.names, {split: {"held_out": x} for split, x in made.items() if x}


def _held_out(
    config: ConfigDict, root: Path, people: People, screen: Screen, spec: Spec | None
) -> tuple[People, dict[str, People]]:
    """Those who are left to train on, and those to verify: the val/ and test/ folders', or else a share."""
    held = {}
    for split in ("val", "test"):
        if folder := identities.held_out_folder(descent(root), split):
            held[split] = identities.scan_people(
                config, folder, identities.identity_folders(config, folder, screen), screen
            )
            if seen := sorted(set(held[split].names) & set(people.names)):
                _log.warning("%d people of %s are trained on too: %s.", len(seen), folder, abridge(seen))
    if held:
        return people, held
    is_held = identities.choose_held_out(people, config.data.holdout, config.train.batch_size)
    trained = people.where(~is_held)
    if spec is not None and spec.get("roster") != _short_hash(repr(trained.names).encode()):
        _log.info("The weights were not trained on these identities, so pairs are made from all of them.")
        return trained, {"test": people}
    _log.info("Of %s identities, %s are held out for test pairs.", f"{len(is_held):,}", f"{is_held.sum():,}")
    return trained, {"test": people.where(is_held)}
