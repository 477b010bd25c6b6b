import pytest
import torch

from core import losses
from core.config import extended
from core.optim import Clock
from projects.vipformer import configs, task
from projects.vipformer.losses import contrastive_terms
from projects.vipformer.model import geometry
from projects.vipformer.model.encoders import Classifier, Pretrainer
from projects.vipformer.weights import convert
from tests.reference.golden import Golden, record_outputs, summaries
from third_party.vipformer import rename

GOLDEN = Golden("vipformer")


def config_of(settings):
    same = ("width", "heads", "mlp_ratio", "groups", "group_size", "centring")
    model = {name: settings[name] for name in same if name in settings} | {"layers": settings["self_layers"]}
    model |= {"image_patch": settings.get("patch", 12), "dropout": 0.0, "attention_dropout": 0.0}
    return configs.defaults(model=model, data={"image_size": tuple(settings.get("image_size", [144]))})


def loaded(module, tensors):
    module.load_state_dict(tensors)
    return module.eval()


def test_every_case_is_replayed():
    kinds = (
        "fps",
        "knn",
        "point_enc",
        "image_enc",
        "finetune",
        "ntxent",
        "loss_",
        "pretrain_step",
        "lr_",
        "parameter",
        "part_segmentation",
    )
    assert set(GOLDEN.cases) == set(GOLDEN.named(*kinds))


@pytest.mark.parametrize("case", GOLDEN.named("fps"))
def test_farthest_points(case):
    points = GOLDEN.inputs(case)["points"].float()
    count = GOLDEN.cases[case]["settings"]["groups"]
    GOLDEN.check(case, {"indices": geometry.farthest_points(points, count)})


def test_grouping():
    points = GOLDEN.inputs("knn_grouping")["points"]
    settings = GOLDEN.cases["knn_grouping"]["settings"]
    size = settings["group_size"]
    centres, first3 = geometry.group(points, settings["groups"], size, "first3")
    loose, scan = (geometry.nearest_points(points, centres, size, scan_order=x) for x in (False, True))
    # "all" leaves the order open, so its patches are put into scan order here.
    places = (scan[..., None] == loose[:, :, None]).long().argmax(3)[..., None].expand(-1, -1, -1, 3)
    outputs = {"centres": centres, "neighbours_sorted": loose.sort().values, "neighbours_scan": scan}
    centred = geometry.group(points, settings["groups"], size, "all")[1].gather(2, places)
    GOLDEN.check("knn_grouping", outputs | {"patches_first3": first3, "patches_all": centred})


def check_encoder(case, encoder, inputs, **stages):
    trunk = {"after_cross": "trunk.cross", "after_self_0": "trunk.layers.0"}
    last = f"trunk.layers.{len(encoder.trunk.layers) - 1}"
    found = record_outputs(encoder, patch_embedding="patches", tokens=last, **trunk, **stages)
    backbone = encoder(inputs)
    if "point_embedding" in stages:  # The encoder itself keeps this in factors.
        encoder.context(inputs)
    GOLDEN.check(case, summaries(found) | {"backbone": backbone, "projection": encoder.projection(backbone)})


@pytest.mark.parametrize("case", GOLDEN.named("point_encoder"))
def test_point_encoder(case):
    weights = convert(GOLDEN.weights(case), {})
    model = loaded(
        task.build(config_of(GOLDEN.cases[case]["settings"]), weights.spec).model(), weights.tensors
    )
    check_encoder(
        case,
        model.point,
        *GOLDEN.inputs(case).values(),
        point_embedding="context",
        position_embedding="positions",
    )


@pytest.mark.parametrize("case", GOLDEN.named("image_encoder"))
def test_image_encoder(case):
    encoder = loaded(
        task.build(config_of(GOLDEN.cases[case]["settings"])).model().image, rename(GOLDEN.weights(case))
    )
    check_encoder(case, encoder, GOLDEN.inputs(case)["images"].permute(0, 3, 1, 2))


def test_classifier():
    case = "finetune_classifier"
    settings = GOLDEN.cases[case]["settings"]
    inputs = GOLDEN.inputs(case)
    weights = convert(GOLDEN.weights(case), {})
    built = task.build(configs.finetuning(config_of(settings), "modelnet40"), weights.spec)
    model = loaded(built.model(), weights.tensors)
    found = record_outputs(model, logits="classifier")
    batch = {"points": inputs["points"], "label": inputs["labels"], "start": None, "weight": torch.ones(3)}
    loss = built.loss(model, batch, None)["loss"].mean()
    GOLDEN.check(case, found | {"loss": loss})


def segmenter(settings):
    config = extended(
        config_of(settings),
        data={"dataset": "shapenetpart"},
        model={"taps": tuple(settings["tap_layers"])},
        train={"stage": "segment"},
    )
    return task.build(config).model


def test_part_segmentation():
    case = "part_segmentation"
    inputs = GOLDEN.inputs(case)
    model = loaded(segmenter(GOLDEN.cases[case]["settings"])(), convert(GOLDEN.weights(case), {}).tensors)
    logits = model(inputs["points"], inputs["categories"])
    GOLDEN.check(case, summaries({"logits": logits}) | {"logits_last_point": logits[:, -1]})


def with_gradients(value, inputs):
    grads = torch.autograd.grad(value, list(inputs.values()), materialize_grads=True)
    return {f"grad_{name}": grad for name, grad in zip(inputs, grads, strict=True)}


def test_nt_xent():
    inputs = {name: x.requires_grad_() for name, x in GOLDEN.inputs("ntxent").items()}
    loss = losses.nt_xent(
        inputs["a"], inputs["b"], torch.ones(6), GOLDEN.cases["ntxent"]["settings"]["temperature"]
    ).mean()
    GOLDEN.check("ntxent", {"loss": loss} | with_gradients(loss, inputs))


def means(terms):
    return {"intra": 0.0, "cross": 0.0} | {
        name.replace("loss", "total"): term.mean() for name, term in terms.items()
    }


@pytest.mark.parametrize("case", GOLDEN.named("loss_"))
def test_objective(case):
    settings = dict(GOLDEN.cases[case]["settings"])
    inputs = {k: x.requires_grad_() for k, x in GOLDEN.inputs(case).items()}
    options = configs.defaults(loss={"mode": settings.pop("modality"), **settings}).loss
    outputs = means(contrastive_terms(options, inputs["z1"], inputs["z2"], inputs["z_image"], torch.ones(6)))
    GOLDEN.check(case, outputs | with_gradients(outputs["total"], inputs))


def test_pretraining_step():
    case = "pretrain_step"
    inputs = GOLDEN.inputs(case)
    upstream = GOLDEN.weights(case)
    files = [
        {name.removeprefix(p): x for name, x in upstream.items() if name.startswith(p)}
        for p in ("pc.", "img.")
    ]
    built = task.build(config_of(GOLDEN.cases[case]["settings"]))
    model = loaded(built.model(), convert(*files).tensors).train()
    batch = {
        "points": torch.stack([inputs["view1"], inputs["view2"]], 1),
        "start": torch.zeros(6, 2, dtype=torch.int64),
        "image": inputs["images"].permute(0, 3, 1, 2),
        "weight": torch.ones(6),
    }
    outputs = means(built.loss(model, batch, None))
    outputs["total"].backward()
    found = {f"grad/{name}": x.grad for name, x in model.named_parameters()}
    found |= {f"new/{name}": x for name, x in model.named_buffers()}
    for stored in GOLDEN.cases[case]["outputs"]:
        if "/" in stored and stored.endswith("_norm"):
            kind = stored.split("/")[0]
            encoder, name = stored.split("/")[1].removesuffix("_norm").split(".", 1)
            [ours] = rename({name: torch.empty(0)})
            tensor = found[f"{kind}/{'point' if encoder == 'pc' else 'image'}.{ours.replace('k_proj', 'kv')}"]
            outputs |= summaries(
                {stored.removesuffix("_norm"): tensor.chunk(2)[0] if "k_proj" in name else tensor}
            )
    GOLDEN.check(case, outputs)


@pytest.mark.parametrize("case", GOLDEN.named("lr_"))
def test_warm_restarts(case):
    settings = GOLDEN.cases[case]["settings"]
    names = {"cycle_epochs": "cycle", "warmup_epochs": "warmup", "min_lr": "min_lr", "cycle_factor": "gamma"}
    schedule = task.optimization(
        configs.defaults(optim={ours: settings[theirs] for ours, theirs in names.items()})
    ).schedule()
    rates = schedule(
        torch.tensor(settings["max_lr"], dtype=torch.float64),
        Clock.at(7 * torch.arange(settings["epochs"]), 7),
    )
    GOLDEN.check(case, {"lr": rates}, 1e-6)


def test_parameter_counts():
    def size(module):
        return sum(param.numel() for param in module.parameters())

    settings = GOLDEN.cases["parameter_counts"]["settings"]
    counts = {}
    with torch.device("meta"):
        for name, architecture in settings["architectures"].items():
            options = config_of(architecture).model
            both = Pretrainer(options, settings["image_size"])
            head = Classifier(options, settings["classes"]).classifier
            counts[f"{name}/point"] = size(both.point)
            counts[f"{name}/image"] = size(both.image)
            counts[f"{name}/classifier"] = size(both.point) + size(head)
        counts["part_segmentation"] = size(segmenter(settings["part_segmentation"])())
    assert counts == GOLDEN.cases["parameter_counts"]["outputs"]
