"""Loads a job's data, in the light of what its run or its weights were trained on."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator

from ml_collections import ConfigDict

from core import distributed, migrations
from core.backbones.describing import remembering
from core.config import differences
from core.config.base import HARMLESS_KEYS
from core.data import Data, Screen, Spec
from core.data.history import History, following
from core.datasets import fingerprints, leaks
from core.distributed.group import node_leader_first, patiently
from core.errors import UserError
from core.launch.config_files import saved_config
from core.launch.job import Job
from core.storage import Header, Weights

FINGERPRINT_VERSION = 3


def training_data(job: Job) -> tuple[Data, str]:
    """The data of a new, resumed or branched run, and the record of what it has been trained on before."""
    saved = job.saved_header
    if saved:
        past = History(saved.get("trained_on", ""), is_legacy=_is_legacy(saved), spec=saved["spec"])
        return _load(job, job.config, past), past.record
    if not job.config.init.weights:
        return _load(job, job.config, History()), ""
    weights = job.read_weights(job.config.init.weights)
    past = dataclasses.replace(_history_of(job, weights), is_legacy=False, is_initial=True, spec=weights.spec)
    data = _load(job, job.config, past)
    _check_hold_out(job, weights, data, past)
    return data, past.record


def data_for(job: Job, weights: Weights, *, to_score: bool) -> Data:
    """The data as trained weights need it: to be scored on or, for an audit, as in training."""
    past = dataclasses.replace(_history_of(job, weights), spec=weights.spec)
    data = _load(job, job.config, past, weights.spec if to_score else None)
    if to_score:
        _check_hold_out(job, weights, data, past)
        if past.has_held_out and weights.project and not weights.header:
            # Fine-tuned elsewhere, they may have been trained on all of the training split.
            splits = {name: split for name, split in data.splits.items() if name != "val"}
            return dataclasses.replace(data, splits=splits)
    return data


def _load(job: Job, config: ConfigDict, past: History, spec: Spec | None = None) -> Data:
    """Each node's first process builds its caches. The spec of `past` describes the pretrained backbones."""
    past.overlap = config.data.overlap
    with node_leader_first(), remembering(past.spec), following(past):
        data = job.project.load_data(config, spec)
        if data.generated or data.benchmark or data.is_separated:
            return data
        screen = Screen(config)
        splits = screen.separate(data.splits)
    if not screen.passed_over:
        return data
    passed_over = {**data.passed_over, **screen.passed_over}
    return dataclasses.replace(data, splits=splits, passed_over=passed_over).limited(0)


def _is_legacy(header: Header) -> bool:
    return header.get("fingerprint_version", 1) < FINGERPRINT_VERSION


def _history_of(job: Job, weights: Weights) -> History:
    """For weights of ours without a record, one is made from their own data, if that is unchanged."""
    header = weights.header
    examples = weights.spec.get("examples", 0)
    if "trained_on" in header or "fingerprint" not in header:
        return History(header.get("trained_on", ""), examples)
    config = saved_config(job.project, weights.config, weights.origin)
    config.data.root = job.config.data.root
    config.data.cache_dir = job.config.data.cache_dir
    is_legacy = _is_legacy(header)
    try:
        with quietly():
            data = _load(job, config, History(is_legacy=is_legacy, spec=weights.spec))
            if not data_difference(header, data):
                record = leaks.record_of(data, "", config.data.cache_dir)
                changed = differences(config, job.config).keys() - set(HARMLESS_KEYS)
                is_same = not any(key.startswith("data.") for key in changed)
                if record is not None or is_same:
                    return History(record or "", examples, is_legacy=is_legacy and is_same)
    except UserError:  # Then it is other data.
        pass
    return History(recognises=functools.partial(migrations.has_sampled_file, weights.spec))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Within it, only errors are logged."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _check_hold_out(job: Job, weights: Weights, data: Data, past: History) -> None:
    """Refuses a hold-out that weights without a record may have been trained on."""
    if not (past.recognises and past.has_held_out) or past.overlap == "any" or data.generated:
        return
    theirs = weights.spec
    if theirs.get("classes"):
        is_related = theirs["classes"] == data.spec.get("classes") and "class_counts" in theirs
    else:
        is_related = weights.config["data"]["root"] == job.config.data.root and not data.spec.get("classes")
    if is_related or job.request.mode != "train":
        raise UserError(
            f"{weights.origin} has no record of its training examples, and the data or its hold-out has "
            "changed since. So it may have been trained on what would now be held out.\n"
            "Give the data a val or test split of new examples, with data.holdout=0. If none of these "
            "examples was trained on, set data.overlap=any."
        )


def shared_fingerprint(data: Data, version: int = FINGERPRINT_VERSION) -> str:
    """The data's fingerprint. Each node may have its own copy, so each process takes a quick look too."""
    whole = ""
    with patiently():
        if distributed.is_main() and version < FINGERPRINT_VERSION:
            whole = migrations.legacy_fingerprint(data, version)
        elif distributed.is_main():
            whole = fingerprints.fingerprint(data)
    # Rounding differs between processors, and so does generated data.
    quick = data.generated or fingerprints.quick_fingerprint(data.splits)
    whole_by_rank, quick_by_rank = zip(*distributed.gather_objects((whole, quick)), strict=True)
    others = [str(rank) for rank, theirs in enumerate(quick_by_rank) if theirs != quick_by_rank[0]]
    if others:
        raise UserError(
            f"Rank {', '.join(others)} read other data than rank 0. Check data.root on each node."
        )
    return whole_by_rank[0]


def data_header(job: Job, data: Data, earlier_record: str) -> Header:
    """The entries of a header that say what the run trains on. A legacy run stays one."""
    if job.saved_header and _is_legacy(job.saved_header):
        return {"spec": job.saved_header["spec"] | data.spec, **_fingerprint_entries(data, 2)}
    header: Header = {"spec": data.spec, **_fingerprint_entries(data, FINGERPRINT_VERSION)}
    record = leaks.record_of(data, earlier_record, job.config.data.cache_dir)
    return header if record is None else header | {"trained_on": record}


def _fingerprint_entries(data: Data, version: int) -> Header:
    return {"fingerprint": shared_fingerprint(data, version), "fingerprint_version": version}


def data_difference(saved: Header, data: Data, now: Header | None = None) -> str:
    """How the data differs from what a file was saved with, or "". `now` is its `data_header`."""
    keys = fingerprints.renamed(saved["spec"], data.spec)
    if keys:
        return f"its {' and '.join(keys)} differ"
    version = saved.get("fingerprint_version", 1)
    if version == 1 and data.generated:  # The config settles that data, and such a hash of it may vary.
        return ""
    if now is None or now["fingerprint_version"] != version:
        now = _fingerprint_entries(data, version)
    if saved["fingerprint"] != now["fingerprint"]:
        return f"fingerprint {saved['fingerprint']} then, {now['fingerprint']} now"
    # The fingerprint reads only a sample of a large set, and the record all of it.
    if saved.get("trained_on") != now.get("trained_on", saved.get("trained_on")):
        return "some training examples have other content"
    return ""
