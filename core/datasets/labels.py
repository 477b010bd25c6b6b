"""From the labels' names to classes: one spelling for each, no placeholders, and a fixed order."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence

from ml_collections import ConfigDict

from core.data import history
from core.data.folders import composed, numbered
from core.datasets.cells import MISSING
from core.datasets.manifest import Row
from core.errors import UserError, abridge

_SPREADSHEET_ERRORS = ("#ref!", "#value!", "#name?")
_UNKNOWN = ("-1", "?", "-", "<na>", "na", "unknown", "unlabeled", "unlabelled", "tbd")
_PLACEHOLDERS = {*MISSING, *_SPREADSHEET_ERRORS, *_UNKNOWN}
_INVISIBLE = re.compile("[\u200b\ufeff\u00ad]")
_MIN_ROWS_TO_JUDGE = 20


def names_in(rows: Iterable[Row]) -> set[str]:
    """The labels that occur."""
    return {name for labels in {row.labels for row in rows} for name in labels or ()}


def respelt(rows: Sequence[Row], options: ConfigDict, known: Sequence[str]) -> list[Row]:
    """The rows with one spelling for each class, which is that of any `known` class of trained weights."""
    is_literal = history.current().is_legacy or options.label_spelling == "keep"
    spelling = {name: composed(name) for name in names_in(rows)}
    if not is_literal:
        spelling = {name: own if own in known else cleaned(own) for name, own in spelling.items()}
    alike = collections.defaultdict(list)
    for name in dict.fromkeys([*known, *sorted(spelling.values())]):
        alike[re.sub(r"[\s_-]+", " ", re.sub(r"^0+(?=\d+$)", "", cleaned(name).casefold()))].append(name)
    variants = [names for names in alike.values() if len(names) > 1 and not set(names) <= set(known)]
    if variants and not options.label_spelling:
        listed = abridge([" and ".join(names) for names in variants])
        history.refuse(
            f"These labels may be one class or several: {listed}.\n"
            "Set data.label_spelling to merge for one, or to keep for several."
        )
    if options.label_spelling == "merge":
        merged = {name: names[0] for names in variants for name in names if name not in known}
        spelling = {name: merged.get(own, own) for name, own in spelling.items()}
    if all(name == own for name, own in spelling.items()):
        return list(rows)
    distinct = {row.labels for row in rows if row.labels}
    new_labels = {old: tuple(dict.fromkeys(spelling[name] for name in old)) for old in distinct}
    return [row._replace(labels=new_labels[row.labels]) if row.labels else row for row in rows]


def cleaned(name: str) -> str:
    """A name without the differences that nobody means: kinds of spaces, and the .0 of a whole number."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(_INVISIBLE.sub("", composed(name)).split()))


def placeholders(names: Iterable[str], options: ConfigDict, known: Collection[str]) -> list[str]:
    """The names that stand for no label."""
    if options.any_class_name:
        return []
    return sorted(name for name in names if name.casefold() in _PLACEHOLDERS and name not in known)


def are_withheld(
    rows: Sequence[Row], options: ConfigDict, known: Collection[str], *, may_be_filled: bool
) -> bool:
    """Whether a scored split has no real labels. A competition's table `may_be_filled` with one value."""
    values = {row.labels for row in rows}
    if values == {None} or history.current().is_legacy:
        return values == {None}
    names = names_in(rows)
    is_filled = may_be_filled and len(values) == 1 and len(rows) > 1 and not options.any_class_name
    return is_filled or (bool(names) and len(placeholders(names, options, known)) == len(names))


def check_are_classes(rows: Sequence[Row], options: ConfigDict) -> None:
    """Refuses a table's column that has a value of its own for most rows."""
    names = names_in(rows)
    if len(rows) >= _MIN_ROWS_TO_JUDGE and 2 * len(names) > len(rows) and not options.label_columns:
        history.refuse(
            f"{len(rows)} rows have {len(names)} different labels, such as {abridge(sorted(names))}. Those "
            "may be captions, measurements or ids.\nName the column of classes in data.label_columns."
        )


def in_usual_order(names: Collection[str], *, by_value: bool) -> list[str]:
    """Sorted as text or, in a table whose labels are all whole numbers, `by_value`."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if by_value and all(map(str.isdecimal, ordered)) else ordered


def classes_of_weights(known: Sequence[str], present: Sequence[str], order: Sequence[object]) -> list[str]:
    """What trained weights' outputs stand for, among the classes `present`.

    Args:
        known: The weights' own names, which win unless they are only "0", "1" and so on.
        order: `data.class_order`.
    """
    if set(present) <= set(known) or list(known) != numbered(len(known)):
        return list(known)
    given = list(dict.fromkeys(map(str, order)))
    if given and given != ["sorted"]:
        if len(given) != len(known):
            raise UserError(f"data.class_order names {len(given)} classes, and not {len(known)}.")
        return given
    if len(present) != len(known):
        return list(known)
    if not given:
        history.refuse(
            f"The weights only number their classes, and the data's are {abridge(present)}.\n"
            "Name them in the weights' order in data.class_order or, for this order, set it to sorted."
        )
    return list(present)
