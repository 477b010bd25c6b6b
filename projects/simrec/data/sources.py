"""Turns referents into batches: objects to train on, and images with all their sentences to evaluate.

Axes: B images, on a canvas of side S, and L tokens.
"""

import collections
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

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


class SourceOptions(NamedTuple):
    """How examples are read.

    Attributes:
        side: The canvas's side S, in pixels.
        has_masks: Whether masks are read too.
        upright: Whether an image is turned as its EXIF says.
        training_sides: For multi-scale training, the sides that each batch draws one of; otherwise empty.
    """

    side: int
    has_masks: bool
    upright: bool
    training_sides: Sequence[int]

    @staticmethod
    def from_config(config: ConfigDict) -> "SourceOptions":
        training_sides = config.augment.scales
        if not training_sides and config.augment.multi_scale:
            least, greatest = config.augment.multi_scale
            training_sides = range(least, greatest + 1, STRIDE)
        return SourceOptions(
            side=config.data.image_size,
            has_masks=config.model.name == "mcn",
            upright=is_upright(config),
            training_sides=tuple(training_sides),
        )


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
    """What both sources share: reading the images, and what the data's fingerprint covers."""

    def __init__(
        self, options: SourceOptions, root: Path, referents: Sequence[Referent], tokenizer: Tokenizer
    ) -> None:
        self.options = options
        self.root = root
        self.referents = referents
        self.tokenizer = tokenizer
        self._squeeze = history.current().is_legacy

    def picture(self, referent: Referent) -> Tensor:
        """The referent's image as uint8 [3, H, W], the way up that its annotations have it."""
        return decode_image(self.root / referent.image, upright=self.options.upright, squeeze=self._squeeze)

    def _picture_size(self, referent: Referent) -> tuple[int, int]:
        """The (H, W) of `picture`, from the file's header alone."""
        return image_size(self.root / referent.image, upright=self.options.upright)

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
        masks = [referent.mask for referent in self.referents] if self.options.has_masks else []
        mask_files = FileList(Path(), (str(mask) for mask in masks if isinstance(mask, Path)))
        segmentations = [mask for mask in masks if not isinstance(mask, Path)]
        return [self.identity(), images, mask_files, repr(segmentations).encode()]


def _resize_nearest(maps: Tensor, side: int) -> Tensor:
    """[..., side, side], from square maps. Output index i takes input ⌊i · in / out⌋, as upstream's does."""
    nearest = torch.arange(side) * maps.shape[-1] // side
    return maps[..., nearest[:, None], nearest]


class Objects(_ReferentSource, Listing):
    """The training source. An example is an object, with one of its sentences drawn at each visit.

    A batch has "image" uint8 [B, 3, S, S], "tokens" [B, L], "box" [B, 4] and, for MCN, "mask" [B, S, S].
    """

    def _labels(self, referents: list[Referent], letterboxes: list[Letterbox], draw: Draw | None) -> Batch:
        boxes = []
        masks = []
        for referent, letterbox in zip(referents, letterboxes, strict=True):
            boxes.append(letterbox.box(referent.box_in(letterbox.height, letterbox.width)))
            if self.options.has_masks:
                masks.append(letterbox.mask(referent.read_mask(letterbox.height, letterbox.width)))

        choices = [0] * len(referents)
        if draw:
            sentence_counts = torch.tensor([len(referent.sentences) for referent in referents])
            choices = rng.randint(draw.keys, sentence_counts).tolist()
        sentences = [referent.sentences[choice] for referent, choice in zip(referents, choices, strict=True)]

        labels = {"box": torch.stack(boxes), "tokens": self.tokenizer(sentences)}
        if masks:
            labels["mask"] = torch.stack(masks)
        return labels

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        """A batch without its "image", for cached features."""
        referents = [self.referents[index] for index in indices]
        letterboxes = []
        for referent in referents:
            height, width = self._picture_size(referent)
            letterboxes.append(Letterbox.fitting(height, width, self.options.side))
        return self._labels(referents, letterboxes, draw)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        referents = [self.referents[index] for index in indices]
        letterboxes = []
        canvases = []
        for referent in referents:
            image = self.picture(referent)
            letterbox = Letterbox.fitting(image.shape[1], image.shape[2], self.options.side)
            letterboxes.append(letterbox)
            canvases.append(letterbox.image(image))
        batch = {"image": torch.stack(canvases)} | self._labels(referents, letterboxes, draw)

        sides = self.options.training_sides
        if draw and sides:
            # This is the batch's key, not an example's, so all processes draw the same side.
            side = sides[int(rng.randint(draw.key, len(sides)))]
            for name in batch.keys() & {"image", "mask"}:
                batch[name] = _resize_nearest(batch[name], side)
        return batch


class Scenes(_ReferentSource):
    """The evaluation source. An example is an image, with all the sentences about all its objects.

    A batch has "image" uint8 [B, 3, S, S], and "size" [B, 2] with each file's height and width. Its other
    entries have a row for each of the images' n sentences:

        tokens           [n, L]
        image_row        [n]: the row of the sentence's image
        referent         [n]: the index of its object in `referents`
        sentence         [n]: its index among that object's sentences
        shuffled_tokens  [n, L]: a sentence about another object, for "shuffled_accuracy"
    """

    def __init__(
        self, options: SourceOptions, root: Path, referents: Sequence[Referent], tokenizer: Tokenizer
    ) -> None:
        super().__init__(options, root, referents, tokenizer)
        by_image = collections.defaultdict(list)
        for number, referent in enumerate(referents):
            by_image[referent.image].append(number)
        self._objects_by_scene = list(by_image.values())

        # In a fixed random cycle through the objects, each takes the sentence of the one before it.
        cycle = rng.permutation(rng.key(0, "foreign"), len(referents))
        self._previous_in_cycle = cycle.roll(1)[cycle.argsort()].tolist()

    def __len__(self) -> int:
        return len(self._objects_by_scene)

    def _first_referent(self, index: int) -> Referent:
        return self.referents[self._objects_by_scene[index][0]]

    def name(self, index: int) -> str:
        return self._first_referent(index).image

    def inputs(self) -> FileList:
        """Each example's image file."""
        return FileList(self.root, (self.name(index) for index in range(len(self))))

    def _sentence_rows(self, indices: np.ndarray) -> Batch:
        rows = []
        sentences = []
        shuffled_sentences = []
        for image_row, index in enumerate(indices):
            for referent_index in self._objects_by_scene[index]:
                other = self.referents[self._previous_in_cycle[referent_index]]
                for sentence_index, sentence in enumerate(self.referents[referent_index].sentences):
                    rows.append((image_row, referent_index, sentence_index))
                    sentences.append(sentence)
                    shuffled_sentences.append(other.sentences[0])
        image_rows, referent_indices, sentence_indices = torch.tensor(rows).unbind(1)
        return {
            "image_row": image_rows,
            "referent": referent_indices,
            "sentence": sentence_indices,
            "tokens": self.tokenizer(sentences),
            "shuffled_tokens": self.tokenizer(shuffled_sentences),
        }

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        """A batch without its "image", for cached features."""
        sizes = [self._picture_size(self._first_referent(index)) for index in indices]
        return self._sentence_rows(indices) | {"size": torch.tensor(sizes)}

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        canvases = []
        sizes = []
        for index in indices:
            image = self.picture(self._first_referent(index))
            _, height, width = image.shape
            canvases.append(Letterbox.fitting(height, width, self.options.side).image(image))
            sizes.append((height, width))
        return self._sentence_rows(indices) | {"image": torch.stack(canvases), "size": torch.tensor(sizes)}
