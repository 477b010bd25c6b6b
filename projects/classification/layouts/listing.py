"""What the readers of layouts take and give."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from core.data import class_folders
from core.data.folders import FileList

LAYOUT = """\
  FOLDER/train/<class>/*.jpg    (or .png, .webp, ...)
  FOLDER/val/<class>/*.jpg      chooses the best epoch
  FOLDER/test/<class>/*.jpg     is only reported
with val/, test/ or both; or as FOLDER/<class>/*.jpg, of which a tenth is then held out; or as
  FOLDER/labels.csv             with the columns file and label, and optionally split and group
  FOLDER/images/*.jpg"""


@dataclasses.dataclass(frozen=True)
class TableOptions:
    """How to read tables of labels: the `data` keys of the same names. What is empty or None is detected."""

    table: str = ""
    file_column: str = ""
    label_columns: Sequence[str] = ()
    label_separator: str = ""
    group_column: str = ""
    multi_label: bool | None = None

    @property
    def names_columns(self) -> bool:
        """Whether any column is given, which shows that the user means a table to be read."""
        return bool(self.file_column or self.label_columns or self.group_column)


class LayoutOptions(NamedTuple):
    """How to read a folder of images.

    Attributes:
        val_is_test: ImageNet's convention: val/ is reported on, so it must not choose the weights.
    """

    tables: TableOptions
    class_folders: class_folders.LabelRules
    val_is_test: bool = False


class LabelledFiles(NamedTuple):
    """A split's N image files, and their labels: class indices [N], or multi-hot rows [N, C]."""

    files: FileList
    labels: np.ndarray


class Listing(NamedTuple):
    """A data set of image files.

    Attributes:
        classes: The C class names.
        groups: Each training image's group, such as its patient, if a table gives those.
        unsplit, unsplit_sample: For the spec, if the data has no splits and is trained on.
    """

    splits: dict[str, LabelledFiles]
    classes: list[str]
    groups: np.ndarray | None = None
    unsplit: list[int] | str | None = None
    unsplit_sample: Sequence[str] = ()
