import numpy as np
import pytest
import torch

from core import losses
from core.config import Optimization
from core.data.mixing import blend
from core.model import Skeleton
from core.optim import Clock
from core.state import replace
from core.train import init_state, make_train_step
from projects.parallelformer import configs, task
from projects.parallelformer.data import transforms
from projects.parallelformer.data.conversion import ClipFormat, centred, convert
from projects.parallelformer.data.skeletons import LAYOUTS
from projects.parallelformer.data.source import Cropping
from projects.parallelformer.losses import MaskedPrediction, choose_visible, hidden_mask, motion_scores
from projects.parallelformer.model import to_patches
from projects.parallelformer.weights import import_weights, resize_time
from tests.reference.golden import Golden, record_outputs, summaries
from third_party import ntu
from third_party.parallelformer import rename
from third_party.skeleton_sets import Clip

GOLDEN = Golden("parallelformer")
NTU = LAYOUTS["ntu"]
KEYS = {"dim_feat": "width", "depth": "depth", "num_heads": "heads", "mlp_ratio": "mlp_ratio", "mode": "mode"}
KEYS |= {"pred_depth": "predictor_depth", "decoder_depth": "decoder_depth", "head_hidden": "head_width"}


def ours(x):
    """From upstream's [N, C, T, V, M]; the same swap goes back."""
    return x.transpose(1, 4)


def config_of(settings):
    stage = {"finetune": "finetune", "linprobe": "probe", None: "pretrain"}[settings.get("protocol")]
    model = {key: settings[theirs] for theirs, key in KEYS.items() if theirs in settings} | {
        "head_dropout": 0.0
    }
    train = {"stage": stage, "label_smoothing": settings.get("smoothing", 0.0)}
    return configs.defaults(
        model=model, train=train, data={"frames": settings["num_frames"]}, pretrain={"mask_ratio": 0.5}
    )


def imported(case, tmp_path, **changes):
    torch.save({"model": GOLDEN.weights(case)}, tmp_path / "checkpoint.pth")
    weights = import_weights(tmp_path / "checkpoint.pth")
    config = config_of(GOLDEN.cases[case]["settings"])
    config.update(changes)
    config.model.confirmed = True
    built = task.build(config, weights.spec)
    model = built.model()
    report = model.load_state_dict(weights.tensors, strict=False)
    assert not report.missing_keys and all(".gate." in name for name in report.unexpected_keys)
    return config, built, model


def under_upstream_names(case, prefix, tensors):
    names = {f"{prefix}/{name}": rename(name) for name in GOLDEN.cases[case]["shapes"]}
    return {stored: tensors[name] for stored, name in names.items() if tensors.get(name) is not None}


def test_every_case_is_replayed():
    kinds = (
        "classifier_",
        "finetune_gradients_",
        "pretrain_",
        "masking_scores",
        "motion_target",
        "crop_resize",
    )
    kinds += ("bone_velocity", "augmentations", "temporal_interpolation", "lr_schedule", "layer_decay")
    assert GOLDEN.named(*kinds, "cross_entropy", "parameter_counts", "body_selection", "ntu_missing") == list(
        GOLDEN.cases
    )


@pytest.mark.parametrize("case", GOLDEN.named("classifier_"))
def test_classifier(case, tmp_path):
    model = imported(case, tmp_path)[2].eval()
    blocks = {"block0_attention": "blocks.0.attn", "block0": "blocks.0", "block1": "blocks.1"}
    found = record_outputs(model.encoder, tokens="places", encoder="", **blocks)
    for name, module in (
        ("patch_embedding", model.encoder.places),
        ("pooled", getattr(model.head, "fc1", model.head.bn)),
    ):
        module.register_forward_pre_hook(lambda _, inputs, name=name: found.update({name: inputs[0]}))
    logits = model(ours(GOLDEN.inputs(case)["x"]))
    GOLDEN.check(case, summaries(found, ".") | {"logits": logits})


@pytest.mark.parametrize("case", GOLDEN.named("finetune_gradients_"))
def test_finetuning_gradients(case, tmp_path):
    (_, built, model) = imported(case, tmp_path)
    inputs = GOLDEN.inputs(case)
    found = record_outputs(model, logits="head")
    batch = {
        "clip": ours(inputs["x"]),
        "label": inputs["labels"],
        "weight": torch.ones(len(inputs["labels"])),
    }
    batch = built.augment(batch, task.Context(None, torch.arange(6), None, None, None))
    loss = built.loss(model, batch, None)["loss"].mean()
    loss.backward()
    found |= under_upstream_names(case, "grad", {name: x.grad for name, x in model.named_parameters()})
    found |= under_upstream_names(case, "new", dict(model.named_buffers()))
    GOLDEN.check(case, summaries(found, ".") | {"loss": loss})


@pytest.mark.parametrize("case", GOLDEN.named("pretrain_"))
def test_pretraining(case, tmp_path):
    settings = GOLDEN.cases[case]["settings"]
    inputs = GOLDEN.inputs(case)
    config, built, model = imported(
        case, tmp_path, pretrain={"teacher_decay": settings["alpha"]}, optim={"lr": 0.0}
    )
    state = init_state(built, weights=model.state_dict())
    stored = {
        rename(name.replace("teacher", "student")): x
        for name, x in GOLDEN.weights(case).items()
        if "teacher" in name
    }
    teacher = {name: stored[name] for name in state["ema"]["params"]}

    found = record_outputs(model, predictor="predictor", decoder="decoder")
    encodings = []
    model.encoder.register_forward_hook(lambda _, __, output: encodings.append(output))
    model.decoder.register_forward_pre_hook(lambda _, inputs: found.update(filled=inputs[0]))
    arguments = (model, teacher, ours(inputs["x"]), inputs["keep"], torch.ones(2))
    terms = MaskedPrediction(config).terms(*arguments)
    terms["loss"].mean().backward()
    found |= dict(zip(("teacher", "student"), encodings, strict=True))
    found |= {
        "motion_target": to_patches(transforms.motion(ours(inputs["x"])), 4, 1),
        "loss": terms["loss"].mean(),
    }
    found |= under_upstream_names(case, "grad", {name: x.grad for name, x in model.named_parameters()})
    config.pretrain.standardize_targets = False
    for suffix, some in (("", terms), ("_unstandardised", MaskedPrediction(config).terms(*arguments))):
        found |= {f"loss_{name}{suffix}": some[name].mean() for name in ("latent", "motion")}

    state = replace(state, ema={"params": teacher, "buffers": {}})
    moved = make_train_step(built)(state, built.example_batch(size=1))[0]["ema"]["params"]
    found |= {
        name.replace("student", "teacher"): x for name, x in under_upstream_names(case, "ema", moved).items()
    }
    GOLDEN.check(case, summaries(found, "."))


def test_masking():
    inputs = GOLDEN.inputs("masking_scores")
    settings = GOLDEN.cases["masking_scores"]["settings"]
    scores = motion_scores(to_patches(ours(inputs["x"]), 4, 1), settings["tau"])
    mask = hidden_mask(choose_visible(scores, inputs["z"].sigmoid(), settings["mask_ratio"]), 6)
    GOLDEN.check("masking_scores", {"scores": scores, "log_prob": scores.log_softmax(1), "mask": mask.long()})


def test_motion_target():
    clips = ours(GOLDEN.inputs("motion_target")["x"])
    GOLDEN.check(
        "motion_target", {f"stride{s}": to_patches(transforms.motion(clips, s), 4, 1) for s in (1, 2)}
    )


def test_crop_and_resize():
    clip = ours(GOLDEN.inputs("crop_resize")["x"][None])[0].transpose(0, 1).numpy()
    outputs = {}
    for name, draws in GOLDEN.cases["crop_resize"]["settings"].items():
        cropping = Cropping(draws["window"], 0.5, 64, draws["p"])
        lengths = np.array([draws["valid_frames"]])
        [start], [stop] = cropping.windows(lengths, None)
        if "start" in draws:
            start = draws["start"]
            stop = draws["start"] + cropping.random_lengths(lengths, draws["p"])[0]
        outputs[name] = ours(cropping.resize([clip[start:stop]]))[0]
    GOLDEN.check("crop_resize", outputs)


def test_streams():
    stored = Clip("", GOLDEN.inputs("bone_velocity")["x_train"][0].numpy(), 0)
    clip = convert(stored, ClipFormat(configs.defaults(), {}), centre=False).frames
    clips = torch.tensor(clip)[None].transpose(1, 2)
    outputs = {}
    for stream in transforms.STREAMS:
        preprocessing = transforms.Preprocessing(configs.defaults(data={"stream": stream}))
        outputs[stream] = ours(preprocessing(clips))[0]
    GOLDEN.check("bone_velocity", outputs)


def test_augmentations():
    clips = ours(GOLDEN.inputs("augmentations")["x"][None])
    settings = GOLDEN.cases["augmentations"]["settings"]
    ends = torch.tensor([[settings["move"][name] for name in ("degrees", "scale", "shift_x", "shift_y")]])
    outputs = {
        "rotate": transforms.rotate(clips, torch.tensor([settings["angles"]])),
        "move": transforms.move(clips, ends),
        "flip": transforms.flip(clips, NTU),
    }
    GOLDEN.check("augmentations", {name: ours(x)[0] for name, x in outputs.items()})


def test_time_embedding():
    table = GOLDEN.inputs("temporal_interpolation")["temp_embed"]
    lengths = (4, 9)
    GOLDEN.check("temporal_interpolation", {f"length{n}": resize_time(table, n) for n in lengths})


def test_schedules():
    epochs = torch.tensor(GOLDEN.cases["lr_schedule"]["inputs"]["epoch"]["values"], dtype=torch.float64)
    outputs = {}
    for name, settings in GOLDEN.cases["lr_schedule"]["settings"].items():
        config = configs.defaults(
            train={"epochs": settings["epochs"]}, optim={k: x for k, x in settings.items() if k != "epochs"}
        )
        outputs[name] = Optimization.from_config(config).schedule()(
            Optimization.from_config(config).options.lr, Clock(None, None, epochs)
        )
    GOLDEN.check("lr_schedule", outputs, 1e-6)


def test_layer_decay():
    settings, inputs = (GOLDEN.cases["layer_decay"][part] for part in ("settings", "inputs"))
    options = {name: settings[name] for name in ("layer_decay", "weight_decay")}
    built = task.build(
        configs.defaults(model={"depth": settings["depth"]}, train={"stage": "finetune"}, optim=options)
    )
    state = built.optimizer.init(Skeleton(built.model, training=False).shapes()["params"])
    names = [*map(rename, inputs["keys"]["values"])]
    decay = state["weight_decay"]
    outputs = {
        "lr_scale": [state["multipliers"]["hyper"][name] for name in names],
        "weight_decay": [decay["hyper"]["decay"] * (name in decay["mask"]) for name in names],
    }
    GOLDEN.check("layer_decay", outputs, 1e-6)


def test_cross_entropy():
    inputs = GOLDEN.inputs("cross_entropy")
    settings = GOLDEN.cases["cross_entropy"]["settings"]
    targets = {"plain": inputs["labels"]}
    targets["label_smoothing"] = smooth = losses.smoothed_targets(
        inputs["labels"], settings["num_classes"], settings["smoothing"]
    )
    mixed = {
        x: blend(smooth, 1 - torch.tensor(settings[f"lam_{x}"]).view(-1, 1), torch.ones(4))
        for x in ("batch", "elem")
    }
    targets |= {f"soft_target_{name}": x for name, x in mixed.items()}
    outputs = {name: losses.cross_entropy(inputs["logits"], x).mean() for name, x in targets.items()}
    GOLDEN.check("cross_entropy", outputs | {f"targets_{name}": x for name, x in mixed.items()})


def test_parameter_counts():
    def count(prefix, **settings):
        built = task.build(config_of(GOLDEN.cases["parameter_counts"]["settings"] | settings))
        params = Skeleton(built.model, training=False).shapes()["params"]
        return sum(x.numel() for name, x in params.items() if name.startswith(prefix))

    outputs = {name: count(name) for name in ("predictor", "decoder", "mask_token")}
    outputs |= {f"encoder_{mode}": count("encoder", mode=mode) for mode in ("parallel", "coupling")}
    outputs |= {f"head_{protocol}": count("head", protocol=protocol) for protocol in ("finetune", "linprobe")}
    GOLDEN.check(
        "parameter_counts", outputs | {"gate_per_block": count("encoder.blocks.0.attn.gate", mode="parallel")}
    )


def test_body_selection(tmp_path):
    settings = GOLDEN.cases["body_selection"]["settings"]
    inputs = GOLDEN.inputs("body_selection")
    recording = np.zeros((settings["total_frames"], len(inputs), 25, 3))
    for body, (name, track) in enumerate(settings["tracks"].items()):
        recording[track["start"] :, body][: track["frames"]] = (
            inputs[name].numpy() * track["scale"] + settings["offset"]
        )
    ntu.write_skeleton(tmp_path / "x.skeleton", recording)
    clip = centred(ntu.select_bodies(ntu.read_tracks(tmp_path / "x.skeleton"))[0], NTU)
    outputs = {"num_frames": len(clip), "present": clip.any((2, 3)).astype(int), "joint1": clip[:, :, 0]}
    GOLDEN.check("body_selection", outputs | {"sequence.norm": np.linalg.norm(clip)})


def test_missing_recordings():
    listed = ntu.missing_recordings()
    assert listed == set(
        map(ntu.Recording.named, GOLDEN.cases["ntu_missing_skeletons"]["inputs"]["names"]["values"])
    )
    GOLDEN.check(
        "ntu_missing_skeletons",
        {"count_ntu60": sum(x.setup <= 17 for x in listed), "count_ntu120": len(listed)},
    )
