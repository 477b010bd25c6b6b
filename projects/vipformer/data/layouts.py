"""Names the data layouts, and picks the reader of each."""

from collections.abc import Mapping, Sequence, Sized
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from core.data import Screen, history, open_root
from core.data.images import IMAGE_SUFFIXES
from core.data.packed import is_file, is_folder
from core.errors import UserError
from projects.vipformer import configs
from projects.vipformer.data import folders, hdf5
from projects.vipformer.data.formats import SHAPE_SUFFIXES
from projects.vipformer.data.shapes import Collection
from projects.vipformer.data.spec import SHAPENET_SHAPES
from third_party import shape_sets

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
_PARTS = "  FOLDER/[shapenet_part_seg_hdf5_data/]*train*.h5, *val*.h5 and *test*.h5, with data, label and pid"


def find_root(config: ConfigDict) -> Path:
    """The folder in `data.root` that holds the config's data or, in pretraining, that of its probe."""
    if config.train.stage == "segment":
        return open_root(config, _PARTS, lambda folder: _holds(folder, "shapenetpart"))

    def fits(folder: Path) -> bool:
        has_probe = config.train.stage == "pretrain" and _holds(folder, config.data.probe)
        return has_probe or _holds(folder, config.data.dataset)

    return open_root(config, LAYOUTS[config.data.dataset], fits, in_place=SHAPE_SUFFIXES | IMAGE_SUFFIXES)


def _holds(folder: Path, layout: str) -> bool:
    if layout == "folder":  # Its shapes may be at any depth.
        return True
    if layout == "shapenet":
        return is_folder(folder / "ShapeNet")
    if layout == "modelnet40" and _resampled_modelnet(folder):
        return True
    return layout in shape_sets.LAYOUTS and bool(shape_sets.find_files(folder, layout))


def _resampled_modelnet(root: Path) -> Path | None:
    """The folder of modelnet40_normal_resampled, if `root` has that release and not the HDF5 one."""
    if shape_sets.find_files(root, "modelnet40"):
        return None
    for folder in (root, root / "modelnet40_normal_resampled"):
        if is_file(folder / "modelnet40_train.txt"):
            return folder
    return None


def read(config: ConfigDict, root: Path, screen: Screen, classes: Sequence[str] = ()) -> Collection:
    """The shapes of `data.dataset` under `root`.

    Args:
        screen: Is told of the layout, and of whatever is left out.
        classes: Those of trained weights, if any. The labels are numbered to fit them.
    """
    layout = config.data.dataset
    if layout == "shapenet" and not _holds(root, layout):
        raise UserError(f"{root} holds no shapes. data.root should be laid out as\n{LAYOUTS[layout]}")
    earlier = [screen.layout] if screen.layout else []
    resampled = _resampled_modelnet(root) if layout == "modelnet40" else None
    has_files = resampled or layout in ("shapenet", "folder")
    reader = folders.read_collection if has_files else hdf5.read_collection
    collection = reader(config, resampled or root, screen, classes)
    screen.layout = "; ".join([*earlier, screen.layout if layout == "folder" else f"{layout} in {root}"])
    return collection._replace(is_fixed=is_fixed(config, collection.splits, collection.classes))


def is_fixed(config: ConfigDict, splits: Mapping[str, Sized], classes: Sequence[str]) -> bool:
    """Whether a set is generated or is a whole benchmark. One that only has a benchmark's name is refused."""
    layout = config.data.dataset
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


def require_points(config: ConfigDict, clouds: Sequence[np.ndarray], *keys: str) -> None:
    """Refuses a config if one of its `keys` asks for more points than any of the arrays [n, N, C] has."""
    stored = min(points.shape[1] for points in clouds)
    for key in keys:
        if config[key] > stored:
            raise UserError(f"{key} is {config[key]}, but the data's clouds have {stored} points.")
