"""Decides which checkpoint a branch starts from. It changes nothing."""

from typing import NamedTuple

from core.errors import UserError
from core.launch.bases import Lookups, absolute
from core.launch.continuing import check_project
from core.launch.holdings import Holdings, Saved
from core.launch.project import Project
from core.storage import Workdir
from core.storage.records import Branch


class Origin(NamedTuple):
    """Where a run comes from. Both are None unless it is a branch.

    Attributes:
        source: The other run's checkpoint, until the branch has one of its own.
        record: What run.json keeps of that.
    """

    source: Saved | None = None
    record: Branch | None = None


def origin_of(project: Project, resume_from: str, held: Holdings, lookups: Lookups) -> Origin:
    """The origin that --resume_from names or that the workdir has recorded. They must not disagree."""
    given = absolute(resume_from)
    record = held.description.get("branch")
    agrees_with_record = record is not None and given in ("", record["given"], record["checkpoint"])
    if held.has_trained:
        if given and not agrees_with_record and given != absolute(str(held.path)):
            _refuse_another_source(resume_from, held, lookups)
        return Origin(None, record)
    if record is not None and agrees_with_record:
        return Origin(_recorded_source(held, record, lookups), record)
    if given:
        source = lookups.checkpoint(resume_from)
        check_project(project, source.header["project"], source.path)
        record = Branch(given=given, checkpoint=absolute(str(source.path)), sha256=source.header["sha256"])
        return Origin(source, record)
    if held.description.get("recipe") == "branch":
        raise UserError(f"{held.path} is a branch without a checkpoint. Give its --resume_from again.")
    return Origin()


def _refuse_another_source(resume_from: str, held: Holdings, lookups: Lookups) -> None:
    lookups.checkpoint(resume_from)  # One that does not exist is refused first.
    # A run.json without the key does not say where the run came from.
    if "branch" in held.description:
        raise UserError(
            f"{held.path} already holds a run, which did not branch from {resume_from}.\n"
            "Leave out --resume_from to go on with it, or choose a new --workdir."
        )


def _recorded_source(held: Holdings, record: Branch, lookups: Lookups) -> Saved:
    """The workdir's copy of its source, or else the original, if it is still the same."""
    for location in (str(Workdir(held.path).source_file), record["checkpoint"]):
        try:
            source = lookups.checkpoint(location)
        except UserError:
            continue
        if source.header["sha256"] == record["sha256"]:
            return source
    raise UserError(
        f"{held.path} has no checkpoint of its own, and the one that it branched from, "
        f"{record['checkpoint']}, is gone or has changed. Branch again into a new --workdir."
    )
