"""Writes small synthetic skeleton sets in each supported layout, and reads sources back."""

import pickle
from typing import NamedTuple

import numpy as np

from core.config import extended
from projects.parallelformer import data
from projects.parallelformer.configs import folder
from projects.parallelformer.data import clip_files
from projects.parallelformer.data.conversion import ClipFormat

TINY_RUN = (
    "--config=folder",
    "--config.data.frames=4",
    "--config.model.width=8",
    "--config.model.heads=2",
    "--config.model.depth=1",
    "--config.model.head_width=8",
    "--config.train.epochs=1",
    "--config.train.batch_size=2",
)


class Example(NamedTuple):
    name: str
    label: int
    joints: np.ndarray  # [T, M, V, C]


def random_set(seed=0, *, frames=9, bodies=1, joints=25, channels=3, sizes=(4, 2)):
    """Examples by split, of two classes in turn."""
    generator = np.random.default_rng(seed)
    splits = {}
    for split, size in zip(("train", "test"), sizes, strict=True):
        clips = generator.normal(size=(size, frames, bodies, joints, channels)).astype(np.float32)
        splits[split] = [Example(f"{split}_clip{row}", row % 2, clip) for row, clip in enumerate(clips)]
    return splits


def keypoint_set(seed=0, **options):
    """COCO-17 joints in pixels, with confidences. The ankles are never seen, and are all zero."""
    splits = random_set(seed, joints=17, **options)
    for example in examples_of(splits):
        example.joints[..., :2] = 500 + 60 * example.joints[..., :2]
        example.joints[..., 2] = 0.75 + 0.2 * np.tanh(example.joints[..., 2])
        example.joints[:, :, 15:] = 0
    return splits


def examples_of(splits):
    return [*splits["train"], *splits["test"]]


def write_folders(root, splits, axes="TMVC"):
    for split, examples in splits.items():
        for name, label, joints in examples:
            if "M" in axes:
                array = np.einsum(f"TMVC->{axes}", joints)
            else:
                array = np.einsum(f"TVC->{axes}", joints[:, 0])
            (root / split / str(label)).mkdir(parents=True, exist_ok=True)
            np.save(root / split / str(label) / f"{name}.npy", array)
    return root


def padded(examples):
    """[N, T, M, V, C], with empty frames at the end."""
    clips = np.stack([example.joints for example in examples])
    return np.pad(clips, ((0, 0), (0, 5), (0, 0), (0, 0), (0, 0)))


def write_stgcn(root, splits, label_suffix=".pkl"):
    root.mkdir(parents=True, exist_ok=True)
    for part, examples in (("train", splits["train"]), ("val", splits["test"])):
        np.save(root / f"{part}_data.npy", np.einsum("NTMVC->NCTVM", padded(examples)))
        names = [example.name for example in examples]
        labels = [example.label for example in examples]
        if label_suffix == ".npy":
            np.save(root / f"{part}_label.npy", labels)
        else:
            (root / f"{part}_label.pkl").write_bytes(pickle.dumps((names, labels)))
    return root


def annotation(example, *, scores=False):
    keypoint = example.joints.swapaxes(0, 1)
    entry = {"frame_dir": example.name, "label": example.label, "total_frames": len(example.joints)}
    if scores:
        return entry | {"keypoint": keypoint[..., :2], "keypoint_score": keypoint[..., 2]}
    return entry | {"keypoint": keypoint}


def write_pickle(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content))
    return path


def write_pyskl(root, splits, *, scores=False, name="ntu60_3danno.pkl"):
    """With NTU's two benchmarks, of which cross-view has the splits the other way round."""
    train = [example.name for example in splits["train"]]
    test = [example.name for example in splits["test"]]
    lists = {"xsub_train": train, "xsub_val": test, "xview_train": test, "xview_val": train}
    annotations = [annotation(example, scores=scores) for example in examples_of(splits)]
    write_pickle(root / name, {"split": lists, "annotations": annotations})
    return root


def write_mmaction_lists(root, splits):
    write_pickle(root / "train.pkl", [annotation(example) for example in splits["train"]])
    write_pickle(root / "val.pkl", [annotation(example) for example in splits["test"]])
    return root


def write_npz(root, splits, *, one_hot=True, **more_arrays):
    arrays = {}
    for split, examples in splits.items():
        clips = padded(examples)
        labels = np.array([example.label for example in examples])
        arrays[f"x_{split}"] = clips.reshape(*clips.shape[:2], -1)
        arrays[f"y_{split}"] = np.eye(2)[labels] if one_hot else labels
    root.mkdir(parents=True, exist_ok=True)
    np.savez(root / "set.npz", **arrays, **more_arrays)
    return root


def load(root, *, skeleton=None, augment=None, spec=None, **data_keys):
    """The data under `root`, as the `folder` config reads it."""
    config = extended(
        folder.get_config(),
        data={"root": str(root)} | data_keys,
        skeleton=skeleton or {},
        augment=augment or {},
    )
    return data.load(config, spec)


def stored_clips(source):
    """A source's clips [T, M, V, 3], uncropped."""
    return [np.array(source.frames[source.bounds[row] : source.bounds[row + 1]]) for row in source.rows]


def read_clip(path, config):
    """A file's clip [T, M, V, 3], centred, as prediction reads it."""
    return clip_files.read_clip(path, ClipFormat(config, {})).frames
