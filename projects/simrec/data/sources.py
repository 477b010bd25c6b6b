"""Turns referents into batches: objects to train on, and images with all their sentences to evaluate.

Axes: B images, on a canvas of side S, and L tokens.
"""

import collections
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Content, Draw, Source, history
from core.data.folders import FileList
from core.data.images import decode_image, image_size
from projects.simrec.configs import is_upright
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.data.referents import UNKNOWN_SIZE, Referent, Splits
from projects.simrec.data.text import Tokenizer
from projects.simrec.model.heads import STRIDE


class Listing:
    """Referents as the core's leak checks and manifest.csv see them. A row is an object."""

    def __init__(self, root: Path, referents: Sequence[Referent]) -> None:
        self.root = root
        self.referents = referents

    @staticmethod
    def of_splits(root: Path, splits: Splits) -> dict[str, Source]:
        """A listing of each split. Those parts of the core take sources, but read no batches."""
        return {name: cast(Source, Listing(root, referents)) for name, referents in splits.items()}

    def __len__(self) -> int:
        return len(self.referents)

    def name(self, index: int) -> str:
        referent = self.referents[index]
        file_and_line = referent.origin.rpartition("/")[2]
        return f"{referent.image} ({file_and_line})"

    def inputs(self) -> FileList:
        """Each example's image file."""
        return FileList(self.root, (referent.image for referent in self.referents))

    def groups(self) -> np.ndarray | None:
        """Each example's video or patient [N], if any has one."""
        names = [referent.group for referent in self.referents]
        return np.array(names, object) if any(names) else None

    def manifest_row(self, index: int) -> dict[str, Any]:
        """Its cells in manifest.csv. The label is a JSON list unless it is one plain sentence."""
        referent = self.referents[index]
        label = "\n".join(referent.sentences)
        if not (label[:1].isalnum() and label.isprintable()):
            label = json.dumps(referent.sentences, ensure_ascii=False)
        row: dict[str, Any] = {"file": self.root / referent.image, "label": label}
        row |= zip("xywh", referent.box, strict=False)
        if referent.size != UNKNOWN_SIZE:
            row["orig_height"], row["orig_width"] = referent.size
        if referent.mask is not None:
            row["mask"] = referent.mask if isinstance(referent.mask, Path) else json.dumps(referent.mask)
        return row | ({"group": referent.group} if referent.group else {})


class _ReferentSource:
    """What both sources share: reading the images, and what the data's fingerprint covers.

    Attributes:
        side: The canvas's side S, in pixels.
        shown: For each example, a referent that is in its image.
    """

    def __init__(
        self, config: ConfigDict, root: Path, referents: Sequence[Referent], tokenizer: Tokenizer
    ) -> None:
        self.root = root
        self.referents = referents
        self.shown = referents
        self.tokenizer = tokenizer
        self.side = config.data.image_size
        self._has_masks = config.model.name == "mcn"
        self._upright = is_upright(config)
        self._squeeze = history.current().is_legacy
        self._training_sides = config.augment.scales
        if config.augment.multi_scale and not config.augment.scales:
            least, greatest = config.augment.multi_scale
            self._training_sides = range(least, greatest + 1, STRIDE)

    def __len__(self) -> int:
        return len(self.shown)

    def inputs(self) -> FileList:
        """Each example's image file."""
        return FileList(self.root, (referent.image for referent in self.shown))

    def picture(self, referent: Referent) -> Tensor:
        """The referent's image as uint8 [3, H, W], the way up that its annotations have it."""
        return decode_image(self.root / referent.image, upright=self._upright, squeeze=self._squeeze)

    def _labels(self, indices: np.ndarray, letterboxes: list[Letterbox], draw: Draw | None) -> Batch:
        raise NotImplementedError

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        """A batch without its "image", for cached features. It reads only the files' headers."""
        sizes = (image_size(self.root / self.shown[x].image, upright=self._upright) for x in indices)
        return self._labels(indices, [Letterbox(*size, self.side) for size in sizes], draw)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        letterboxes, canvases = [], []
        for index in indices:
            image = self.picture(self.shown[index])
            letterboxes.append(Letterbox(image.shape[1], image.shape[2], self.side))
            canvases.append(letterboxes[-1].image(image))
        return {"image": torch.stack(canvases)} | self._labels(indices, letterboxes, draw)

    def identity(self) -> bytes:
        """A digest of the annotations and the vocabulary, which does not depend on where the data lies."""
        annotations = [
            (Path(referent.image).name, tuple(referent.box), referent.size, tuple(referent.sentences))
            for referent in self.referents
        ]
        return hashlib.sha256(repr([*annotations, self.tokenizer.ids]).encode()).digest()

    def contents(self) -> list[Content]:
        """Everything that the batches depend on: the annotations, the images and the masks."""
        images = FileList(self.root, dict.fromkeys(referent.image for referent in self.referents))
        masks = [referent.mask for referent in self.referents] if self._has_masks else []
        mask_files = FileList(Path(), (str(mask) for mask in masks if isinstance(mask, Path)))
        segmentations = [mask for mask in masks if not isinstance(mask, Path)]
        return [self.identity(), images, mask_files, repr(segmentations).encode()]


class Objects(_ReferentSource, Listing):
    """The training source. An example is an object, with one of its sentences drawn at each visit.

    A batch has "image" uint8 [B, 3, S, S], "tokens" [B, L], "box" [B, 4] and, for MCN, "mask" [B, S, S].
    """

    def _labels(self, indices: np.ndarray, letterboxes: list[Letterbox], draw: Draw | None) -> Batch:
        referents = [self.referents[index] for index in indices]
        choices = [0] * len(referents)
        if draw:
            choices = rng.randint(draw.keys, torch.tensor([len(x.sentences) for x in referents])).tolist()
        placed = list(zip(referents, letterboxes, strict=True))
        batch = {
            "box": torch.stack([fit.box(x.box_in(fit.height, fit.width)) for x, fit in placed]),
            "tokens": self.tokenizer(x.sentences[n] for x, n in zip(referents, choices, strict=True)),
        }
        if self._has_masks:
            batch["mask"] = torch.stack([fit.mask(x.read_mask(fit.height, fit.width)) for x, fit in placed])
        return batch

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        batch = super().read(indices, draw)
        if draw and self._training_sides:
            # This is the batch's key, not an example's, so all processes draw the same side.
            side = self._training_sides[int(rng.randint(draw.key, len(self._training_sides)))]
            nearest = torch.arange(side) * self.side // side  # Upstream's resizing takes these pixels.
            for name in batch.keys() & {"image", "mask"}:
                batch[name] = batch[name][..., nearest[:, None], nearest]
        return batch


class Scenes(_ReferentSource):
    """The evaluation source. An example is an image, with all the sentences about all its objects.

    A batch has "image" uint8 [B, 3, S, S], and "size" [B, 2] with each file's height and width. Its other
    entries have a row for each of the images' n sentences:

        tokens           [n, L]
        image_row        [n]: the row of the sentence's image
        referent         [n]: the index of its object in `referents`
        shuffled_tokens  [n, L]: a sentence about another object, for "shuffled_accuracy"
    """

    def __init__(
        self, config: ConfigDict, root: Path, referents: Sequence[Referent], tokenizer: Tokenizer
    ) -> None:
        super().__init__(config, root, referents, tokenizer)
        by_image = collections.defaultdict(list)
        for number, referent in enumerate(referents):
            by_image[referent.image].append(number)
        self._objects_by_scene = list(by_image.values())
        self.shown = [referents[numbers[0]] for numbers in self._objects_by_scene]

        # In a fixed random cycle through the objects, each takes the sentence of the one before it.
        cycle = rng.permutation(rng.key(0, "foreign"), len(referents))
        self._previous_in_cycle = cycle.roll(1)[cycle.argsort()].tolist()

    def name(self, index: int) -> str:
        return self.shown[index].image

    def _labels(self, indices: np.ndarray, letterboxes: list[Letterbox], draw: Draw | None) -> Batch:
        rows = [
            (image_row, number, sentence)
            for image_row, index in enumerate(indices)
            for number in self._objects_by_scene[index]
            for sentence in self.referents[number].sentences
        ]
        image_rows, numbers, sentences = zip(*rows, strict=True)
        others = (self.referents[self._previous_in_cycle[number]] for number in numbers)
        return {
            "image_row": torch.tensor(image_rows),
            "referent": torch.tensor(numbers),
            "tokens": self.tokenizer(sentences),
            "shuffled_tokens": self.tokenizer(other.sentences[0] for other in others),
            "size": torch.tensor([(letterbox.height, letterbox.width) for letterbox in letterboxes]),
        }
