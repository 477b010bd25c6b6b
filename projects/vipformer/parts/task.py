"""Part segmentation as a `Task`."""

import functools

from ml_collections import ConfigDict
from torch import Tensor

from core import losses, metrics, rng
from core.data import Batch, Spec
from core.errors import UserError
from core.metrics import Terms
from core.storage import Weights
from core.task import Best, Context, Recipe, Task
from core.tree import Params
from projects.vipformer import augment, recipe
from projects.vipformer.geometry import take
from projects.vipformer.parts import inference, scoring
from projects.vipformer.parts.model import Segmenter, taps_of


def build(config: ConfigDict, spec: Spec) -> Task:
    """The task for a spec with "examples", the "classes", and the "parts" of each."""
    taps = list(taps_of(config.model))
    if spec.get("taps", taps) != taps:
        wanted = ",".join(map(str, spec["taps"]))
        raise UserError(f"These weights read other layers than {taps}. Set --config.model.taps={wanted}.")
    owned = scoring.part_table(spec["parts"])
    count = config.data.points
    smoothing = config.train.label_smoothing
    categories, parts = owned.shape

    def example(key: Tensor, size: int) -> Batch:
        points = rng.uniform(rng.fold(key, "points"), (size, count, config.data.channels), -1, 1)
        label = rng.randint(rng.fold(key, "label"), categories, (size,))
        first_parts = owned.byte().argmax(1)[label]
        return {
            "points": points,
            "label": label,
            "parts": (first_parts[:, None] + (points[..., 1] > 0)) % parts,
        }

    def augmented(batch: Batch, context: Context) -> Batch:
        order = rng.permutation(rng.fold(context.keys, "order"), batch["points"].shape[1])[:, :count]
        points = take(batch["points"], order)
        if config.augment.in_finetuning:
            points = augment.moved(
                points, context.keys, config.augment, has_normals=augment.has_normals(config)
            )
        return batch | {"points": points, "parts": batch["parts"].gather(1, order)}

    def point_losses(logits: Tensor, labels: Tensor) -> Tensor:
        """[B, N]: the cross-entropy with 1 − ε on the true part, and ε spread over all the parts."""
        log_probabilities = losses.full_precision(logits).log_softmax(2)
        own = log_probabilities.gather(2, labels[..., None])[..., 0]
        return -(1 - smoothing) * own - smoothing * log_probabilities.mean(2)

    def loss(model: Segmenter, batch: Batch, context: Context) -> Terms:
        logits = model(batch["points"], batch["label"])
        accuracy = 100.0 * (logits.argmax(2) == batch["parts"])
        values = {"loss": point_losses(logits, batch["parts"]), "accuracy": accuracy}
        return {name: metrics.weighted(x.mean(1), batch["weight"]) for name, x in values.items()}

    def example_loss(model: Segmenter, batch: Batch) -> Tensor:
        logits = model(batch["points"][:, : config.eval.points], batch["label"])
        return point_losses(logits, batch["parts"][:, : config.eval.points]).mean(1)

    def adapt(weights: Weights) -> Params:
        """Keeps a head only if its outputs and inputs mean the same here."""
        ours = {"classes": spec["classes"], "parts": spec["parts"], "taps": taps}
        same = all(weights.spec.get(key, value) == value for key, value in ours.items())
        return {name: x for name, x in weights.tensors.items() if same or not name.startswith("parts.")}

    return Task(
        model=functools.partial(Segmenter, config.model, categories, parts, config.data.channels),
        loss=loss,
        optimizer=recipe.optimizer(config),
        recipe=Recipe.from_config(config, spec["examples"]),
        example=example,
        augment=augmented,
        evaluate=functools.partial(scoring.evaluate, config, spec),
        best=(Best("instance_miou"),),
        predict=functools.partial(inference.predict, config, spec),
        export=inference.export(config, spec),
        example_loss=example_loss,
        show=functools.partial(scoring.show, spec),
        show_augmented=functools.partial(scoring.show, spec),
        adapt=adapt,
        fresh=("image.*", "point.projection.*", "classifier.*", "parts.*"),
        spare=recipe.spare_tensors(config),
        **recipe.plateau_fields(config),
    )
