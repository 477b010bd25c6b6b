"""What the launcher needs to know about a project."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from ml_collections import ConfigDict

from core.data import Data
from core.errors import UserError
from core.storage import Weights
from core.task import Task
from core.writers import RunInfo, Writer

ProjectSpec = TypeVar("ProjectSpec")
"""A project's subclass of `core.data.Spec`, or a plain dict."""


@dataclasses.dataclass(frozen=True)
class Project(Generic[ProjectSpec]):
    """A project, in this repository or any other package.

    Attributes:
        name: Saved with its runs and weights.
        configs: A package with one module for each named config, each with `get_config()`; or None.
        defaults: Gives a config with every key. Saved configs are read over it.
        load_data: (config, spec) → data. The spec is None when training, which scans it from the data;
            when scoring weights it is theirs, and the data must be read to fit it.
        build: (config, spec) → task. A missing spec, or missing entries, default from the config.
        import_weights: Reads a file that purestep did not write.
        predict_flags: Help texts by name, for string flags that `Task.predict` is given.
        harmless_keys: The project's own keys that may change when a run resumes.
        inherited_keys: Keys that take the values that `init.weights` were made with, unless a flag sets them.
        backbone_key: The key that may name a pretrained network. It follows imported `init.weights`.
            Without any weights, eval, predict and export give that network's folder to `import_weights`.
        takes_images: Whether an array that `Run.predict` is given is a picture, and not a .npy file's.
        writers: The project's own writers, by the names that `log.writers` may then list.
        packed_suffixes: The files that `Task.predict` can read inside an archive, with `core.data.packed`.
            Any others in an archive that is given as the input are unpacked into the data cache.
    """

    name: str
    configs: ModuleType | None
    defaults: Callable[[], ConfigDict]
    load_data: Callable[[ConfigDict, ProjectSpec | None], Data]
    build: Callable[[ConfigDict, ProjectSpec | None], Task]
    import_weights: Callable[[Path], Weights] | None = None
    predict_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    harmless_keys: tuple[str, ...] = ()
    inherited_keys: tuple[str, ...] = ()
    backbone_key: str = ""
    takes_images: bool = False
    writers: Mapping[str, Callable[[RunInfo], Writer]] = dataclasses.field(default_factory=dict)
    packed_suffixes: Collection[str] = ()

    def config_names(self) -> list[str]:
        """The named configs. Without a package of them, "demo" is the defaults."""
        if self.configs is None:
            return ["demo"]
        return [
            module.name for module in pkgutil.iter_modules(self.configs.__path__) if module.name[0] != "_"
        ]

    def config_module(self, name: str) -> Mapping[str, Any]:
        """A named config's `get_config` and `__doc__`."""
        if self.configs is None:
            return {"get_config": self.defaults, "__doc__": self.defaults.__doc__}
        return vars(importlib.import_module(f"{self.configs.__name__}.{name}"))

    def check_owns(self, owner: str, origin: object) -> None:
        """Refuses what another project saved."""
        if owner and owner != self.name:
            raise UserError(f"{origin} belongs to the project {owner}, not to {self.name}.")
