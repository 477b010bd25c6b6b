"""--mode=predict, which finds the object of one sentence in each image file, and --mode=export."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from ml_collections import ConfigDict
from torch import Tensor

from core import rng
from core.backbones import Description
from core.data import Batch, read_each
from core.data.folders import input_list
from core.data.images import IMAGE_SUFFIXES, decode_image, encode_png, image_size
from core.data.packed import origin
from core.errors import UserError
from core.inference import PredictionRow, Runner, inputs_of, shared_out
from core.paths import user_path
from core.storage import replacing
from core.task import Export
from projects.simrec.configs import is_upright
from projects.simrec.data import scan_vocabulary
from projects.simrec.data.letterbox import Letterbox
from projects.simrec.data.text import GroundingSpec, tokenizer_for, words_of
from projects.simrec.model import Grounder
from projects.simrec.predict import pictures
from projects.simrec.predict.decoding import Prediction, in_image, on_canvas

_log = logging.getLogger(__name__)
_LONGEST_STEM = 100  # Keeps a picture's name within the file system's limit.


def _save_picture(folder: str, file: Path, image: Tensor, sentence: str, prediction: Prediction) -> Path:
    # The digest tells apart files of one name, and several sentences about one file.
    digest = hashlib.sha256(repr((file.resolve(), sentence)).encode()).hexdigest()[:8]
    path = user_path(folder) / f"{file.stem[:_LONGEST_STEM]}-{digest}.png"
    pixels = pictures.draw(image, prediction.box.tolist(), prediction.mask)
    with replacing(path) as draft:
        draft.write_bytes(encode_png(pictures.captioned(pixels, sentence)))
    return path


def predict(
    config: ConfigDict, spec: GroundingSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """A row for each image under `path`, which is prepared as in evaluation. The README lists its keys.

    `flags` has "text", and optionally "pictures" and "embed". The "box" is (x1, y1, x2, y2) in the image's
    own pixels. The "embedding" is the mean of the fused map that the box comes from, so of the image and the
    text together.
    """
    sentence = flags.get("text", "")
    if not words_of(sentence, spec.get("reading", "upstream")):
        raise UserError('--mode=predict needs the words to look for, as in --text="the red cup on the left".')
    files = input_list(path, IMAGE_SUFFIXES)
    if not (config.text.encoder or spec.get("vocabulary")):
        spec = spec | {"vocabulary": scan_vocabulary(config, spec["words"])}
    tokenizer = tokenizer_for(config, spec)
    tokens = tokenizer([sentence])
    if tokenizer.truncates(sentence):
        beginning = tokenizer.decode(tokens[0].tolist())
        _log.warning("Only this much of --text fits text.max_tokens: %s", beginning)

    def read(file: Path) -> Tensor:
        if not is_upright(config) and image_size(file) != image_size(file, upright=False):
            _log.warning(
                f"{file} lies on its side. It is read as it is stored, since data.upright is not true."
            )
        return decode_image(file, upright=is_upright(config))

    def locate(model: Grounder, file: Path, image: Tensor) -> PredictionRow:
        letterbox = Letterbox(image.shape[1], image.shape[2], config.data.image_size)
        with inputs_of(model, "head") as head_inputs:
            outputs = model(letterbox.image(image)[None].to(runner.device) / 255, tokens.to(runner.device))
        prediction = in_image(on_canvas(outputs, config.eval.asnls), 0, letterbox, config.eval.mask_threshold)
        box = prediction.box.double().round(decimals=2).tolist()
        row: PredictionRow = {"input": origin(file), "text": sentence, "box": box, "score": prediction.score}
        if prediction.mask is not None:
            row["mask_pixels"] = int(prediction.mask.sum())
        if folder := flags.get("pictures", "predictions"):
            row["picture"] = str(_save_picture(folder, file, image, sentence, prediction))
        if flags.get("embed"):
            row["embedding"] = head_inputs[0][0].mean((1, 2)).tolist()
        if unknown_words := tokenizer.unknown_words(sentence):
            row["unknown_words"] = unknown_words
        return row

    return shared_out(files, 1, lambda own: [runner(locate, *x) for x in read_each(config, own, read)])


def export(config: ConfigDict, spec: GroundingSpec, text_network: Description | None) -> Export:
    """The graph from "image" and "tokens" to "box" and MCN's "mask", as `on_canvas` gives them.

    The image is a letterboxed canvas [B, 3, side, side] in 0 … 1, and the tokens are ids [B, max_tokens]. The
    metadata has what a caller needs to make those: the phrases' `Reading`, and the vocabulary or else a text
    network's tokenizer.
    """
    side, asnls = config.data.image_size, config.eval.asnls

    def forward(model: Grounder, images: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        return on_canvas(model(images, tokens), asnls)

    def sample_inputs(key: Tensor, size: int) -> Batch:
        tokens = rng.randint(key, spec["words"], (size, config.text.max_tokens))
        return {"image": rng.uniform(key, (size, 3, side, side)), "tokens": tokens}

    metadata: dict[str, object] = {"size": side, "mask_threshold": config.eval.mask_threshold}
    metadata["reading"] = spec.get("reading", "upstream")
    if text_network:
        metadata["tokenizer"] = text_network["tokenizer"]
    else:
        metadata["vocabulary"] = spec.get("vocabulary", [])
    outputs = ["box", "mask"] if config.model.name == "mcn" else ["box"]
    return Export(function=forward, inputs=sample_inputs, outputs=outputs, metadata=metadata)
