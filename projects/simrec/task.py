"""Referring-expression boxes and masks, as a `Task`.

A training batch has these entries, for B examples on a canvas of side S:

    image   uint8 [B, 3, S, S]; float32 in 0 … 1 after `augment`. `feature_cache` may replace it by maps.
    tokens  ids [B, L]
    box     [B, 4]: (cx, cy, w, h) in fractions of the canvas
    mask    [B, S, S] in 0 … 1, for MCN
"""

import functools
from collections.abc import Callable

import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch
from core.data.augment import color_jitter, where_rows
from core.metrics import Terms
from core.task import Best, Context, Task
from projects.simrec import configs, losses, recipe
from projects.simrec.data import default_spec, feature_cache, text
from projects.simrec.data.spec import GroundingSpec
from projects.simrec.evaluate import evaluate
from projects.simrec.exporting import export
from projects.simrec.initial_weights import InitialWeights, warn_of_random_vectors
from projects.simrec.model import Grounder, boxes
from projects.simrec.options import Architecture, LossOptions, from_section
from projects.simrec.predict import predict
from projects.simrec.predict.decoding import Decoder
from projects.simrec.predict.pictures import show_examples
from projects.simrec.pretrained import Networks


def random_batch(key: Tensor, size: int, *, side: int, words: int, max_tokens: int, has_masks: bool) -> Batch:
    """A training batch of noise, for tests and profiling. Each mask fills its box."""
    box = rng.uniform(rng.fold(key, "box"), (size, 4), 0.3, 0.6)
    batch = {
        "image": rng.randint(rng.fold(key, "image"), 256, (size, 3, side, side)).byte(),
        "tokens": rng.randint(rng.fold(key, "tokens"), words, (size, max_tokens)),
        "box": box,
    }
    if has_masks:
        pixel_centres = (torch.arange(side) + 0.5) / side
        is_within = (pixel_centres - box[:, :2, None]).abs() < box[:, 2:, None] / 2
        in_columns, in_rows = is_within.unbind(1)
        batch["mask"] = (in_rows[:, :, None] & in_columns[:, None]).float()
    return batch


def mirrored(batch: Batch, chosen: Tensor, tokenizer: text.Tokenizer) -> Batch:
    """Flips left to right the examples for which `chosen` [B] holds: image, mask, box and words."""
    flipped: Batch = {name: batch[name].flip(-1) for name in ("image", "mask") if name in batch}
    flipped["box"] = boxes.mirror(batch["box"])
    flipped["tokens"] = tokenizer.mirror(batch["tokens"])
    changed = {name: where_rows(chosen, flipped[name], batch[name]) for name in flipped}
    return batch | changed | feature_cache.select_views(batch, chosen)


def augment(
    batch: Batch, context: Context, *, tokenizer: text.Tokenizer, flip: float, jitter: float
) -> Batch:
    """Flips each example with probability `flip`, jitters its colours, and scales its pixels to 0 … 1."""
    if flip:
        chosen = rng.bernoulli(rng.fold(context.keys, "flip"), flip)
        batch = mirrored(batch, chosen, tokenizer)
    if "image" not in batch:  # Its maps are cached.
        return batch
    images = batch["image"]
    if jitter:
        images = color_jitter(images.float(), context.keys, jitter)
    return batch | {"image": images / 255}


def loss_terms(
    model: Grounder,
    batch: Batch,
    context: Context | None = None,
    *,
    options: LossOptions,
    side: int,
    has_masks: bool,
) -> Terms:
    """The loss of MCN if `has_masks`, or else of SimREC, on an augmented batch."""
    maps = feature_cache.cached_maps(batch)
    if maps:
        outputs = model.ground(maps, batch["tokens"], (side, side))
    else:
        outputs = model(batch["image"], batch["tokens"])
    if not has_masks:
        return losses.simrec_terms(options, outputs, batch["box"], batch["weight"])
    anchors = model.head.anchor_sizes(outputs.raw)  # type: ignore[operator]
    return losses.mcn_terms(options, outputs, anchors, batch["box"], batch["mask"], batch["weight"])


def example_losses(model: Grounder, batch: Batch, *, loss: Callable[[Grounder, Batch], Terms]) -> Tensor:
    """The loss [B] of each example of an unaugmented batch, as if it were a batch of its own."""
    batch = batch | {
        "image": batch["image"].to(batch["box"].dtype) / 255,
        "weight": torch.ones_like(batch["box"][:, 0]),
    }
    values = []
    for row in range(len(batch["box"])):
        example = {name: tensor[row : row + 1] for name, tensor in batch.items()}
        values.append(loss(model, example)["loss"].mean())
    return torch.stack(values)


def build(config: ConfigDict, spec: GroundingSpec | None = None) -> Task:
    """The task of a config. Without a spec from the data, it assumes the sizes of RefCOCO."""
    configs.check(config)
    spec = default_spec(config) | (spec or {})
    networks = Networks.from_config(config, spec)
    spec |= networks.spec
    tokenizer = text.tokenizer_for(config, spec)
    if tokenizer.size:
        spec["words"] = tokenizer.size
    words = spec["words"]
    vocabulary = spec.get("vocabulary", [])

    side = config.data.image_size
    max_tokens = config.text.max_tokens
    has_masks = config.model.name == "mcn"
    architecture = Architecture.from_config(config)
    decoder = Decoder(config.eval.asnls, config.eval.mask_threshold)
    training = recipe.training_recipe(config, spec["examples"], networks)
    loss_options = from_section(LossOptions, config.loss)
    loss = functools.partial(loss_terms, options=loss_options, side=side, has_masks=has_masks)
    show = functools.partial(show_examples, tokenizer=tokenizer)
    best = [Best("accuracy")]
    if has_masks:
        best.append(Best("mask_iou", name="best_mask"))

    word_table = functools.cache(lambda: text.word_table(config, vocabulary))
    initial_weights = InitialWeights(architecture, networks, vocabulary, words, word_table)
    starts_from_files = bool(config.text.vectors or networks.by_prefix())
    if not config.init.weights:
        warn_of_random_vectors(architecture.text)

    return Task(
        model=functools.partial(Grounder, architecture, words, networks.image, networks.text),
        loss=loss,
        optimizer=recipe.optimization(config, training.total_batches / training.epochs).optimizer(),
        recipe=training,
        example=functools.partial(
            random_batch, side=side, words=words, max_tokens=max_tokens, has_masks=has_masks
        ),
        augment=functools.partial(
            augment, tokenizer=tokenizer, flip=config.augment.flip, jitter=config.augment.color_jitter
        ),
        evaluate=functools.partial(evaluate, decoder=decoder, shuffled=config.eval.shuffled),
        best=tuple(best),
        example_loss=functools.partial(example_losses, loss=loss),
        show=show,
        show_augmented=show,
        predict=functools.partial(predict, config, spec),
        export=export(spec, networks.text, decoder, side=side, max_tokens=max_tokens, has_masks=has_masks),
        initial=initial_weights.from_files if starts_from_files else None,
        adapt=initial_weights.adapt,
        features=feature_cache.features(config, networks.image) if config.train.cache_features else None,
    )
