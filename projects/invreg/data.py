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
from core.data.folders import composed, scan_classes, subfolders, walk
from core.data.images import IMAGE_SUFFIXES, decode_image
from core.errors import UserError
from projects.invreg import configs, synthetic
from projects.invreg.faces import Faces, Files, PairedFaces, PairList, Records, decode_face
from projects.invreg.pairs import descent, find_pair_file, open_pairs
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
    splits: dict[str, Source] = {}
    for split in ("val", "test"):
        if lists := _pair_lists(config, root, split, screen):
            splits[split] = PairedFaces(lists, config.data.image_size)
    generator = root.name if generated else ""
    if spec is not None:
        return Data(splits, spec, screen.skipped, generator)

    records = [path for folder in descent(root) if (path := folder / "train.rec").is_file()]
    faces, roster = (
        _from_records(config, records[0], screen) if records else _from_folders(config, root, screen)
    )
    identities = int(faces.labels.max(initial=-1)) + 1
    if identities < 2:
        raise UserError(f"{root} has faces of fewer than two people. Lay it out as\n{_LAYOUT}")
    train = limit(faces, config.data.limit)
    found = {
        "identities": identities,
        "examples": len(train),
        "roster": hashlib.sha256(roster).hexdigest()[:16],
    }
    return Data({"train": train} | splits, found, screen.skipped, generator)


def _pair_files(config: ConfigDict, root: Path, split: str) -> list[Path]:
    return [find_pair_file(str(name), root, f"data.{split}_pairs") for name in config.data[f"{split}_pairs"]]


def _pair_lists(config: ConfigDict, root: Path, split: str, screen: Screen) -> dict[str, PairList]:
    lists = {}
    for path in _pair_files(config, root, split):
        store, pairs, same = open_pairs(path, config.data.cache_dir, root, config.data[f"{split}_folds"])
        inputs = store.files if isinstance(store, Files) else [path]
        intact = screen.records("faces", inputs, len(store), functools.partial(decode_face, store))[
            pairs
        ].all(1)
        pairs, same = pairs[intact], same[intact]
        if path.stem in lists:
            raise UserError(f"data.{split}_pairs has two files named {path.stem}, which names their results.")
        if set(same.tolist()) != {0, 1}:
            raise UserError(
                f"To be scored, {path} must label every pair, and have genuine and impostor ones."
            )
        if config.data.limit:
            kinds = (np.flatnonzero(same == kind)[: max(1, config.data.limit // 2)] for kind in (0, 1))
            kept = np.sort(np.concatenate([*kinds]))
            pairs, same = pairs[kept], same[kept]
        lists[path.stem] = PairList(store, pairs, same)
    return lists


def _from_records(config: ConfigDict, path: Path, screen: Screen) -> tuple[Faces, bytes]:
    inputs, cache_dir = [path, path.with_suffix(".idx")], config.data.cache_dir
    offsets = cached_arrays(cache_dir, "offsets", inputs, lambda: [{"all": recordio.image_offsets(path)}])[
        "all"
    ]
    store = Records(path, offsets)
    if not (
        intact := screen.records("records", inputs, len(store), functools.partial(decode_face, store))
    ).all():
        store = Records(path, offsets[intact])

    def chunks() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Reading the labels of %s, once.", path)
        with path.open("rb", buffering=0) as file:
            found = (recordio.read_record(file, int(offset)).labels[0] for offset in store.offsets)
            yield {"all": np.fromiter(found, np.float32)}

    labels = cached_arrays(cache_dir, f"labels-{len(store)}", inputs, chunks)["all"]
    count = recordio.identity_count(path) or max(len(store), _SPARSE_LABELS)
    if len(wrong := np.flatnonzero(~((labels >= 0) & (labels < count)))):
        raise UserError(
            f"{store.name(wrong[0])} has the label {labels[wrong[0]]:g}, outside 0 … {count - 1}."
        )
    faces = Faces(store, np.array(labels, np.int64), config.data.image_size)
    return faces, np.bincount(faces.labels).tobytes()


def _people(config: ConfigDict, root: Path, split: str, folds: tuple[int, ...]) -> set[str]:
    """The people whom some folds of a split's text files name."""
    files = [path for path in _pair_files(config, root, split) if path.suffix.lower() != ".bin"]
    faces = (face for path in files for pair in lfw.read_pairs(path, folds) for face in pair[:2])
    return {composed(Path(face.name).parent.name if face.number is None else face.name) for face in faces}


def _from_folders(config: ConfigDict, root: Path, screen: Screen) -> tuple[Faces, bytes]:
    folder = descent(root)[-1]
    people = subfolders(folder)
    if config.data.train_folds:
        wanted = _people(config, root, "test", config.data.train_folds)
        people = [name for name in people if composed(name) in wanted]
    if (least := config.data.min_images) > 1:
        people = [name for name in people if len([*walk(folder / name, IMAGE_SUFFIXES)]) >= least]
    for split in ("val", "test"):
        if seen := set(map(composed, people)) & _people(config, root, split, config.data[f"{split}_folds"]):
            _log.warning(
                "%d people of the %s pairs are trained on, which flatters its scores.", len(seen), split
            )
    files, labels = scan_classes(folder, people, IMAGE_SUFFIXES, ignore_others=True)
    intact = screen.files("images", files, decode_image)
    return Faces(Files(files.where(intact)), labels[intact], config.data.image_size), repr(people).encode()
