"""What the readers of all layouts share: their settings, their result and class names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history
from core.datasets.tables import lines
from core.errors import UserError, abridge
from projects.parallelformer.data.conversion import Arrays, ClipFormat, Omitted
from projects.parallelformer.data.source import Clips, Cropping
from projects.parallelformer.data.spec import SkeletonSpec

CLASS_NAMES_FILE = "classes.txt"


class Found(NamedTuple):
    """A data set's sources by split, and its class names.

    Attributes:
        has_splits: Whether the data names any. If not, every clip is in "train".
        as_stored: The clips were not centred when they were read.
    """

    splits: dict[str, Clips]
    classes: list[str]
    has_splits: bool
    as_stored: bool = False


class Reader:
    """One reading of clips, for a new run or for the `spec` of trained weights.

    Attributes:
        options: The config's `data`.
        clip_format: A layout's reader has `complete_format` fill it in, before it converts any clip.
        screen: Notes what is left out.
    """

    def __init__(self, config: ConfigDict, spec: SkeletonSpec | None) -> None:
        self.config = config
        self.options = config.data
        self.clip_format = ClipFormat(config, spec)
        self.screen = Screen(config)

    @property
    def cropping(self) -> Cropping:
        """How the clips are brought to `data.frames`."""
        data, augment, confidences = self.options, self.config.augment, self.clip_format.confidences
        return Cropping(data.frames, augment.least_share, augment.least_frames, data.eval_share, confidences)

    def source(self, arrays: Arrays, labels: np.ndarray, **fields: Any) -> Clips:
        """All the clips in the cache's `Converted.arrays`. It reports what was left out of them."""
        bounds, rows = np.cumsum([0, *arrays["length"]]), np.arange(len(labels))
        clips = Clips(arrays["frames"], bounds, labels, rows=rows, cropping=self.cropping, **fields)
        self.report_omissions(arrays["omitted"], clips.name)
        return clips

    def class_names(self, folder: Path, default: list[str]) -> list[str]:
        """The first lines of the folder's classes.txt or, without that file, the default names."""
        path = folder / CLASS_NAMES_FILE
        if not path.exists():
            return default
        names = [name for _, name in lines(path, self.options.encoding)]
        if len(names) < len(default):
            raise UserError(
                f"{path} names {len(names)} classes, but the data has {len(default)}. "
                "If its labels count from 1, set data.first_label=1."
            )
        return names[: len(default)]

    def report_omissions(self, omitted: np.ndarray, name_of: Callable[[int], str]) -> None:
        """Names the clips of which something was left out, and refuses to lose people unasked.

        Args:
            omitted: [n, 4], an `Omitted` for each clip.
            name_of: A row → its clip's name.
        """
        counts = dict(zip(Omitted._fields, omitted.T, strict=True))
        names = {key: list(map(name_of, np.flatnonzero(count).tolist())) for key, count in counts.items()}
        if names["bodies"] and not self.config.skeleton.drop_bodies:
            bodies = self.clip_format.bodies
            history.refuse(
                f"{len(names['bodies']):,} clips have more bodies than {bodies}: "
                f"{abridge(names['bodies'])}.\nSet skeleton.bodies={bodies + counts['bodies'].max()} "
                "to keep them all, or skeleton.drop_bodies to keep the first."
            )
        for key, what, advice in (
            ("bodies", "clips' further bodies", ""),
            ("channels", "clips' further channels", "data.channels=xyz keeps the third, and xyc the fourth."),
            ("frames", "clips' empty frames", "The frames on either side are joined."),
            ("tracks", "recordings' stray bodies", "They are brief or misshapen, or come after two actors."),
        ):
            self.screen.pass_over(what, names[key], advice)
