"""Layouts, weights, prediction and export, through the command line."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from core.nn import ResNet
from core.storage import read_weights, save_weights
from projects.simrec import data
from projects.simrec.configs import smoke_mcn
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.main import PROJECT
from projects.simrec.model.backbones import Backbone
from tests.helpers import read_json
from tests.processes import run_command


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    run_command(
        1,
        "simrec",
        "--config=smoke_mcn",
        "--config.optim.lr=0.01",
        "--config.train.epochs=6",
        f"--workdir={workdir}",
    )
    return workdir


@pytest.fixture
def scenes():
    return data.load(smoke_mcn.get_config()).splits["test"]


def scored(cli, tmp_path, trained, *flags):
    cli(PROJECT, f"--config.init.weights={trained}", "--mode=eval", "--workdir=out", *flags)
    return {
        name: x
        for name, x in read_json(tmp_path / "out/eval.json")["metrics"].items()
        if name.startswith("test/")
    }


def test_a_run_keeps_both_bests_and_shows_samples(trained):
    assert {path.stem for path in trained.glob("*.safetensors")} == {"best", "best_mask", "last"}
    assert set(EventAccumulator(str(trained / "tensorboard")).Reload().Tags()["images"]) == {
        "val/samples",
        "val_samples",
        "test_samples",
    }


def test_every_layout_gives_the_same_scores_with_one_backbone_pass_an_image(
    cli, trained, scenes, tmp_path, monkeypatch
):
    seen = []
    forward = Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, images: seen.append(len(images)) or forward(self, images)
    )
    expected = scored(cli, tmp_path, trained, "--config.data.splits=test")
    assert sum(seen) == 2 and expected["test/count"] == sum(len(x.sentences) for x in scenes.referents) > 16

    root = tmp_path / "data"
    rows = []
    records = []
    for folder in ("images/train2014", "anns", "masks/mine"):
        (root / folder).mkdir(parents=True)
    for number, referent in enumerate(scenes.referents):
        name = f"COCO_train2014_{number // 4:012d}.jpg"
        mask = referent.read_mask(128, 128).numpy()
        (root / "images/train2014" / name).write_bytes((scenes.root / referent.image).read_bytes())
        np.save(root / f"masks/mine/{number}.npy", mask.astype(np.uint8))
        Image.fromarray(mask).save(root / f"masks/{number}.png")
        for sentence in referent.sentences:
            records.append({"iid": number // 4, "bbox": referent.box, "refs": [sentence], "mask_id": number})
            # As if the images had been shrunk since they were annotated.
            rows.append(
                [
                    name,
                    sentence,
                    *np.multiply(referent.box, (2, 4, 2, 4)),
                    256,
                    512,
                    f"masks\\{number}.png",
                    "Test",
                ]
            )
    (root / "anns/mine.json").write_text(json.dumps({"test": records}))
    with (root / "boxes.csv").open("w") as file:
        csv.writer(file).writerows(
            [["Image", "Text", *"xywh", "orig_width", "orig_height", "mask", "split"], *rows]
        )
    for dataset in ("mine", "table"):
        assert scored(
            cli, tmp_path, trained, "--config.data.root=data", f"--config.data.dataset={dataset}"
        ) == pytest.approx(expected)

    flags = ("--config=smoke", "--config.data.root=data")
    assert "data.dataset may be mine" in cli(PROJECT, *flags, "--config.data.dataset=refcoco", code=2).err
    assert (
        "no split testA. It has val, test"
        in cli(PROJECT, "--config=smoke", "--config.data.splits=testA", code=2).err
    )
    rows = f"{name},cup,1,1,9,9,train\n{name},cup,100,1,99,9,train\n{rows[0][0]},cup,1,1,9,9,val\n"
    (root / "boxes.csv").write_text(f"image,text,x,y,w,h,split\n{rows}")
    assert "line 3: the box" in cli(PROJECT, *flags, "--config.data.dataset=table", code=2).err


@pytest.mark.thorough
def test_predictions_are_in_the_images_own_pixels_and_agree_with_the_export(cli, trained, scenes, tmp_path):
    Image.open(scenes.root / scenes.referents[0].image).resize((300, 150)).save(tmp_path / "wide.png")
    flags = (f"--config.init.weights={trained}", "--mode=predict", "--input=wide.png")
    assert "--text=" in cli(PROJECT, *flags, code=2).err
    [line] = cli(PROJECT, *flags, "--text=The RED zebra!").lines
    assert line["unknown_words"] == ["zebra"] and Image.open(line["picture"]).width >= 300

    cli(PROJECT, flags[0], "--mode=export", "--workdir=out")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    words = json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"])
    canvas = Letterbox(150, 300, 96).image(torch.tensor(np.array(Image.open("wide.png"))).permute(2, 0, 1))
    tokens = np.array([[words.index("the"), words.index("red"), 1, 0, 0, 0]])
    [box], _ = session.run(None, {"image": canvas[None].numpy() / np.float32(255), "tokens": tokens})
    assert [*line["box"], line["score"]] == pytest.approx(
        [*(box[:4] - [0, 24, 0, 24]) * 300 / 96, box[4]], abs=0.02
    )


def test_finetuning_moves_word_vectors_with_their_words(cli, trained, scenes, tmp_path):
    rows = [
        {"image": str(scenes.root / x.image), "text": "teal square", "bbox": x.box, "mask": x.mask}
        for x in scenes.referents
    ]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "glove.txt").write_text("teal" + " 7" * 8)
    flags = (
        "--config.data.dataset=table",
        "--config.data.root=.",
        "--config.text.vectors=glove.txt",
        "--config.train.batch_size=4",
    )
    cli(PROJECT, "--config=smoke_mcn", *flags, f"--config.init.weights={trained}", "--workdir=run")
    old = read_weights(str(trained))
    new = read_weights("run")
    assert new.spec["vocabulary"][3:] == ["teal", "square"]
    rows = [x.tensors["text.embedding.weight"][x.spec["vocabulary"].index("square")] for x in (old, new)]
    assert torch.equal(*rows) and (new.tensors["text.embedding.weight"][3] == 7).all()


def test_a_resnet_fills_only_the_backbone_and_a_wrong_one_is_refused(cli, tmp_path):
    tensors = ResNet("resnet18", classes=3).state_dict()
    names = {
        "stem.0.conv": "conv1",
        "stem.0.bn": "bn1",
        "shortcut.conv": "downsample.0",
        "shortcut.bn": "downsample.1",
        "logits": "fc",
    }
    names |= {f"layers.{i}": f"layer{i + 1}" for i in range(4)} | {
        f"m.{i}.{x}": f"{x}{i + 1}" for i in range(2) for x in ("conv", "bn")
    }
    for ours, theirs in names.items():
        tensors = {name.replace(ours, theirs): x for name, x in tensors.items()}
    torch.save(tensors, tmp_path / "resnet.pth")
    flags = (
        "--config=smoke",
        "--config.init.weights=resnet.pth",
        "--config.model.trained_stages=0",
        "--config.train.stop_at_step=1",
    )
    assert "--config.model.backbone=resnet18" in cli(PROJECT, *flags, code=2).err
    cli(PROJECT, *flags, "--config.model.backbone=resnet18", "--workdir=run")
    assert torch.equal(
        load_file("run/last.safetensors")["backbone.stages.4.1.m.1.conv.weight"],
        tensors["layer4.1.conv2.weight"],
    )


def test_weights_without_words_take_them_from_their_data(cli, trained, scenes, tmp_path):
    weights = read_weights(str(trained))
    header = {
        "project": "simrec",
        "config": weights.config,
        "spec": {"words": weights.spec["words"]},
        "step": 0,
    }
    save_weights(tmp_path / "bare.safetensors", {"params": weights.tensors, "buffers": {}}, header)
    asked = (
        "--mode=predict",
        f"--input={scenes.root / scenes.referents[0].image}",
        "--text=red square",
        "--pictures=",
    )
    assert "no vocabulary" in cli(PROJECT, "--config.init.weights=bare.safetensors", *asked, code=2).err
    found = cli(
        PROJECT, "--config.init.weights=bare.safetensors", f"--config.data.root={scenes.root}", *asked
    ).lines
    assert found == cli(PROJECT, f"--config.init.weights={trained}", *asked).lines
