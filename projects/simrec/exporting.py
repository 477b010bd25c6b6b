"""--mode=export: the graph that goes into the ONNX file."""

from torch import Tensor

from core import rng
from core.backbones import Description
from core.data import Batch
from core.task import Export
from projects.simrec.data.spec import GroundingSpec
from projects.simrec.model import Grounder
from projects.simrec.predict.decoding import Decoder


def export(
    spec: GroundingSpec,
    text_network: Description | None,
    decoder: Decoder,
    *,
    side: int,
    max_tokens: int,
    has_masks: bool,
) -> Export:
    """The graph from "image" and "tokens" to "box" and MCN's "mask", as `Decoder.on_canvas` gives them.

    The image is a letterboxed canvas [B, 3, side, side] in 0 … 1, and the tokens are ids [B, max_tokens]. The
    metadata has what a caller needs to make those: the phrases' `Reading`, and the vocabulary or else a text
    network's tokenizer.
    """

    def forward(model: Grounder, images: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        return decoder.on_canvas(model(images, tokens))

    def sample_inputs(key: Tensor, size: int) -> Batch:
        return {
            "image": rng.uniform(key, (size, 3, side, side)),
            "tokens": rng.randint(key, spec["words"], (size, max_tokens)),
        }

    metadata: dict[str, object] = {"size": side, "mask_threshold": decoder.mask_threshold}
    metadata["reading"] = spec.get("reading", "upstream")
    if text_network:
        metadata["tokenizer"] = text_network["tokenizer"]
    else:
        metadata["vocabulary"] = spec.get("vocabulary", [])
    outputs = ["box", "mask"] if has_masks else ["box"]
    return Export(function=forward, inputs=sample_inputs, outputs=outputs, metadata=metadata)
