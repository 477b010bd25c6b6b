"""The files that upstream's users hold."""

import fnmatch
import struct

import numpy as np
import pytest
import torch

from core.errors import UserError
from core.storage import read_weights
from projects.simrec import task
from projects.simrec.configs import refcoco_mcn
from projects.simrec.weights import import_weights

HEADER = struct.pack("<3iq", 0, 2, 0, 32_013_312)
CONVOLUTIONS_52 = 162_482_580


def darknet_file(path, size, header=HEADER):
    """Sparse: its first values count up, and the 52nd convolution ends in a 7."""
    with path.open("wb") as file:
        file.write(header + np.arange(2000, dtype="<f4").tobytes())
        file.seek(CONVOLUTIONS_52 - len(HEADER) + len(header) - 4)
        file.write(struct.pack("<f", 7))
        file.truncate(size)
    return path


@pytest.mark.parametrize(
    ("name", "size", "header", "convolutions"),
    [
        ("darknet53.conv.74", CONVOLUTIONS_52, HEADER, 52),
        ("darknet53.weights", 166_582_580, HEADER, 52),
        ("old.weights", CONVOLUTIONS_52 - 4, struct.pack("<4i", 0, 1, 0, 9), 52),
        ("yolov3.weights", 248_007_048, HEADER, 58),
        ("one_class.weights", 246_305_388, HEADER, 58),
    ],
)
def test_darknet53_is_read_in_order_as_far_as_the_file_has_it(tmp_path, name, size, header, convolutions):
    tensors = import_weights(darknet_file(tmp_path / name, size, header)).tensors
    assert sum(x.ndim == 4 for x in tensors.values()) == convolutions
    order = (
        "0.bn.bias",
        "0.bn.weight",
        "0.bn.running_mean",
        "0.bn.running_var",
        "0.conv.weight",
        "1.bn.bias",
    )
    firsts = [tensors[f"backbone.stages.{part}"].flatten()[0] for part in order]
    assert firsts == [0, 32, 64, 96, 128, 128 + 32 * 27]
    assert tensors["backbone.stages.10.branches.3.1.conv.weight"].flatten()[-1] == 7


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("yolov4.weights", 257_717_640),
        ("yolov3-spp.weights", 252_209_544),
        ("yolov2.weights", 203_934_260),
        ("yolov4.conv.137", 170_038_676),
        ("yolov3-tiny.weights", 35_434_956),
        ("cut.weights", 248_007_044),
        ("empty.weights", 0),
    ],
)
def test_another_networks_file_is_refused(tmp_path, name, size):
    with pytest.raises(UserError, match="cut short, or is another network's"):
        import_weights(darknet_file(tmp_path / name, size))


def test_an_imagenet_file_answers_for_its_own_stages_only_and_frozen_random_ones_are_named(tmp_path, caplog):
    weights = import_weights(darknet_file(tmp_path / "darknet53.conv.74", CONVOLUTIONS_52))
    config = refcoco_mcn.get_config()
    built = task.build(config)
    covered = fnmatch.filter(built.blueprint.names, weights.covers)
    assert {name for name in covered if "num_batches" not in name} == weights.tensors.keys()
    built.adapt(weights)
    assert "model.trained_stages=3" in caplog.text
    caplog.clear()
    config.model.trained_stages = 3
    task.build(config).adapt(weights)
    assert not caplog.text


@pytest.mark.parametrize(
    ("wrapper", "prefix", "name"),
    [
        ("", "", "a.pth"),
        ("state_dict", "module.", "a.pth"),
        ("model", "", "a.pt"),
        ("state_dict", "net.", "a.ckpt"),
    ],
)
@pytest.mark.parametrize("holder", ["", "visual_encoder."])
def test_wrapped_weights_load_alike(tmp_path, wrapper, prefix, name, holder):
    tensors = {f"{prefix}{holder}model.9.cv1.conv.weight": torch.arange(3.0)}
    torch.save({wrapper: tensors, "epoch": 3} if wrapper else tensors, tmp_path / name)
    weights = import_weights(tmp_path / name)
    assert weights.config == {"model": {"backbone": "cspdarknet"}}
    assert weights.tensors["backbone.stages.9.cv1.conv.weight"].tolist() == [0, 1, 2]


def test_a_folder_of_checkpoints_names_its_files(tmp_path):
    (tmp_path / "det_best_model.pth").touch()
    with pytest.raises(UserError, match=r"one of its files as init\.weights: det_best_model\.pth"):
        read_weights(str(tmp_path), importer=import_weights)
