"""Builds the splits and the spec from the config: labelled faces to train on, and pairs to verify."""

import contextlib
import dataclasses
import functools
import glob
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from core.data import Data, Screen, Source, history, limit, open_root
from core.data.folders import files_in, numbered
from core.data.images import IMAGE_SUFFIXES
from core.errors import CorruptFile, UserError
from core.paths import user_path
from projects.invreg import configs
from projects.invreg.data import groups, identities, layout, migrations, overlap, pairs, synthetic
from projects.invreg.data.crops import Cropper
from projects.invreg.data.faces import Faces, Files, PairedFaces, PairLists, Unpacked, person
from projects.invreg.data.identities import People
from projects.invreg.data.records import read_records
from projects.invreg.data.spec import FaceSpec, encode
from third_party.lfw import rfw

_log = logging.getLogger(__name__)
_LAYOUT = f"""\
  FOLDER/train.rec (and train.idx), or FOLDER/[train/ or images/]<identity>/*.jpg
  FOLDER/<name>.bin or <name>.txt, for each name in data.val_pairs and data.test_pairs
with every face aligned, unless data.detector is set.
{layout.OTHER_LAYOUTS}"""
_SCORED = ("val", "test")
_TRIED_IMAGES = 1000


def default_spec(config: ConfigDict) -> FaceSpec:
    """The sizes of the synthetic set, or else of MS1MV2."""
    people = config.data.synthetic_identities
    if people:
        return FaceSpec(identities=people, examples=people * synthetic.IMAGES_EACH)
    return FaceSpec(identities=85_742, examples=5_822_653)


def load(config: ConfigDict, spec: FaceSpec | None = None) -> Data:
    """The data for training or, given the spec of some weights, only the pairs that score them."""
    configs.check(config)
    loader = _Loader(config)
    data = loader.for_training() if spec is None else loader.for_scoring(spec)
    generated = loader.root.name if loader.is_synthetic else ""
    return dataclasses.replace(data, generated=generated, is_separated=True)


class _Loader:
    """Reads the data set that a config names.

    Attributes:
        chain: The root, and the folders below it that lead to the training faces.
        pair_lists: Those of the pair files. Without any, pairs are made from people.
    """

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.options = options = configs.table_options(config)
        self.screen = Screen(config)
        self.past = history.current()
        self.cropper = Cropper(options, self.past.is_legacy)
        self.divided = migrations.divided if self.past.is_legacy else identities.divided
        self.is_synthetic = options.synthetic_identities > 0 and not options.root
        if self.is_synthetic:
            self.root = synthetic.folder(options.synthetic_identities, options.image_size, options.cache_dir)
        else:
            self.root = open_root(config, _LAYOUT, in_place=IMAGE_SUFFIXES)
        self.chain = layout.descent(self.root)
        self.record_file = self.chain[-1] / layout.RECORD_FILE
        self.has_records = self.record_file.is_file() and not options.table
        self.pair_lists = self._read_pair_files()

    def for_training(self) -> Data:
        options = self.options
        people: dict[str, People] = {}
        if self.has_records:
            faces, roster = read_records(self.record_file, options, self.cropper, self.screen)
            names: Sequence[str] = numbered(len(faces.names))
        else:
            people = self._read_people()
            if "train" not in people:
                raise UserError(f"{self.root} has no training faces. Lay it out as\n{_LAYOUT}")
            if options.holdout and len(people) == 1 and not self.pair_lists:
                people = self.divided(people["train"], self.config)
            faces, names, roster = people["train"], people["train"].names, people["train"].roster()
        if len(np.unique(faces.labels)) < 2:
            raise UserError(f"{self.root} has faces of fewer than two people. Lay it out as\n{_LAYOUT}")
        self._report_unused(people)

        splits = self._splits(faces, people)
        spec = self._spec(names[: faces.labels.max() + 1], roster, examples=len(splits["train"]))
        return dataclasses.replace(self.screen.data(splits, spec), listed=people)

    def for_scoring(self, spec: FaceSpec) -> Data:
        people = {} if self.pair_lists or self.has_records else self._read_people()
        if list(people) == ["train"]:
            people = {"test": self._people_to_score(people["train"], spec)}
        return self.screen.data(self._splits(None, people), spec)

    def _splits(self, faces: Faces | None, people: dict[str, People]) -> dict[str, Source]:
        """The sources, without leaks and within `data.limit`."""
        options = self.options
        train: Source | None = faces
        pair_lists = self.pair_lists or self._make_pairs(people)
        if not self.is_synthetic:
            train, pair_lists = overlap.separated(faces, pair_lists, options, self.screen)
        splits = {} if train is None else {"train": limit(train, options.limit)}
        for split, by_group in pair_lists.items():
            kept = {group: pair_list.limited(options.limit) for group, pair_list in by_group.items()}
            for group, (store, _, same, *_) in kept.items():
                origin = store.files.root if isinstance(store, Files) else store.path
                counts = f"{same.sum()} genuine and {len(same) - same.sum()} impostor"
                _log.info("Pairs of %s/%s: %s, from %s.", split, group, counts, origin)
            names = list({name for x in kept.values() if x.shown is not None for name in x.shown})
            splits[split] = PairedFaces(kept, self.cropper, groups.groups_by_name(options, self.chain, names))
        if not (self.is_synthetic or self.cropper.detector):
            for source in splits.values():
                _try_reading(source)
        return splits

    def _report_unused(self, people: dict[str, People]) -> None:
        if self.pair_lists:
            unused = [name for split in people.keys() - {"train"} for name in people[split].names]
            self.screen.pass_over("val or test identities, since pair files give the scores", sorted(unused))
        elif not self.is_synthetic:
            advice = "To score on them, name them in data.test_pairs."
            self.screen.pass_over("pair files", map(str, pairs.likely_pair_files(self.chain)), advice)
        records = [path for folder in self.chain for path in files_in(folder, "*.rec")]
        others = [str(path) for path in records if path != self.record_file]
        self.screen.pass_over("record files", others, f"Only {layout.RECORD_FILE} is read.")

    def _read_pair_files(self) -> PairLists:
        options = self.options
        files = {x: pairs.find_groups(options[f"{x}_pairs"], self.chain, f"data.{x}_pairs") for x in _SCORED}
        if options.holdout and not any(files.values()):  # RFW's lists are better than pairs of our making.
            files["test"] = rfw.pair_lists(self.chain)
        lists: PairLists = {}
        for split, by_group in files.items():
            for group, path in by_group.items():
                opened = pairs.open_pairs(path, options, self.root, options[f"{split}_folds"])
                if self.is_synthetic and path.parent == self.root and isinstance(opened.store, Unpacked):
                    shown = synthetic.shown(options.synthetic_identities, group.removeprefix("synthetic_"))
                    opened = opened._replace(shown=shown[opened.store.numbers].astype(str))
                lists.setdefault(split, {})[group] = pairs.scorable(opened, path, self.cropper, self.screen)
        return lists

    def _read_people(self) -> dict[str, People]:
        options = self.options
        wanted = None
        if options.train_folds:
            test_lists = self.pair_lists.get("test", {}).values()
            wanted = pairs.people_in(test_lists, options.train_folds, options.encoding)
        if self.past.is_legacy and not options.table:
            scored = options.holdout > 0 and not self.pair_lists
            return migrations.read_people(self.chain, options, self.screen, wanted, scored)
        people = identities.read_people(options, self.root, self._read_otherwise(), self.cropper, self.screen)
        if wanted is not None and "train" in people:
            train = people["train"]
            is_outside = np.array([person(name) not in wanted for name in train.names], bool)
            people["train"] = train.without(is_outside, "identities outside data.train_folds", self.screen)
        return people

    def _read_otherwise(self) -> list[str]:
        """Patterns for the pair files, the table of groups, and folders that only hold the pairs' images."""
        paths = [*pairs.likely_pair_files(self.chain), *groups.group_tables(self.options, self.chain)]
        for by_group in self.pair_lists.values():
            for store, _, _, _, file in by_group.values():
                paths += [file] if file else []
                if isinstance(store, Files) and not self.options.table:
                    paths += layout.branch_to(store.files.root, self.chain, self.options.label_level)
        root = self.root.absolute()
        inside = [path.absolute().relative_to(root) for path in paths if path.absolute().is_relative_to(root)]
        return [f"/{glob.escape(str(path))}" for path in inside]

    def _people_to_score(self, people: People, spec: FaceSpec) -> People:
        """Of a set without splits, its hold-out if the weights were trained on the rest, or else all."""
        may_overlap = self.options.overlap == "any"
        if self.past.is_legacy or may_overlap:  # Without a record to go by, the roster tells.
            sides = self.divided(people, self.config)
            if "test" in sides and sides["train"].roster() == spec.get("roster"):
                return sides["test"]
        if (self.past.is_legacy or self.past.recognises) and not may_overlap:
            raise UserError(
                f"The weights do not record whom they were trained on, and {self.root} has no test split.\n"
                "If they were trained on none of its people, set data.overlap=any."
            )
        hashes = functools.partial(people.store.hashes, self.options.cache_dir)
        if not may_overlap and self.past.is_training_set(people.inputs(), hashes):
            return self.divided(people, self.config).get("test", people)
        return people

    def _make_pairs(self, people: dict[str, People]) -> PairLists:
        pair_lists = {}
        for split in filter(people.__contains__, _SCORED):
            distinct = people[split]
            if not self.past.is_legacy:  # A picture and its copy would make a pair that cannot fail.
                hashes = distinct.store.hashes(self.options.cache_dir)
                is_first = np.isin(np.arange(len(hashes)), np.unique(hashes, return_index=True)[1])
                copies = distinct.inputs().where(~is_first)
                self.screen.pass_over("second copies of scored pictures", copies.paths())
                distinct = distinct.where(is_first)
            pair_list = pairs.make_pairs(distinct)
            if pair_list is None:
                _log.warning("There is no %s score: pairs need two people, one with two images.", split)
            else:
                pair_lists[split] = {"held_out": pair_list}
        return pair_lists

    def _spec(self, names: Sequence[str], roster: str, examples: int) -> FaceSpec:
        spec = FaceSpec(identities=len(names), examples=examples, roster=roster)
        if not self.past.is_legacy:
            spec["refuses_photographs"] = True
        known = synthetic.groups(len(names)) if self.is_synthetic else None
        if self.options.groups:
            known = groups.known_groups(self.options, self.chain, names)
        if known is not None:
            spec["groups"] = encode(known)

        given = []
        for entry in self.config.partition.initial:
            given += groups.read_partitions(user_path(entry), len(names), roster)
        if self.config.partition.use_groups:
            if known is None:
                raise UserError("partition.use_groups needs data.groups.")
            given.append(known)
        if given:
            spec["given_partitions"] = [encode(partition) for partition in given]
        return spec


def _try_reading(source: Source) -> None:
    """Photographs are refused when they are read, and that is better now than in the middle of training."""
    for index in np.unique(np.linspace(0, len(source) - 1, _TRIED_IMAGES, dtype=np.int64)):
        with contextlib.suppress(CorruptFile):  # Whoever needs the file reports that.
            source.read(index[None], None)
