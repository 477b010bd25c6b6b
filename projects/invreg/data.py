"""Builds the splits and the spec: labelled faces to train on, and pairs to verify."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.config import data_root
from core.data import Data, Source, Spec, limit
from core.data.archives import unpacked
from core.data.cache import cached_arrays
from core.data.folders import scan_classes, subfolders, walk
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError
from projects.invreg import configs, synthetic
from projects.invreg.faces import Faces, Files, PairedFaces, PairList, Records
from projects.invreg.pairs import descent, find_pair_file, open_pairs
from third_party import lfw, recordio

_log = logging.getLogger(__name__)
_LAYOUT = """\
  FOLDER/train.rec (and train.idx), or FOLDER/[train/ or images/]<identity>/*.jpg
  FOLDER/<name>.bin or <name>.txt, for each name in data.val_pairs and data.test_pairs
with every face aligned."""
_LABEL_LIMIT = 2**24
"""RecordIO's float32 labels are exact up to here."""


def default_spec(config: ConfigDict) -> Spec:
    """The sizes of the synthetic set, or else of MS1MV2."""
    if people := config.data.synthetic_identities:
        return {"identities": people, "examples": people * synthetic.IMAGES_EACH}
    return {"identities": 85_742, "examples": 5_822_653}


def load(config: ConfigDict, spec: Spec | None = None) -> Data:
    """The data for training or, given the spec of some weights, only the pairs that score them."""
    configs.check(config)
    generated = config.data.synthetic_identities and not config.data.root
    root = (
        synthetic.folder(config) if generated else unpacked(data_root(config, _LAYOUT), config.data.cache_dir)
    )
    splits: dict[str, Source] = {}
    for split in ("val", "test"):
        if lists := _pair_lists(config, root, split):
            splits[split] = PairedFaces(lists, config.data.image_size)
    if spec is not None:
        return Data(splits, spec)

    records = [path for folder in descent(root) if (path := folder / "train.rec").is_file()]
    faces, roster = _from_records(config, records[0]) if records else _from_folders(config, root)
    identities = int(faces.labels.max(initial=-1)) + 1
    if identities < 2:
        raise UserError(f"{root} has faces of fewer than two people. Lay it out as\n{_LAYOUT}")
    train = limit(faces, config.data.limit)
    found = {
        "identities": identities,
        "examples": len(train),
        "roster": hashlib.sha256(roster).hexdigest()[:16],
    }
    return Data({"train": train} | splits, found)


def _pair_files(config: ConfigDict, root: Path, split: str) -> list[Path]:
    return [find_pair_file(str(name), root, f"data.{split}_pairs") for name in config.data[f"{split}_pairs"]]


def _pair_lists(config: ConfigDict, root: Path, split: str) -> dict[str, PairList]:
    lists = {}
    for path in _pair_files(config, root, split):
        store, pairs, same = open_pairs(path, config.data.cache_dir, root, config.data[f"{split}_folds"])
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


def _from_records(config: ConfigDict, path: Path) -> tuple[Faces, bytes]:
    def chunks() -> Iterator[dict[str, np.ndarray]]:
        _log.info("Reading the labels of %s, once.", path)
        offsets = recordio.image_offsets(path)
        with path.open("rb", buffering=0) as file:
            labels = np.fromiter((recordio.read_record(file, int(x)).labels[0] for x in offsets), np.float32)
        if len(wrong := np.flatnonzero(~((labels >= 0) & (labels < _LABEL_LIMIT)))):
            raise UserError(
                f"{path}: the record at byte {offsets[wrong[0]]} has the label {labels[wrong[0]]}."
            )
        yield {"offsets": offsets, "labels": labels.astype(np.int64)}

    inputs = [file for file in (path, path.with_suffix(".idx")) if file.exists()]
    arrays = cached_arrays(config.data.cache_dir, "records", inputs, chunks)
    faces = Faces(Records(path, arrays["offsets"]), arrays["labels"], config.data.image_size)
    return faces, np.bincount(faces.labels).tobytes()


def _people(config: ConfigDict, root: Path, split: str, folds: tuple[int, ...]) -> set[str]:
    """The people whom some folds of a split's text files name."""
    files = [path for path in _pair_files(config, root, split) if path.suffix.lower() != ".bin"]
    faces = (face for path in files for pair in lfw.read_pairs(path, folds) for face in pair[:2])
    return {Path(face.name).parent.name if face.number is None else face.name for face in faces}


def _from_folders(config: ConfigDict, root: Path) -> tuple[Faces, bytes]:
    folder = descent(root)[-1]
    people = subfolders(folder)
    if config.data.train_folds:
        people = sorted(set(people) & _people(config, root, "test", config.data.train_folds))
    if (least := config.data.min_images) > 1:
        people = [name for name in people if len([*walk(folder / name, IMAGE_SUFFIXES)]) >= least]
    for split in ("val", "test"):
        if seen := set(people) & _people(config, root, split, config.data[f"{split}_folds"]):
            _log.warning(
                "%d people of the %s pairs are trained on, which flatters its scores.", len(seen), split
            )
    files, labels = scan_classes(folder, people, IMAGE_SUFFIXES, ignore_others=True)
    return Faces(Files(files), labels, config.data.image_size), repr(people).encode()
