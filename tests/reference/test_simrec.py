import numpy as np
import pytest
import torch

from core.optim import Clock
from core.train import StepParts, init_state
from projects.simrec import configs, evaluate, losses, task
from projects.simrec.configs import refcoco_mcn, refcoco_simrec
from projects.simrec.data import text
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.model import boxes
from projects.simrec.model.fusion import Garan
from projects.simrec.model.heads import AnchorFreeHead, McnHead, decode_anchor_free
from projects.simrec.predict import decoding
from projects.simrec.weights import import_weights
from tests.helpers import toy_task
from tests.reference.golden import Golden, record_outputs, summaries
from third_party.simrec import convert, rename

GOLDEN = Golden("simrec")
OPTIONS = configs.defaults().loss
LOOSER = {"grad": 5e-2, "mask_fraction": 1e-3, "eval_mask_fraction": 1e-3}
"""The tolerances that come with the reference numbers for whole-model gradients and for thresholded masks."""


def test_every_case_is_replayed():
    kinds = (
        "simrec_",
        "mcn_",
        "garan",
        "rec_",
        "asnls",
        "iou_losses",
        "letterbox_",
        "tokenise",
        "lr_schedules",
        "ema",
    )
    assert GOLDEN.named(*kinds) == list(GOLDEN.cases)


def whole_model(case, tmp_path):
    settings = GOLDEN.cases[case]["settings"]
    weights = GOLDEN.weights(case)
    for name, tensor in weights.items():
        if tensor.ndim == 4:
            tensor *= settings[
                "backbone_conv_gain" if name.startswith("visual_encoder.") else "other_conv_gain"
            ]
    weights["lang_encoder.embedding.weight"] *= settings["embedding_gain"]
    path = tmp_path / "checkpoint.pth"
    torch.save({"state_dict": weights, "epoch": 1}, path)
    imported = import_weights(path)
    path.unlink()
    config = (refcoco_mcn if case.startswith("mcn") else refcoco_simrec).get_config()
    config.update(
        imported.config, text={"vectors": "frozen", "dropout": 0.0}, loss={"consistency_weight": 4.0}
    )
    config.model.dropout = 0.0
    built = task.build(config, imported.spec)
    inputs = GOLDEN.inputs(case)
    with torch.device("meta"):
        model = built.model()
    model.load_state_dict(imported.tensors, assign=True)
    return config, built, model, inputs | {"image": inputs["image"] * settings["image_gain"]}


@pytest.mark.parametrize("case", ["simrec_eval", "mcn_eval"])
def test_evaluation(case, tmp_path):
    config, _, model, inputs = whole_model(case, tmp_path)
    stages = {f"backbone_stage{i}": i for i in (0, 2)} | dict(
        zip(("c3", "c4", "c5"), model.backbone.taps, strict=True)
    )
    paths = {name: f"backbone.stages.{stage}" for name, stage in stages.items()}
    paths |= {
        "gru": "text.gru",
        "words": f"text.layers.{config.text.layers - 1}",
        "sentence": "text",
        "top": "neck.top_proj",
    }
    if case == "simrec_eval":
        paths |= {f"fused{i + 3}": f"fusions.{i}" for i in range(3)} | {"garan": "box_garan"}
        paths |= {"head_features": "head.tower", "box_logits": "head.box", "objectness": "head.objectness"}
    else:
        paths |= {
            "fused5": "fusions.0",
            "bot": "neck.bot_proj",
            "det_garan": "box_garan",
            "seg_garan": "mask_garan",
        }
        paths |= {"det_logits": "head.box", "mask_logits_stride8": "head.aspp"}
    found = record_outputs(model, **paths)
    with torch.no_grad():
        outputs = model.eval()(inputs["image"], inputs["tokens"])
    for name in [name for name in found if name.endswith("garan")]:
        found[name], found[f"{name}_a"] = found[name]
    found["boxes"], *masks = decoding.on_canvas(outputs, config.eval.asnls)
    if masks:
        found |= {
            "mask_logits": outputs.mask_logits,
            "mask_logits_every_40px": outputs.mask_logits[:, 20::40, 20::40],
        }
        found["mask_fraction"] = (masks[0] > config.eval.mask_threshold).float().mean((1, 2))
    else:
        found["objectness_logits"] = found["objectness"].reshape(
            np.shape(GOLDEN.cases[case]["outputs"]["objectness_logits"])
        )
    GOLDEN.check(case, summaries(found, "."), looser=LOOSER)


def rectangles(corners, side):
    masks = torch.zeros(len(corners), side, side)
    for mask, (left, top, right, bottom) in zip(masks, corners, strict=True):
        mask[top:bottom, left:right] = 1
    return masks


def mcn_outputs(terms, outputs):
    named = {"loss": "loss", "loss_det": "detection", "loss_seg": "segmentation"}
    return {theirs: terms[ours].mean() for theirs, ours in named.items()} | {
        "consistency_per_sample": -(outputs.energy + 1e-6).log()
    }


def check_cells(case, outputs, targets):
    assert [row.nonzero()[:, 0].tolist() for row in losses.assign(outputs, targets)] == GOLDEN.cases[case][
        "outputs"
    ]["positive_cells"]


@pytest.mark.parametrize("case", ["simrec_train", "mcn_train"])
def test_training(case, tmp_path):
    _, built, model, inputs = whole_model(case, tmp_path)
    batch = inputs | {"box": inputs["boxes"], "weight": torch.ones(4)}
    seen = record_outputs(model, outputs="head")
    if case == "mcn_train":
        found = mcn_outputs(
            built.loss(model, batch | {"mask": rectangles(inputs["mask_rectangles"], 160)}, None),
            seen["outputs"],
        )
    else:
        found = {"loss": built.loss(model, batch, None)["loss"].mean()}
        check_cells(case, seen["outputs"], inputs["boxes"])
    found["loss"].backward()
    grads = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    for prefix, tensors in (("grad", grads), ("after", dict(model.named_buffers()))):
        wanted = [
            name
            for name in GOLDEN.cases[case]["shapes"]
            if f"{prefix}/{name}.norm" in GOLDEN.cases[case]["outputs"]
        ]
        found |= {f"{prefix}/{name}": tensors[rename(name)] for name in wanted}
    found["grad_norm"] = torch.stack([x.norm() for x in grads.values()]).norm()
    GOLDEN.check(case, summaries(found, "."), looser=LOOSER, without=["positive_cells"])


def loaded(module, case, prefix):
    tensors = convert({f"{prefix}.{name}": x for name, x in GOLDEN.weights(case).items()})
    module.load_state_dict({name.partition(".")[2]: x for name, x in tensors.items()})
    return module


def test_garan():
    layer = loaded(Garan(6, 8, 2, 0.1, transposed=True), "garan", "det_garan").eval()
    inputs = GOLDEN.inputs("garan")
    output, spread = layer(inputs["features"], inputs["sentence"])
    GOLDEN.check(
        "garan",
        {"output": output, "a": spread, "output_wide": layer(inputs["features_wide"], inputs["sentence"])[0]},
    )
    layer.transposed = False
    torch.testing.assert_close(layer(inputs["features"], inputs["sentence"])[1], spread.mT)


def test_anchor_free_head():
    head = loaded(AnchorFreeHead(16, 256), "rec_head", "head")
    inputs = GOLDEN.inputs("rec_head")
    outputs = head(inputs["features"].requires_grad_())
    check_cells("rec_head", outputs, inputs["boxes"])
    loss = losses.simrec_terms(OPTIONS, outputs, inputs["boxes"], torch.ones(4))["loss"].mean()
    loss.backward()
    grads = {f"head.{name}": x.grad for name, x in head.named_parameters()}
    found = {
        f"grad/{name}": grads[ours]
        for name in GOLDEN.cases["rec_head"]["shapes"]
        if (ours := rename(f"head.{name}")) in grads
    }
    found |= {"loss": loss, "grad/features": inputs["features"].grad}
    GOLDEN.check("rec_head", summaries(found, "."), without=["positive_cells"])


def test_assignment():
    case = "rec_assignment"
    inputs = GOLDEN.inputs(case)
    settings = GOLDEN.cases[case]["settings"]
    scale, shift = (torch.tensor(settings[name])[:, None, None] for name in ("scale", "shift"))
    maps = (inputs["raw"] * scale + shift).requires_grad_()
    outputs = decode_anchor_free(maps)
    check_cells(case, outputs, inputs["boxes"])
    terms = losses.simrec_terms(OPTIONS, outputs, inputs["boxes"], torch.ones(5))
    found = {
        theirs: terms[ours].mean()
        for theirs, ours in {"loss": "loss", "loss_iou": "box", "loss_obj": "objectness"}.items()
    }
    found |= {"grad_t": torch.autograd.grad(found["loss"], maps)[0], "eval_boxes": outputs.best()}
    GOLDEN.check(case, found, without=["positive_cells"])


def test_mcn_head():
    config = configs.defaults(loss={"consistency_weight": 3.0})
    inputs = GOLDEN.inputs("mcn_head")
    head = loaded(McnHead(8, config.model.anchors, config.model.dilations), "mcn_head", "head")
    maps = {
        name: inputs[name].requires_grad_() for name in ("det_features", "seg_features", "det_a", "seg_a")
    }
    best, masks = decoding.on_canvas(head.eval()(*maps.values()), config.eval.asnls)
    outputs = head.train()(*maps.values())
    targets = (inputs["boxes"], rectangles(inputs["mask_rectangles"], 416))
    found = mcn_outputs(losses.mcn_terms(config.loss, outputs, *targets, torch.ones(3)), outputs)
    found["loss"].backward()
    found |= {f"grad/{name}": x.grad for name, x in maps.items()} | {"grad/dconv.bias": head.box.bias.grad}
    found |= {
        "eval_boxes": best,
        "eval_mask_fraction": (masks > config.eval.mask_threshold).float().mean((1, 2)),
    }
    GOLDEN.check(
        "mcn_head", summaries(found, "."), looser={"eval_mask_fraction": LOOSER["eval_mask_fraction"]}
    )


def test_asnls():
    inputs = GOLDEN.inputs("asnls")
    GOLDEN.check(
        "asnls",
        {x: decoding.suppress(inputs["logits"].sigmoid(), inputs["boxes"], x) for x in ("adaptive", "hard")},
    )


def test_box_losses():
    inputs = GOLDEN.inputs("iou_losses")
    predicted = (inputs["pred"] + inputs["jitter"]).requires_grad_()
    found = {"iou": boxes.iou(boxes.corners(predicted), boxes.corners(inputs["target"]))}
    for kind in ("iou", "giou"):
        loss = boxes.box_loss(predicted, inputs["target"], kind)
        found |= {f"{kind}_loss": loss, f"{kind}_grad": torch.autograd.grad(loss.sum(), predicted)[0]}
    GOLDEN.check("iou_losses", found)


def test_letterboxed_boxes():
    inputs = GOLDEN.inputs("letterbox_boxes")
    fits = [Letterbox(*size, 416) for size in inputs["sizes_hw"].tolist()]
    normalised = torch.stack(
        [fit.box(box) for fit, box in zip(fits, inputs["boxes_xywh"].tolist(), strict=True)]
    )
    found = {
        "geometry": [(fit.rows, fit.columns, fit.left, fit.top) for fit in fits],
        "original_boxes": torch.stack(
            [fit.restore_box(box) for fit, box in zip(fits, inputs["canvas_xyxy"], strict=True)]
        ),
    }
    GOLDEN.check(
        "letterbox_boxes",
        found | {"normalised_boxes": normalised, "mirrored_boxes": boxes.mirror(normalised)},
    )


def test_letterboxed_pixels():
    case = "letterbox_pixels"
    fit = Letterbox(7, 12, 8)
    inputs = GOLDEN.inputs(case)
    image = fit.image((128 + 50 * inputs["pixels"]).round().clamp(0, 255).byte().permute(2, 0, 1)).permute(
        1, 2, 0
    )
    assert (image - torch.tensor(GOLDEN.cases[case]["outputs"]["image"])).abs().max() <= 1
    mask = inputs["mask_noise"] > -0.7
    restored = fit.restore_mask(inputs["prediction_noise"] > 0)
    overlap, *precisions = evaluate.mask_scores(restored > 0, mask).values()
    GOLDEN.check(
        case,
        {"mask": fit.mask(mask), "restored": restored, "mask_iou": overlap, "precision": precisions},
        without=["image"],
    )


def test_tokens():
    inputs, expected = (GOLDEN.cases["tokenise"][part] for part in ("inputs", "outputs"))
    corpus, sentences = (inputs[name]["values"] for name in ("corpus", "sentences"))
    vocabulary = text.build_vocabulary(corpus)
    assert vocabulary == expected["vocabulary"]
    found = {
        "ids": text.Tokenizer(vocabulary, 15)(sentences),
        "longest": max(len(text.words_of(x)) for x in corpus),
    }
    GOLDEN.check("tokenise", found, without=["vocabulary"])


def test_schedules():
    inputs = GOLDEN.inputs("lr_schedules")
    found = {}
    for name, config in (("cosine", refcoco_simrec.get_config()), ("step", refcoco_mcn.get_config())):
        rate = torch.tensor(config.optim.lr, dtype=torch.float64)
        found[name] = task.optimization(config, 10).schedule()(rate, Clock.at(inputs[f"{name}_steps"], 10))
    GOLDEN.check("lr_schedules", found, 1e-6)


def test_average():
    average = task.build(
        configs.defaults(train={"ema_decay": GOLDEN.cases["ema"]["settings"]["alpha"]})
    ).recipe.average
    first, *later = GOLDEN.inputs("ema")["weights"]
    history = [{"params": {"w": first}, "buffers": {}}]
    toy = toy_task(average=average)
    for step, weights in enumerate(later):
        state = init_state(toy) | {"params": {"w": weights}, "ema": history[-1], "step": torch.tensor(step)}
        history.append(StepParts(toy).average(state)["ema"])
    GOLDEN.check("ema", {"average": torch.stack([x["params"]["w"] for x in history[1:]])})
