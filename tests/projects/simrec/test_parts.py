import json
import tarfile

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask

from core.config import extended
from core.data import training_batches
from core.errors import UserError
from core.storage import Weights
from core.train import init_state, make_train_step
from projects.simrec import configs, data, losses, task
from projects.simrec.configs import refcoco_small, smoke, smoke_mcn
from projects.simrec.model.backbones import Backbone
from projects.simrec.model.heads import decode_anchor_free
from projects.simrec.predict import decoding
from third_party import glove, refer

TABLE = "text.embedding.weight"


def first_batch(source, number=0):
    return next(
        training_batches(source, 8, seed=0, epoch=0, numbers=range(number, number + 1), batches_per_epoch=4)
    )


def test_a_flip_keeps_image_mask_box_and_words_in_agreement():
    found = data.load(smoke_mcn.get_config())
    source = found.splits["train"]
    words = found.spec["vocabulary"]
    batch = source.read(np.arange(32), None)
    said = 0
    batch = task.mirrored(batch, torch.arange(32) % 3 > 0, source.tokenizer)
    for image, mask, box, tokens in zip(
        *(batch[name] for name in ("image", "mask", "box", "tokens")), strict=True
    ):
        columns = (mask > 0.5).any(0).nonzero()[:, 0]
        assert (columns[0] + columns[-1] + 1) / 2 == pytest.approx(96 * box[0], abs=1.5)
        assert image.amax(0)[mask == 1].float().mean() > 180
        if side := {"left", "right"} & {words[token] for token in tokens}:
            said += 1
            assert side == {"left" if box[0] < 0.5 else "right"}
    assert said > 4


def test_each_batch_has_its_own_size():
    source = data.load(smoke.get_config()).splits["train"]
    assert {first_batch(source, number)["image"].shape[2:] for number in range(16)} == {
        (s, s) for s in (64, 96, 128)
    }


def test_an_empty_target_has_no_positive_and_each_axis_its_own_scale():
    outputs = decode_anchor_free(torch.tensor([0.5, 0.5, 0, 0, 0]).view(1, 5, 1, 1).expand(2, 5, 2, 8))
    targets = torch.tensor([[0, 0, 0, 0], [6.5 / 8, 1.5 / 2, 1 / 8, 1 / 2]])
    assert losses.assign(outputs, targets).nonzero().tolist() == [[1, 14]]
    assert losses.simrec_terms(configs.defaults().loss, outputs, targets, torch.ones(2))["box"].total == 0


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("config", [smoke, smoke_mcn])
def test_half_precision_is_finite_even_without_words(config, precision):
    built = task.build(extended(config.get_config(), train={"precision": precision}, data={"image_size": 64}))
    batch = built.example_batch(size=4)
    batch["tokens"][0] = 0
    assert make_train_step(built)(init_state(built), batch)[1]["loss"].isfinite()


def test_a_box_past_the_edge_suppresses_from_the_edge():
    kept = decoding.suppress(torch.ones(1, 4, 4), torch.tensor([[-2, -1, 1.9, 0.5, 0.7]]), "hard")
    assert kept[0].nonzero().tolist() == [[0, 0], [0, 1]]


def test_frozen_stages_can_keep_their_statistics():
    for settled in (False, True):
        model = {"trained_stages": 2, "frozen_statistics": settled}
        backbone = Backbone(extended(smoke_mcn.get_config(), model=model)).train()
        backbone(torch.ones(2, 3, 64, 64))
        assert [bool(backbone.stages[i].bn.running_mean.any()) for i in (0, 13)] == [not settled, True]
        assert {name.split(".")[1] for name, x in backbone.named_parameters() if x.requires_grad} == {
            "12",
            "13",
        }


def test_every_mask_encoding_and_overlapping_parts():
    expected = np.zeros((6, 8), bool)
    expected[1:4, 2:7] = True
    compressed = coco_mask.encode(np.asfortranarray(expected, np.uint8))
    codes = [
        [[2, 1, 5, 1, 5, 4, 2, 4], [4, 1, 7, 1, 7, 4, 4, 4], [0, 0, 1, 1]],
        {"size": [6, 8], "counts": [13, *[3, 3] * 4, 3, 8]},
        [{"size": [6, 8], "counts": compressed["counts"].decode()}],
    ]
    for code in codes:
        np.testing.assert_array_equal(refer.decode_mask(code, (6, 8)), expected)


def test_word_vectors_and_their_remapping(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_bytes(b"4 2\r\nthe 1 2\r\nat name@x.com 9 9\r\n\r\nat 3 4\r\ncup 5 6\r\n")
    config = configs.defaults(text={"vectors": str(path), "embedding_size": 2})
    built = task.build(config, {"vocabulary": ["PAD", "at", "cup"]})
    assert built.initial()[TABLE].tolist() == [[0, 0], [3, 4], [5, 6]]
    earlier = Weights({TABLE: torch.tensor([[7.0, 8], [9, 9]])}, {}, {"vocabulary": ["cup", "mug"]})
    assert built.adapt(earlier)[TABLE].tolist() == [[0, 0], [3, 4], [7, 8]]
    with pytest.raises(UserError, match="expected a word and 300 numbers"):
        glove.read_vectors(path, {"cup"}, 300)


def test_real_annotations_open(real_data):
    refs = list(refer.read_refs(real_data("sunspot_refs") / "refs(boulder).p"))
    assert (len(refs), sum(len(ref.sentences) for ref in refs)) == (436, 963)


def test_real_coco_masks_have_their_stated_areas(real_data, tmp_path):
    with tarfile.open(real_data("tiny_coco") / "tiny_coco.tar.gz") as archive:
        name = "tiny_coco/annotations/instances_train2017.json"
        archive.extract(name, tmp_path, filter="data")
    instances = refer.read_instances(tmp_path / name).values()
    for instance, stated in zip(
        instances, json.loads((tmp_path / name).read_text())["annotations"], strict=True
    ):
        mask = refer.decode_mask(instance.segmentation, instance.size)
        if stated["iscrowd"]:  # A crowd's stated area is not that of its runs.
            assert mask.sum() == sum(instance.segmentation["counts"][1::2])
            assert np.argwhere(mask).min(0)[::-1] == pytest.approx(instance.box[:2], abs=1)
        else:
            assert mask.sum() == pytest.approx(stated["area"], rel=0.1, abs=15)


def test_the_real_table_has_the_documented_split_and_scales_its_boxes(real_data):
    splits = data.load(
        extended(refcoco_small.get_config(), data={"root": str(real_data("refcoco_small"))})
    ).splits
    assert (len(splits["train"]), len(splits["test"])) == (1126, 281)
    expected = [434.48 / 2 / 640, (13.51 + 375.12 / 2) / 480, 434.48 / 640, 375.12 / 480]
    assert splits["train"].read(np.array([0]), None)["box"][0].tolist() == pytest.approx(expected)
