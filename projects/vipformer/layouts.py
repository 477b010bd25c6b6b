"""Names the data layouts, and picks the reader of each."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from core.data import Screen, class_folders
from core.data.packed import is_file, is_folder
from core.errors import UserError
from projects.vipformer import folder_layouts, hdf5_layouts
from projects.vipformer.options import ReadOptions
from projects.vipformer.shapes import Collection
from third_party import shape_sets

_log = logging.getLogger(__name__)
_MODELNET_CLASSES = 40
LAYOUTS = {
    "shapenet": """\
  FOLDER/ShapeNet/<category>/<model>.ply
  FOLDER/ShapeNetRendering/<category>/<model>/rendering/*.png
  FOLDER/modelnet40_ply_hdf5_2048/ or FOLDER/ScanObjectNN/, as data.probe says""",
    "modelnet40": """\
  FOLDER/modelnet40_ply_hdf5_2048/ply_data_{train,test}*.h5
  or FOLDER/modelnet40_normal_resampled/""",
    "scanobjectnn": "  FOLDER/ScanObjectNN/main_split/{train,test}.h5, or the official h5_files/",
    "hdf5": "  FOLDER/train*.h5 and FOLDER/test*.h5; for images also index.csv, with split, row and model",
    "folder": """\
  FOLDER/[train/ val/ test/][<class>/]<name>.ply (or .off, .obj, .stl, .glb, .pcd, .npy, .txt, ...)
with any images beside a shape, as <name>.png, <name>_*.png or <name>/*.png.""",
}
"""What `data.root` should hold for each `data.dataset`, for error messages."""


def fits(config: ConfigDict, folder: Path) -> bool:
    """Whether the config's data, or in pretraining that of its probe, lies in this folder."""
    if config.data.dataset == "folder":  # Its shapes may be at any depth.
        return True
    if config.train.stage == "pretrain" and _holds(folder, config.data.probe):
        return True
    return _holds(folder, config.data.dataset)


def _holds(folder: Path, layout: str) -> bool:
    if layout == "shapenet":
        return is_folder(folder / "ShapeNet")
    if layout == "modelnet40" and _resampled_modelnet(folder):
        return True
    return layout in shape_sets.LAYOUTS and shape_sets.is_in(folder, shape_sets.LAYOUTS[layout])


def _resampled_modelnet(root: Path) -> Path | None:
    """The folder of modelnet40_normal_resampled, if `root` has that release and not the HDF5 one."""
    if shape_sets.is_in(root, shape_sets.LAYOUTS["modelnet40"]):
        return None
    for folder in (root, root / "modelnet40_normal_resampled"):
        if is_file(folder / "modelnet40_train.txt"):
            return folder
    return None


def read(
    config: ConfigDict, root: Path, layout: str, screen: Screen, classes: Sequence[str] = ()
) -> Collection:
    """The shapes under `root`.

    Args:
        layout: One of `LAYOUTS`.
        screen: Is told of the layout, and of whatever is left out.
        classes: Those of trained weights, if any. The labels are numbered to fit them.
    """
    options = ReadOptions.from_config(config)
    description = f"{layout} in {root}"
    screen.layout = f"{screen.layout}; {description}" if screen.layout else description
    resampled = _resampled_modelnet(root) if layout == "modelnet40" else None

    if layout == "shapenet":
        collection = folder_layouts.read_shapenet(root, options, screen)
    elif layout == "folder" or resampled:
        folder = resampled or root
        label_by_folders = functools.partial(class_folders.labelled, config, folder, classes=classes)
        collection = folder_layouts.read_folder(folder, options, screen, label_by_folders)
    else:
        collection = hdf5_layouts.read_collection(root, layout, options, screen, classes)
    if collection is None:
        raise UserError(f"{root} holds no shapes. data.root should be laid out as\n{LAYOUTS[layout]}")

    is_synthetic = not config.data.root
    if layout == "modelnet40" and not is_synthetic and len(collection.classes) != _MODELNET_CLASSES:
        count = len(collection.classes)
        _log.warning("%s has %d classes, so it is not ModelNet40. See data.dataset.", root, count)
    return collection
