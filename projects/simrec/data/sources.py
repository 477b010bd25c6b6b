"""The sources: objects to train on, and images with all their sentences to evaluate."""

import collections
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.data import Batch, Content, Draw
from core.data.folders import FileList
from core.data.images import decode_image, image_size
from projects.simrec.configs import is_upright
from projects.simrec.data.referents import Referent
from projects.simrec.letterbox import Letterbox
from projects.simrec.models.heads import STRIDE
from projects.simrec.text import Tokenizer


class _Annotated:
    def __init__(
        self, config: ConfigDict, root: Path, referents: Sequence[Referent], tokenizer: Tokenizer
    ) -> None:
        self.root, self.referents, self.tokenizer = root, referents, tokenizer
        self.side, self.masks = config.data.image_size, config.model.name == "mcn"
        self._upright = is_upright(config)
        ends = config.augment.multi_scale
        self._sides = list(config.augment.scales or (range(ends[0], ends[-1] + 1, STRIDE) if ends else ()))

    def picture(self, referent: Referent) -> Tensor:
        """uint8 [3, H, W], the way up that its annotations have it."""
        return decode_image(self.root / referent.image, upright=self._upright)

    def fit(self, referent: Referent, image: Tensor | None) -> Letterbox:
        """Where its picture lies on the canvas. Without the `image`, only the file's header is read."""
        if image is None:
            return Letterbox.fitting(
                *image_size(self.root / referent.image, upright=self._upright), self.side
            )
        return Letterbox.fitting(image.shape[1], image.shape[2], self.side)

    def identity(self) -> bytes:
        facts = ((Path(x.image).name, tuple(x.box), x.size, tuple(x.sentences)) for x in self.referents)
        return hashlib.sha256(repr([*facts, self.tokenizer.ids]).encode()).digest()

    def contents(self) -> list[Content]:
        images = FileList(self.root, dict.fromkeys(referent.image for referent in self.referents))
        masks = [referent.mask for referent in self.referents] if self.masks else []
        files = FileList(Path(), (str(mask) for mask in masks if isinstance(mask, Path)))
        outlines = repr([mask for mask in masks if not isinstance(mask, Path)]).encode()
        return [self.identity(), images, files, outlines]


class Objects(_Annotated):
    """A source of "image" (uint8), "tokens" of a random sentence, "box" and, for MCN, "mask"."""

    def __len__(self) -> int:
        return len(self.referents)

    def name(self, index: int) -> str:
        referent = self.referents[index]
        return f"{referent.image} ({referent.origin.rpartition('/')[2]})"

    def inputs(self) -> FileList:
        return FileList(self.root, (referent.image for referent in self.referents))

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return self._read(indices, draw, with_images=False)

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        return self._read(indices, draw, with_images=True)

    def _read(self, indices: np.ndarray, draw: Draw | None, with_images: bool) -> Batch:
        chosen, columns = [self.referents[index] for index in indices], collections.defaultdict(list)
        for referent in chosen:
            image = self.picture(referent) if with_images else None
            fit = self.fit(referent, image)
            if image is not None:
                columns["image"].append(fit.image(image))
            columns["box"].append(fit.box(referent.box_in(fit.height, fit.width)))
            if self.masks:
                columns["mask"].append(fit.mask(referent.read_mask(fit.height, fit.width)))
        batch = {name: torch.stack(rows) for name, rows in columns.items()}
        counts = torch.tensor([len(referent.sentences) for referent in chosen])
        picks = rng.randint(draw.keys, counts) if draw else 0 * counts
        batch["tokens"] = self.tokenizer(
            x.sentences[pick] for x, pick in zip(chosen, picks.tolist(), strict=True)
        )
        if draw and self._sides and with_images:
            # The batch's key, so that all processes take one size.
            side = self._sides[int(rng.randint(draw.key, len(self._sides)))]
            nearest = torch.arange(side) * self.side // side
            batch |= {
                name: batch[name][..., nearest[:, None], nearest]
                for name in ("image", "mask")
                if name in batch
            }
        return batch


class Scenes(_Annotated):
    """A source of "image" [B, 3, S, S] and "size" [B, 2], with a row for each of their n sentences.

    Those rows are "tokens" [n, L], "owner" (the image's place in the batch), "referent", "sentence" (its
    number there), and "foreign": the tokens of some other object's sentence.
    """

    def __init__(
        self, config: ConfigDict, root: Path, referents: Sequence[Referent], tokenizer: Tokenizer
    ) -> None:
        super().__init__(config, root, referents, tokenizer)
        by_image = collections.defaultdict(list)
        for number, referent in enumerate(referents):
            by_image[referent.image].append(number)
        self._scenes = list(by_image.values())
        order = rng.permutation(rng.key(0, "foreign"), len(referents))
        self._next = order.roll(1)[order.argsort()].tolist()

    def __len__(self) -> int:
        return len(self._scenes)

    def name(self, index: int) -> str:
        return self.referents[self._scenes[index][0]].image

    def inputs(self) -> FileList:
        return FileList(self.root, (self.referents[scene[0]].image for scene in self._scenes))

    def read_labels(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        fits = [self.fit(self.referents[self._scenes[index][0]], None) for index in indices]
        return self._sentences(indices) | {"size": torch.tensor([(fit.height, fit.width) for fit in fits])}

    def read(self, indices: np.ndarray, draw: Draw | None) -> Batch:
        images = [self.picture(self.referents[self._scenes[index][0]]) for index in indices]
        canvases = [Letterbox.fitting(x.shape[1], x.shape[2], self.side).image(x) for x in images]
        sizes = torch.tensor([image.shape[1:] for image in images])
        return self._sentences(indices) | {"image": torch.stack(canvases), "size": sizes}

    def _sentences(self, indices: np.ndarray) -> Batch:
        rows = [
            (owner, x, i)
            for owner, index in enumerate(indices)
            for x in self._scenes[index]
            for i in range(len(self.referents[x].sentences))
        ]
        return dict(zip(("owner", "referent", "sentence"), torch.tensor(rows).T, strict=True)) | {
            "tokens": self.tokenizer(self.referents[x].sentences[i] for _, x, i in rows),
            "foreign": self.tokenizer(self.referents[self._next[x]].sentences[0] for _, x, _ in rows),
        }
