"""The data spec: the facts about a data set that a task is built from."""

from typing import Any, TypedDict


class Spec(TypedDict, total=False):
    """What training scans from the data and saves with the weights, so that prediction needs no data.

    These are the keys that the core reads or writes. A project declares its own in a subclass, also with
    `total=False`. At run time a spec is a plain dict of JSON values, and any other key is kept as well.

    Attributes:
        examples: The size of the training split. `Data.limited` fills it in.
        classes: The class names, in the order of the labels.
        multi_label: Whether an example may have several classes.
        class_counts: The number of training examples of each class.
        labelled: The number of examples that `class_counts` was counted over.
        environments: The names of the examples' environments, if they have any.
        inferred_environments: Those that a run found for its training examples, as bits in base64.
        fold: In cross-validation, which fold the "val" split is.
        backbones: The description of each pretrained network, by its name. See `core.backbones`.
        measurements: The fields of the images' `core.data.measurements.Scale`, or None for photographs.
    """

    examples: int
    classes: list[str]
    multi_label: bool
    class_counts: list[int]
    labelled: int
    environments: list[str]
    inferred_environments: str
    fold: int
    backbones: dict[str, Any]
    measurements: dict[str, Any] | None
