"""Builds the splits and the spec from the config: labelled faces to train on, and pairs to verify."""

import logging
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from ml_collections import ConfigDict

from core.data import Data, Screen, Source, class_folders, limit, open_root
from core.data.folders import composed, folders_at, numbered, split_in_name
from core.data.images import IMAGE_SUFFIXES
from core.errors import UserError, abridge
from core.paths import user_path
from projects.invreg import configs, groups, held_out, identities, layout, pairs, synthetic
from projects.invreg.crops import warn_of_photograph
from projects.invreg.faces import Faces, Files, PairedFaces, PairList, Store
from projects.invreg.identities import People
from projects.invreg.records import read_records
from projects.invreg.spec import FaceSpec, roster_hash
from third_party.lfw import rfw

_log = logging.getLogger(__name__)
_LAYOUT = """\
  FOLDER/train.rec (and train.idx), or FOLDER/[train/ or images/]<identity>/*.jpg
  FOLDER/<name>.bin or <name>.txt, for each name in data.val_pairs and data.test_pairs
with every face aligned."""
_MS1MV2 = FaceSpec(identities=85_742, examples=5_822_653)
_SCORED_SPLITS = ("val", "test")

PairLists: TypeAlias = dict[str, dict[str, PairList]]
"""By split, and then by group."""


class _TrainingSet(NamedTuple):
    """Images with their `labels` [N], the identities' `names`, and the spec's hash of those."""

    store: Store
    labels: np.ndarray
    names: list[str]
    roster: str


def default_spec(config: ConfigDict) -> FaceSpec:
    """The sizes of the synthetic set, or else of MS1MV2."""
    people = config.data.synthetic_identities
    if people:
        return FaceSpec(identities=people, examples=people * synthetic.IMAGES_EACH)
    return _MS1MV2.copy()


def load(config: ConfigDict, spec: FaceSpec | None = None) -> Data:
    """The data for training or, given the spec of some weights, only the pairs that score them."""
    configs.check(config)
    return _Loader(config).load(spec)


class _Loader:
    """Reads the data set that a config names.

    Attributes:
        chain: The root, and the folders below it that lead to the training faces.
        pair_files: By split and then by group.
        makes_pairs: Whether pairs come from held-out identities, since no file has any.
    """

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.label_rules = class_folders.LabelRules.from_config(config)
        self.options = config.data
        self.screen = Screen(config)
        self.is_synthetic = self.options.synthetic_identities > 0 and not self.options.root
        if self.is_synthetic:
            self.root = synthetic.folder(
                config.data.synthetic_identities, config.data.image_size, config.data.cache_dir
            )
        else:
            self.root = open_root(config, _LAYOUT, in_place=IMAGE_SUFFIXES)
        self.chain = layout.descent(self.root)
        self.record_file = self.chain[-1] / layout.RECORD_FILE
        self.pair_files = self._find_pair_files()
        self.makes_pairs = self.options.holdout > 0 and not self.pair_files and not self.record_file.is_file()

    def load(self, spec: FaceSpec | None) -> Data:
        pair_lists = self._read_pair_files()
        if spec is not None:
            if self.makes_pairs:
                pair_lists = _make_pairs(self._people_to_score(spec))
            return self._finish({}, pair_lists, spec)

        if self.record_file.is_file():
            training = self._read_records()
        else:
            people = self._scan_training_people()
            if self.makes_pairs:
                people, held = self._hold_out(people)
                pair_lists = _make_pairs(held)
            training = _TrainingSet(Files(people.files), people.labels, people.names, people.roster())
        if len(np.unique(training.labels)) < 2:
            raise UserError(f"{self.root} has faces of fewer than two people. Lay it out as\n{_LAYOUT}")
        if not self.is_synthetic:
            self._report_unused(training.store, pair_lists)

        faces = limit(Faces(training.store, training.labels, self.options.image_size), self.options.limit)
        return self._finish({"train": faces}, pair_lists, self._spec(training, examples=len(faces)))

    def _finish(self, splits: dict[str, Source], pair_lists: PairLists, spec: FaceSpec) -> Data:
        for split, by_group in pair_lists.items():
            kept = {}
            for group, pair_list in by_group.items():
                warn_of_photograph(pair_list.store.fetch(pair_list.pairs[0, 0]), self.options.image_size)
                kept[group] = pairs.limited(pair_list, self.options.limit)
                _log_pairs(split, group, kept[group])
            splits[split] = PairedFaces(kept, self.options.image_size)
        return self.screen.data(splits, spec, self.root.name if self.is_synthetic else "")

    # Pairs from files.

    def _find_pair_files(self) -> dict[str, dict[str, Path]]:
        files = {}
        for split in _SCORED_SPLITS:
            key = f"{split}_pairs"
            if self.options[key]:
                files[split] = pairs.find_groups(self.options[key], self.root, f"data.{key}")
        if not files and self.options.holdout > 0:  # RFW's own lists are better than pairs of our making.
            rfw_lists = rfw.pair_lists(self.chain)
            if rfw_lists:
                files["test"] = rfw_lists
        return files

    def _read_pair_files(self) -> PairLists:
        pair_lists: PairLists = {}
        for split, files in self.pair_files.items():
            pair_lists[split] = {}
            for group, path in files.items():
                opened = pairs.open_pairs(
                    path, self.options.cache_dir, self.root, self.options[f"{split}_folds"]
                )
                pair_lists[split][group] = pairs.scorable(opened, path, self.screen)
        return pair_lists

    # Training faces.

    def _read_records(self) -> _TrainingSet:
        options = self.options
        if options.train_folds:
            raise UserError(f"data.train_folds picks people by name, and {self.record_file} has no names.")
        if options.min_images > 1 or options.label_level > 1:
            _log.warning("data.min_images and data.label_level do not apply to %s.", self.record_file)
        store, labels = read_records(self.record_file, options.cache_dir, self.screen)
        image_counts = np.bincount(labels)
        return _TrainingSet(store, labels, numbered(len(image_counts)), roster_hash(image_counts.tobytes()))

    def _scan_training_people(self) -> People:
        folder = self.chain[-1]
        self.screen.layout = f"<identity>/ in {folder}"
        names = self._identity_folders(folder)
        if self.options.train_folds:
            wanted = pairs.people_in(self.pair_files.get("test", {}).values(), self.options.train_folds)
            left_out = [name for name in names if _person(name) not in wanted]
            self.screen.pass_over("identities outside data.train_folds", left_out)
            names = [name for name in names if _person(name) in wanted]
        for split, files in self.pair_files.items():
            seen = set(map(_person, names)) & pairs.people_in(files.values(), self.options[f"{split}_folds"])
            if seen:
                _log.warning(
                    "%d people of the %s pairs are trained on, which flatters its scores.", len(seen), split
                )
        return self._scan(folder, names)

    def _identity_folders(self, folder: Path) -> list[str]:
        names = folders_at(folder, self.label_rules.level)
        class_folders.check_names(self.label_rules, folder, names, "identities")
        return identities.with_enough_images(folder, names, self.options.min_images, self.screen)

    def _scan(self, folder: Path, names: list[str]) -> People:
        people = identities.scan_people(folder, names, self.label_rules.level, self.screen)
        class_folders.warn_of_deeper_level(self.label_rules, folder, people.files.folders(), "identities")
        return people

    def _report_unused(self, training: Store, pair_lists: PairLists) -> None:
        """Speaks of whatever else lies in the root, and of training faces that look like something else."""
        stores = [training]
        for by_group in pair_lists.values():
            stores += [pair_list.store for pair_list in by_group.values()]
        used = [store.files.root for store in stores if isinstance(store, Files)]
        layout.report_unused(self.chain, used, self.screen)
        if not self.pair_files:
            unused = map(str, pairs.likely_pair_files(self.root))
            self.screen.pass_over("pair files", unused, "To score on them, name them in data.test_pairs.")
        for folder in self.chain[1:]:
            if split_in_name(folder.name) in _SCORED_SPLITS:
                _log.warning("Training on %s, which is named like a split to be scored.", folder)
        if isinstance(training, Files):
            warn_of_photograph(training.fetch(0), self.options.image_size)

    # Pairs from held-out identities.

    def _scan_held_out_folders(self) -> dict[str, People]:
        folders = layout.held_out_folders(self.chain)
        return {
            split: self._scan(folder, self._identity_folders(folder)) for split, folder in folders.items()
        }

    def _hold_out(self, people: People) -> tuple[People, dict[str, People]]:
        """Those left to train on, and by split those to verify: the val/ and test/ folders', or a share."""
        held = self._scan_held_out_folders()
        for others in held.values():
            seen = sorted(set(others.names) & set(people.names))
            if seen:
                _log.warning(
                    "%d people of %s are trained on too: %s.", len(seen), others.files.root, abridge(seen)
                )
        if held:
            return people, held
        is_held = held_out.choose(people, self.options.holdout, self.config.train.batch_size)
        if not is_held.any():
            _log.warning("%d identities are too few to hold some out, so there is no score.", len(is_held))
            return people, {}
        _log.info(
            "Of %s identities, %s are held out for test pairs.", f"{len(is_held):,}", f"{is_held.sum():,}"
        )
        return people.where(~is_held), {"test": people.where(is_held)}

    def _people_to_score(self, spec: FaceSpec) -> dict[str, People]:
        """Those whom training held out, if the weights were trained on this set. Otherwise everyone."""
        held = self._scan_held_out_folders()
        if held:
            return held
        people = self._scan_training_people()
        is_held = held_out.choose(people, self.options.holdout, self.config.train.batch_size)
        if is_held.any() and spec.get("roster") == people.where(~is_held).roster():
            return {"test": people.where(is_held)}
        _log.warning(
            "The weights come from no run that held identities of %s out, so pairs are made from all %d. "
            "Any of them that the weights were trained on flatter the scores.",
            self.root,
            len(people.names),
        )
        return {"test": people}

    # The spec.

    def _spec(self, training: _TrainingSet, examples: int) -> FaceSpec:
        count = int(training.labels.max()) + 1
        spec = FaceSpec(identities=count, examples=examples, roster=training.roster)
        known = self._known_groups(training.names[:count])
        if known is not None:
            spec["groups"] = groups.encode(known)

        given = []
        for entry in self.config.partition.initial:
            given += groups.read_partitions(user_path(entry), count, training.roster)
        if self.config.partition.use_groups:
            if known is None:
                raise UserError("partition.use_groups needs data.groups.")
            given.append(known)
        if given:
            spec["given_partitions"] = [groups.encode(partition) for partition in given]
        return spec

    def _known_groups(self, names: list[str]) -> np.ndarray | None:
        if not self.options.groups:
            return synthetic.groups(len(names)) if self.is_synthetic else None
        if self.options.groups == "folders":
            return groups.from_folders(names)
        table = user_path(self.options.groups)
        candidates = [table] + [folder / table for folder in self.chain]
        found = [path for path in candidates if path.is_file()]
        if not found:
            raise UserError(f"data.groups: there is no {table} here or in {self.root}.")
        return groups.from_table(found[0], names)


def _person(folder: str) -> str:
    """An identity's name, as a list of pairs would write it."""
    return composed(identities.own_name(folder))


def _make_pairs(held: dict[str, People]) -> PairLists:
    pair_lists = {}
    for split, people in held.items():
        pair_list = held_out.make_pairs(people)
        if pair_list is None:
            _log.warning(
                "There is no %s score: pairs need two identities in %s, one of them with two images.",
                split,
                people.files.root,
            )
        else:
            pair_lists[split] = {"held_out": pair_list}
    return pair_lists


def _log_pairs(split: str, group: str, pair_list: PairList) -> None:
    store = pair_list.store
    origin = store.files.root if isinstance(store, Files) else store.encoded()
    genuine = int(pair_list.same.sum())
    impostors = len(pair_list.same) - genuine
    _log.info(
        "Pairs of %s/%s: %d genuine and %d impostor, from %s.", split, group, genuine, impostors, origin
    )
