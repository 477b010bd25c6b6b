"""The published recipes, pinned to the values in upstream's configs and training script."""

import pytest
import torch

from core.config import extended
from core.train import init_state, make_train_step
from projects.invreg.configs import ms1mv2_r50, ms1mv2_r100
from projects.invreg.task import build
from tests.helpers import double

FROZEN = "backbone.features.weight"


def test_the_two_recipes_differ_in_their_depth_alone():
    deeper = ms1mv2_r100.get_config()
    assert deeper.model.name == "r100"
    deeper.model.name = "r50"
    assert deeper.to_dict() == ms1mv2_r50.get_config().to_dict()


def test_the_model_the_augmentation_and_the_duration():
    config = ms1mv2_r50.get_config()
    assert config.model.to_dict() == {"name": "r50", "embedding_size": 512, "dropout": 0.4, "shrink": 1}
    head = config.head
    assert (head.margin_type, head.scale, head.margin) == ("arcface", 64, 0.4)
    assert (head.cifp, head.sample_rate) == (True, 1)
    assert config.augment.to_dict() == {"flip": 0.5, "warp": 0, "color_jitter": 0, "erase": 0}
    assert (config.seed, config.data.image_size, config.data.holdout) == (2048, 112, 0)

    published = build(config).recipe
    # 5,822,653 images in batches of 4 × 128, without the remainder.
    assert (published.batches_per_epoch, published.accumulate, published.epochs) == (11_372, 1, 21)
    assert (published.average, published.sync_bn, published.scale_growth_interval) == (None, False, 100)


def test_the_penalty_and_the_partitions():
    config = ms1mv2_r50.get_config()
    assert config.penalty.to_dict() == {"type": "grad", "weight": 0.05, "growth": 1.09, "gradient_scale": 0.2}
    first, second = config.projection, config.partition
    assert (first.size, first.epochs, first.lr, first.milestones, first.lr_factor) == (
        128,
        5,
        0.2,
        (2, 4),
        0.1,
    )
    assert (second.at_epochs, second.environments, second.environments_each) == ((1, 11, 17), 2, ())
    assert (second.epochs, second.lr, second.milestones, second.lr_factor) == (15, 0.5, (3, 6, 9, 12), 0.2)
    assert (second.loss_mode, second.penalty_mode, second.constraint) == ("v2", "v2", "balance")
    assert (second.temperature, second.penalty_temperature, second.penalty_weight) == (0.3, 0.5, 0.2)
    assert (second.normalize, second.batch_size) == (True, 0)


@pytest.mark.parametrize(
    ("done", "rate"), [(0, 0.1), (109_999, 0.1), (110_000, 0.01), (190_000, 1e-3), (220_000, 1e-4)]
)
def test_updates_are_those_of_upstreams_optimiser(done, rate):
    # The optimiser is the same for a small network.
    model_changes = {"name": "small", "embedding_size": 8, "dropout": 0.0}
    config = extended(
        ms1mv2_r50.get_config(), model=model_changes, data={"image_size": 16}, augment={"flip": 0.0}
    )
    task = build(config, {"identities": 4})
    batch = task.example_batch(seed=0, size=6)
    updates = 1 if done == 109_999 else 2  # The second would be past the milestone.
    state = double(init_state(task, seed=0)) | {"step": torch.tensor(done)}

    model = task.model().double()
    model.load_state_dict(state["params"] | state["buffers"])
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
    step = make_train_step(task)
    for _ in range(updates):
        state, _ = step(state, batch)
        optimizer.zero_grad()
        embeddings = model.backbone((batch["image"].float() / 127.5 - 1).double())
        model.head.by_definition(embeddings, batch["label"], batch["weight"]).loss.mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.backbone.parameters(), 5) > 5
        optimizer.step()
    torch.testing.assert_close(state["params"], dict(model.named_parameters()), rtol=1e-5, atol=1e-6)
    assert (state["params"][FROZEN] == 1).all()
