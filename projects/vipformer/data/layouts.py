"""Names the data layouts, and picks the reader of each."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history
from core.data.packed import is_file, is_folder
from core.errors import UserError
from projects.vipformer import configs
from projects.vipformer.data import folders
from projects.vipformer.data import hdf5
from projects.vipformer.options import ReadOptions
from projects.vipformer.data.shapes import Collection
from third_party import shape_sets

SHAPENET_SHAPES = 43_783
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
    data = config.data
    if layout != data.dataset:  # The table is that of the pretraining set, and not of its probe.
        data = ConfigDict(data.to_dict() | {"table": ""})
        options = dataclasses.replace(options, with_labels=True, with_images=False)
    if layout == "shapenet" and not _holds(root, layout):
        raise UserError(f"{root} holds no shapes. data.root should be laid out as\n{LAYOUTS[layout]}")
    earlier = [screen.layout] if screen.layout else []
    resampled = _resampled_modelnet(root) if layout == "modelnet40" else None
    has_files = resampled or layout in ("shapenet", "folder")
    reader = folders.read_folder if has_files else hdf5.read_collection
    collection = reader(data, resampled or root, options, screen, classes, layout=layout)
    screen.layout = "; ".join([*earlier, screen.layout if layout == "folder" else f"{layout} in {root}"])
    splits = {
        name: dataclasses.replace(x, classes=collection.classes) for name, x in collection.splits.items()
    }
    return collection._replace(splits=splits, is_fixed=is_fixed(config, layout, splits, collection.classes))


def is_fixed(config: ConfigDict, layout: str, splits: Mapping[str, Sized], classes: Sequence[str]) -> bool:
    """Whether a set is generated or is a whole benchmark. One that only has a benchmark's name is refused."""
    test = len(splits.get("test", ()))
    sizes = (sum(map(len, splits.values())) - test, test, len(classes))
    published = shape_sets.PUBLISHED_SIZES.get(layout, [])
    if configs.is_synthetic(config) or sizes in published:
        return True
    if published and not config.data.unofficial:
        history.refuse(
            f"{config.data.root} is not {layout}: its training shapes, test shapes and classes number "
            f"{sizes}, and not {published[0]}.\nIf that is meant, set data.unofficial."
        )
    return layout == "shapenet" and sizes[0] == SHAPENET_SHAPES


def require_points(clouds: Iterable[np.ndarray], key: str, count: int) -> None:
    """Refuses a config whose `key` asks for `count` points, if any of the arrays [n, N, C] has fewer."""
    stored = min(points.shape[1] for points in clouds)
    if count > stored:
        raise UserError(f"{key} is {count}, but the data's clouds have {stored} points.")
