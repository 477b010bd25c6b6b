"""--mode=predict: finds the object of one sentence in each image file."""

import dataclasses
import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from ml_collections import ConfigDict
from torch import Tensor

from core.data import read_each
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES, decode_image, encode_png, image_size
from core.data.packed import origin
from core.errors import UserError
from core.inference import PredictionRow, Runner, inputs_of, shared_out
from core.paths import user_path
from core.storage import replacing
from projects.simrec.configs import is_upright
from projects.simrec.data import scan_vocabulary
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.data.spec import GroundingSpec
from projects.simrec.data.text import Tokenizer, tokenizer_for, words_of
from projects.simrec.model import Grounder
from projects.simrec.predict import pictures
from projects.simrec.predict.decoding import Decoder, Prediction

_log = logging.getLogger(__name__)
_LONGEST_STEM = 100  # Keeps a picture's name within the file system's limit.


class Result(TypedDict):
    """One line of the output.

    Attributes:
        input, text: The image's file, and the sentence.
        box: The corners (x1, y1, x2, y2), in the image's own pixels.
        score: The box's objectness probability.
        mask_pixels: The area of MCN's mask.
        picture: The file that shows the box and the mask.
        embedding: The mean of the fused map that the box comes from, so of the image and the text together.
        unknown_words: The sentence's words that the vocabulary, or the text encoder, does not have.
    """

    input: str
    text: str
    box: list[float]
    score: float
    mask_pixels: NotRequired[int]
    picture: NotRequired[str]
    embedding: NotRequired[list[float]]
    unknown_words: NotRequired[list[str]]


@dataclasses.dataclass(frozen=True)
class _Predictor:
    """Looks for one sentence's object in images, which it prepares as evaluation does.

    Attributes:
        side: The canvas's side.
        upright: Whether an image is turned as its EXIF says.
        picture_folder: Where pictures are saved; empty for none.
        embeds: Whether a result has an "embedding".
    """

    runner: Runner
    tokenizer: Tokenizer
    decoder: Decoder
    sentence: str
    side: int
    upright: bool
    picture_folder: str
    embeds: bool

    def read(self, file: Path) -> Tensor:
        """The image, as uint8 [3, H, W]."""
        if not self.upright and image_size(file) != image_size(file, upright=False):
            _log.warning(
                "%s lies on its side. It is read as it is stored, since data.upright is not true.", file
            )
        return decode_image(file, upright=self.upright)

    def _forward(self, model: Grounder, canvas: Tensor) -> tuple[tuple[Tensor, ...], list[float]]:
        """What `Decoder.on_canvas` gives for a canvas [3, S, S], and the embedding if one is wanted."""
        images = canvas[None].to(self.runner.device) / 255
        tokens = self.tokenizer([self.sentence]).to(self.runner.device)
        if not self.embeds:
            return self.decoder.on_canvas(model(images, tokens)), []
        with inputs_of(model, "head") as head_inputs:
            outputs = model(images, tokens)
        [fused_map] = head_inputs[0]
        return self.decoder.on_canvas(outputs), fused_map.mean((1, 2)).tolist()

    def _save_picture(self, file: Path, image: Tensor, prediction: Prediction) -> Path:
        # The digest tells apart files of one name, and several sentences about one file.
        digest = hashlib.sha256(repr((file.resolve(), self.sentence)).encode()).hexdigest()[:8]
        path = user_path(self.picture_folder) / f"{file.stem[:_LONGEST_STEM]}-{digest}.png"
        pixels = pictures.draw(image, prediction.box.tolist(), prediction.mask)
        with replacing(path) as draft:
            draft.write_bytes(encode_png(pictures.captioned(pixels, self.sentence)))
        return path

    def locate(self, file: Path, image: Tensor) -> Result:
        """The result for a file, given what `read` made of it."""
        letterbox = Letterbox.fitting(image.shape[1], image.shape[2], self.side)
        on_canvas, embedding = self.runner(self._forward, letterbox.image(image))
        prediction = self.decoder.in_image(on_canvas, 0, letterbox)
        result = Result(
            input=origin(file),
            text=self.sentence,
            box=prediction.box.double().round(decimals=2).tolist(),
            score=prediction.score,
        )
        if prediction.mask is not None:
            result["mask_pixels"] = int(prediction.mask.sum())
        if self.picture_folder:
            result["picture"] = str(self._save_picture(file, image, prediction))
        if self.embeds:
            result["embedding"] = embedding
        unknown_words = self.tokenizer.unknown_words(self.sentence)
        if unknown_words:
            result["unknown_words"] = unknown_words
        return result


def predict(
    config: ConfigDict, spec: GroundingSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """A `Result` for each image under `path`.

    Args:
        flags: "text", and optionally "pictures" and "embed".
    """
    sentence = flags.get("text", "")
    if not words_of(sentence, spec.get("reading", "upstream")):
        raise UserError('--mode=predict needs the words to look for, as in --text="the red cup on the left".')
    files = input_list(path, IMAGE_SUFFIXES)
    if not (config.text.encoder or spec.get("vocabulary")):
        spec = spec | {"vocabulary": scan_vocabulary(config, spec["words"])}
    tokenizer = tokenizer_for(config, spec)
    if tokenizer.truncates(sentence):
        [ids] = tokenizer([sentence]).tolist()
        _log.warning("Only this much of --text fits text.max_tokens: %s", tokenizer.decode(ids))

    predictor = _Predictor(
        runner=runner,
        tokenizer=tokenizer,
        decoder=Decoder(config.eval.asnls, config.eval.mask_threshold),
        sentence=sentence,
        side=config.data.image_size,
        upright=is_upright(config),
        picture_folder=flags.get("pictures", "predictions"),
        embeds=bool(flags.get("embed")),
    )

    def locate_all(own_files: list[Path]) -> Iterator[PredictionRow]:
        for file, image in read_each(config, own_files, predictor.read):
            yield dict(predictor.locate(file, image))

    return shared_out(files, 1, locate_all)
