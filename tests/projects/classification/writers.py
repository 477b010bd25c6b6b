"""Writes one synthetic set of images in each layout that people have, and reads it back."""

import shutil
from typing import NamedTuple

import numpy as np
from PIL import Image

from core.config import apply_override
from core.launch.config_files import load_config
from projects.classification.main import PROJECT

QUICK = (
    "--config=folder",
    "--config.model.name=convnet",
    "--config.model.depth_multiplier=0.25",
    "--config.data.workers=0",
    "--config.data.root=data",
)


class Example(NamedTuple):
    """An image, whose top half has its `number` as the grey level."""

    split: str
    label: str
    number: int


def examples_of(classes, train=2, scored=1):
    return numbered_examples(classes * train, classes * scored)


def numbered_examples(train_labels, test_labels):
    examples = []
    for split, labels in (("train", train_labels), ("test", test_labels)):
        for label in labels:
            examples.append(Example(split, label, len(examples)))
    return examples


EXAMPLES = examples_of(["ant", "bee", "cat"])


def write_picture(path, number=255):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((12, 16, 3), number, np.uint8)
    pixels[8:] = np.random.default_rng(number).integers(256, size=(4, 16, 3))
    Image.fromarray(pixels).save(path, "PNG")


def write_images(root, examples, pattern):
    for example in examples:
        write_picture(root / pattern.format(**example._asdict()), example.number)


def write_table(path, examples, header, pattern):
    path.write_text(header + "".join(f"{pattern.format(**x._asdict())}\n" for x in examples))


def only(split, examples):
    return [example for example in examples if example.split == split]


def in_folders(pattern):
    return lambda root, examples: write_images(root, examples, pattern)


def in_archives(pattern, form):
    """An archive for each split, with paths of this pattern."""

    def write(root, examples):
        for split in ("train", "test"):
            write_images(root / split, only(split, examples), pattern)
            shutil.make_archive(root / split, form, root / split)
            shutil.rmtree(root / split)

    return write


def with_a_table(image_pattern, header, row_pattern):
    def write(root, examples):
        write_images(root, examples, image_pattern)
        write_table(root / "labels.csv", examples, header, row_pattern)

    return write


def with_a_table_for_each_split(image_pattern, name):
    def write(root, examples):
        write_images(root, examples, image_pattern)
        for split in ("train", "test"):
            write_table(
                root / name.format(split), only(split, examples), "id,label\n", "{number}.png,{label}"
            )

    return write


def flat_archives_with_tables(root, examples):
    in_archives("{split}/{number}.png", "zip")(root, examples)
    for split in ("train", "test"):
        write_table(root / f"{split}.csv", only(split, examples), "id,label\n", "{number},{label}")


def flat_test_beside_class_folders(root, examples):
    """As Kaggle's copy of GTSRB comes."""
    write_images(root, only("train", examples), "Train/{label}/{number}.png")
    write_images(root, only("test", examples), "Test/{number}.png")
    write_table(
        root / "Train.csv", only("train", examples), "ClassId,Path\n", "{label},Train/{label}/{number}.png"
    )
    write_table(
        root / "Test.csv", only("test", examples), "Width,ClassId,Path\n", "16,{label},Test/{number}.png"
    )


def with_flags(**splits):
    """A 0/1 column of each name, which is true in its split."""

    def write(root, examples):
        write_images(root, examples, "images/{number}.png")
        lines = [",".join(["path", "label", *splits])]
        for example in examples:
            flags = [str(example.split == split) for split in splits.values()]
            lines.append(",".join([f"{example.number}.png", example.label, *flags]))
        (root / "labels.csv").write_text("\n".join(lines))

    return write


def in_numbered_parts(root, examples):
    """As HAM10000 and ChestX-ray14 come."""
    for example in examples:
        write_picture(root / f"images_part_{example.number % 2}/{example.number}.png", example.number)
    write_table(root / "metadata.csv", examples, "image_id,dx,split\n", "{number},{label},{split}")


def tiny_imagenet(root, examples):
    write_images(root, only("train", examples), "train/{label}/images/{label}_{number}.JPEG")
    write_images(root, only("test", examples), "val/images/val_{number}.JPEG")
    write_picture(root / "test/images/test_0.JPEG")
    row = "val_{number}.JPEG\t{label}\t0\t0\t9\t9"
    write_table(root / "val/val_annotations.txt", only("test", examples), "", row)
    for label in {example.label for example in examples}:
        (root / f"train/{label}/{label}_boxes.txt").write_text(f"{label}_0.JPEG\t0\t0\t9\t9\n")


def flat_imagenet(root, examples, inner="."):
    write_images(root / inner, only("train", examples), "train/{label}/{number}.JPEG")
    write_images(root / inner, only("test", examples), "val/val_{number:08d}.JPEG")
    header = "ImageId,PredictionString\n"
    write_table(
        root / "LOC_val_solution.csv", only("test", examples), header, "val_{number:08d},{label} 0 0 9 9 "
    )


def kaggles_imagenet(root, examples):
    flat_imagenet(root, examples, "ILSVRC/Data/CLS-LOC")
    write_picture(root / "ILSVRC/Data/CLS-LOC/test/test_0.JPEG")
    (root / "ILSVRC/Annotations/CLS-LOC/train/ant").mkdir(parents=True)
    (root / "LOC_train_solution.csv").write_text("ImageId,PredictionString\n0,ant 0 0 9 9\n")


LAYOUTS = {
    "split, class": in_folders("{split}/{label}/{number}.png"),
    "class, split": in_folders("{label}/{split}/{number}.png"),
    "wrapped class, split": in_folders("set/{label}/{split}_images/{number}.png"),
    "doubled": in_folders("seg_{split}/seg_{split}/{label}/{number}.png"),
    "wrapped splits": in_folders("{split}/images/{label}/{number}.png"),
    "zip files": in_archives("{label}/{number}.png", "zip"),
    "zip files that name their split": in_archives("{split}/{label}/{number}.png", "zip"),
    "tar files with one wrapper": in_archives("data/{label}/{number}.png", "gztar"),
    "flat zip files": flat_archives_with_tables,
    "a split column": with_a_table("images/{number}.png", "file,label,split\n", "{number},{label},{split}"),
    "a usage column": with_a_table("images/{number}.png", "file,kind,Usage\n", "{number},{label},{split}"),
    "a flag for the test": with_flags(is_test="test"),
    "a flag for training": with_flags(is_training_image="train"),
    "a flag for each split": with_flags(is_valid="val", is_test="test"),
    "numbered parts": in_numbered_parts,
    "one table, split folders": with_a_table("{split}/{number}.png", "id,label\n", "{number},{label}"),
    "a table for each split": with_a_table_for_each_split("{split}_images/{number}.png", "{}.csv"),
    "a table in each split": with_a_table_for_each_split("{split}/{number}.png", "{}/metadata.csv"),
    "a flat test beside classes": flat_test_beside_class_folders,
    "tiny imagenet": tiny_imagenet,
    "flat imagenet": flat_imagenet,
    "kaggle's imagenet": kaggles_imagenet,
}


def load(root, spec=None, **options):
    config = load_config(PROJECT, "folder")
    for key, value in {"root": root, **options}.items():
        apply_override(config, f"data.{key}", str(value))
    return PROJECT.load_data(config, spec)


def read_back(data):
    """The examples, by their pixels and labels."""
    found = []
    for split, source in data.splits.items():
        batch = source.read(np.arange(len(source)), None)
        for image, label in zip(batch["image"], batch["label"], strict=True):
            found.append(Example(split, data.spec["classes"][label], int(image[0, 0, 0])))
    return sorted(found, key=lambda example: example.number)
