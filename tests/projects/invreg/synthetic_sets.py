"""Writes small sets of synthetic noise, in the layouts in which face sets are released."""

from pathlib import Path

import numpy as np
from PIL import Image

from core.config import extended
from core.data import name_of
from projects.invreg.configs import smoke

NO_PAIRS = ("--config=smoke", "--config.data.val_pairs=", "--config.data.test_pairs=")


def config_for(root, **options):
    """The smoke config on `root`, without pair files unless `options` for its data section name some."""
    return extended(smoke.get_config(), data={"root": str(root), "val_pairs": (), "test_pairs": ()} | options)


def files_of(source):
    """The file of each image of a source."""
    return [Path(name_of(source, index)) for index in range(len(source))]


def write_face(path, seed, shape=(16, 16)):
    pixels = np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_people(root, names, images=3, seed=0):
    """A folder for each of `names`, with files that are numbered as LFW's are."""
    for person, name in enumerate(names):
        for number in range(1, images + 1):
            write_face(root / name / f"{Path(name).name}_{number:04d}.png", (seed, person, number))
    return root


def write_rfw(root, seed=0):
    """Two groups, each with four genuine and four impostor pairs."""
    for number, group in enumerate(("African", "Asian")):
        names = [f"m.{group}{person}" for person in range(4)]
        write_people(root / "test/data" / group, names, seed=2 * seed + number)
        genuine = [f"{name}\t1\t2" for name in names]
        impostors = [f"{name}\t1\t{other}\t3" for name, other in zip(names, reversed(names), strict=True)]
        (root / "test/txts" / group).mkdir(parents=True)
        (root / f"test/txts/{group}/{group}_pairs.txt").write_text("\n".join(genuine + impostors))
    return root


def write_calfw(root, seed=0):
    """Six genuine and then three impostor pairs. The unaligned photographs differ from the aligned faces."""
    genuine = []
    for person in range(6):
        for number in (1, 2):
            name = f"Some_One_{person}_000{number}.jpg"
            write_face(root / "aligned images" / name, (seed, person, number))
            write_face(root / "images" / name, 0)
            genuine.append(f"{name} {person + 1}")
    impostors = [f"Some_One_{person}_0001.jpg 0" for person in range(6)]
    (root / "pairs_CALFW.txt").write_text("\r\n".join(genuine + impostors))
    return root
