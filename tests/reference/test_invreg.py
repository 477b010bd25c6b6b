"""Replays numbers from upstream's InvReg through our own code."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ml_collections import ConfigDict
from torch.nn.functional import normalize

from core import losses
from core.config import Optimization
from core.data import Data
from core.optim import Clock
from projects.invreg import configs, evaluate, task
from projects.invreg.data.faces import PairedFaces, PairList
from projects.invreg.losses.invariance import Penalty, objective
from projects.invreg.losses.partition_objective import partition_objective
from projects.invreg.model.cifp import find_false_positives
from projects.invreg.model.head import MarginHead
from projects.invreg.task.partitions import Projection
from projects.invreg.weights import import_weights
from tests.reference.golden import Golden, summaries
from third_party import recordio

GOLDEN = Golden("invreg")
ROUTES = [MarginHead.by_definition, MarginHead.in_closed_form]


def gradients(value, prefix="", **leaves):
    found = torch.autograd.grad(value, list(leaves.values()), retain_graph=True)
    return summaries({f"grad_{prefix}{name}": grad for name, grad in zip(leaves, found, strict=True)})


def test_every_case_is_replayed():
    kinds = (
        "iresnet",
        "head_",
        "irm_",
        "supcon",
        "projection_",
        "partition_",
        "verification",
        "schedules",
        "recordio",
    )
    assert GOLDEN.named(*kinds) == list(GOLDEN.cases)


@pytest.mark.parametrize("case", GOLDEN.named("iresnet"))
def test_backbone(case, tmp_path):
    torch.save(GOLDEN.weights(case), tmp_path / "backbone.pth")
    weights = import_weights(tmp_path / "backbone.pth")
    assert weights.config["model"]["name"] == GOLDEN.cases[case]["settings"]["network"]
    model = task.build(configs.defaults(**weights.config), weights.spec).model().eval()
    model.load_state_dict(weights.tensors)
    with torch.no_grad():
        embeddings = model.backbone(GOLDEN.inputs(case)["images"])
    GOLDEN.check(
        case, {"embeddings": embeddings, "num_parameters": sum(p.numel() for p in model.parameters())}
    )


def head_case(case):
    inputs = GOLDEN.inputs(case)
    settings = GOLDEN.cases[case]["settings"]
    weights = GOLDEN.weights(case)
    options = {name: settings[name] for name in ("scale", "margin", "cifp")} | {
        "margin_type": settings["mode"]
    }
    head = MarginHead(*weights["kernel"].shape, configs.defaults(head=options).head)
    head.load_state_dict(weights)
    labels = inputs["labels"]
    embeddings = inputs["noise"] + inputs["pull"][:, None] * normalize(weights["kernel"].T[labels])
    return head, embeddings.requires_grad_(), labels, torch.ones(len(labels))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", GOLDEN.named("head_"))
def test_head(case, route):
    head, embeddings, labels, weight = head_case(case)
    scores = route(head, embeddings, labels, weight)
    logits, cosines = head.logits(embeddings, labels, weight)
    found = find_false_positives(cosines.detach(), labels, weight)
    margined = head.with_margin(cosines.gather(1, labels[:, None])[:, 0])
    rivals = normalize(head.kernel.T[found.columns])
    total, count = head.false_positive_sums(normalize(embeddings), margined, rivals, found)
    outputs = {
        "loss": scores.loss.mean(),
        "accuracy": scores.accuracy.mean() / 100,
        "logits": logits,
        "cifp_k": found.rank,
        "cifp_threshold": found.threshold,
        "cifp_hard_count": found.members.sum(1),
        "cifp_r": total / count.clamp(min=1),
    }
    GOLDEN.check(case, outputs | gradients(scores.loss.mean(), embeddings=embeddings, kernel=head.kernel))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", GOLDEN.named("irm_"))
def test_penalty(case, route):
    head, embeddings, labels, weight = head_case(case)
    inputs = GOLDEN.inputs(case)
    settings = GOLDEN.cases[case]["settings"]
    config = configs.defaults(penalty={"type": settings["irm"], "weight": settings["lambda"], "growth": 1.0})
    # The first partition gets a third environment, which stays empty. A third partition is not yet learned.
    first = torch.nn.functional.pad(inputs["partition_0"], (0, 1), value=-torch.inf)
    extras = {
        "partitions": torch.stack([first, inputs["partition_1"], -first]),
        "active": torch.arange(3) < 2,
    }
    context = task.Context(None, None, Clock.at(0, 1), extras, None)
    scores = route(head, embeddings, labels, weight)
    terms = objective(Penalty(**config.penalty), scores, {"label": labels, "weight": weight}, context)
    outputs = {"penalty": terms["penalty"].mean(), "total": terms["loss"].mean()}
    for name, value in list(outputs.items()):
        outputs |= gradients(value, f"{name}_", embeddings=embeddings, kernel=head.kernel)
    GOLDEN.check(case, outputs)


def contrastive(case, features):
    labels = GOLDEN.inputs(case)["labels"]
    temperature = GOLDEN.cases[case]["settings"]["temperature"]
    return losses.supervised_contrastive(features, labels, torch.ones(len(labels)), temperature).mean()


def test_supervised_contrastive_loss():
    features = GOLDEN.inputs("supcon")["features"].requires_grad_()
    loss = contrastive("supcon", features)
    GOLDEN.check("supcon", {"loss": loss} | gradients(loss, features=features))


def test_projection():
    case = "projection_supcon"
    model = Projection(512, 128)
    gain = GOLDEN.cases[case]["settings"]["weight_gain"]
    model.load_state_dict({name: x * gain if x.ndim == 2 else x for name, x in GOLDEN.weights(case).items()})
    projected = model(GOLDEN.inputs(case)["embeddings"])
    loss = contrastive(case, projected)
    outputs = {"loss": loss, "projection_first8": projected[:, :8]}
    GOLDEN.check(case, outputs | gradients(loss, **dict(model.named_parameters())))


def our_constraint(settings):
    if not settings["constrain"]:
        return "none"
    if settings["nonorm"]:
        return "confident"
    return "relaxed" if settings["cons_relax"] else "balance"


@pytest.mark.parametrize("case", GOLDEN.named("partition_"))
def test_partition_objective(case):
    inputs = GOLDEN.inputs(case)
    settings = GOLDEN.cases[case]["settings"]
    options = ConfigDict()
    options.update(
        loss_mode=settings["loss_mode"],
        penalty_mode=settings["irm_mode"],
        constraint=our_constraint(settings),
        normalize=not settings["nonorm"],
        temperature=settings["temperature"],
        penalty_temperature=settings["irm_temp"],
        penalty_weight=settings["irm_weight"],
    )
    logits = (inputs["partition_matrix"] + torch.tensor(settings.get("column_offset", 0))).requires_grad_()
    parts = partition_objective(
        options, logits, inputs["features"], inputs["labels"], torch.ones(len(inputs["labels"]))
    )
    outputs = parts._asdict() | {"env_losses": parts.losses}
    GOLDEN.check(case, outputs | gradients(parts.objective, partition_matrix=logits))


def test_verification():
    inputs = {name: x.double().numpy() for name, x in GOLDEN.inputs("verification").items()}
    settings = GOLDEN.cases["verification"]["settings"]
    same = inputs["issame"]
    second = inputs["second"] + settings["same_mix"] * same[:, None] * inputs["first"]
    plain = np.stack([inputs["first"], second], 1).reshape(2 * len(same), -1)
    views = np.stack([plain, plain + settings["flip_mix"] * inputs["flip_noise"]], 1)
    pairs = np.arange(len(plain)).reshape(-1, 2)
    far = settings["far_target"]

    # With a model that gives these views, the scores come from the evaluator that a run uses.
    model = SimpleNamespace(embed=lambda batch: batch["image"][..., 0])
    embedded = evaluate.summed_views(model, {"image": torch.from_numpy(views).transpose(1, 2)})
    runner = SimpleNamespace(collect=lambda *_, everywhere: embedded)
    source = PairedFaces({"all": PairList(None, pairs, same)}, None, {})
    scores = evaluate.evaluate(far, 0.01, runner, Data({"test": source}), "test").metrics

    rows = []
    for rest, fold in evaluate.Trials(evaluate.distances_of(views.sum(1), pairs), same == 1).folds():
        threshold, far_threshold = rest.best_threshold(), rest.threshold_at(far)
        accuracy = np.mean((fold.distances < threshold) == fold.same)
        rates = [fold.accept_rate(kind, far_threshold) for kind in (True, False)]
        rows.append([accuracy, threshold, *rates, far_threshold])
    names = ("accuracy", "threshold", "tar", "far", "far_threshold")
    outputs = {f"fold_{name}": values for name, values in zip(names, np.transpose(rows), strict=True)}
    outputs |= {name: scores[name] / 100 for name in ("accuracy", "accuracy_std", "tar", "tar_std")}
    GOLDEN.check("verification", outputs | {"mean_norm": scores["norm"]})


def test_schedules():
    inputs = GOLDEN.inputs("schedules")
    settings = GOLDEN.cases["schedules"]["settings"]
    config = configs.defaults(
        penalty={"weight": settings["lambda_0"]}, optim={"milestones": tuple(settings["milestones"])}
    )
    rates = Optimization.from_config(config).schedule()(
        torch.tensor(settings["lr"]).double(), Clock.at(inputs["steps_done"], 11_372)
    )
    penalty_weights = Penalty(**config.penalty).weight_in(inputs["epochs"].double())
    GOLDEN.check("schedules", {"lambda": penalty_weights, "lr": rates}, 1e-6)


def test_recordio(tmp_path):
    case = GOLDEN.cases["recordio"]
    path = tmp_path / "train.rec"
    for suffix in ("rec", "idx"):
        (tmp_path / f"train.{suffix}").write_bytes(bytes(case["inputs"][suffix]["values"]))
    keys, offsets = (x.tolist() for x in recordio.read_index(tmp_path / "train.idx"))
    with path.open("rb") as file:
        records = dict(zip(keys, (recordio.read_record(file, offset) for offset in offsets), strict=True))
    assert [list(records[key].labels) for key in sorted(keys)] == case["outputs"]["labels"]
    assert [list(records[key].data) for key in sorted(keys)] == case["outputs"]["data"]
    expected = [offsets[keys.index(key)] for key in case["outputs"]["image_keys"]]
    assert recordio.image_offsets(path).tolist() == expected
    (tmp_path / "train.idx").unlink()
    assert recordio.image_offsets(path).tolist() == expected

    recordio.write(tmp_path / "ours.rec", ((key, x.labels, x.data) for key, x in records.items()))
    assert (tmp_path / "ours.rec").read_bytes() == path.read_bytes()
