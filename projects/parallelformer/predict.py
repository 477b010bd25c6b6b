"""--mode=predict: reads clips exactly as the run's test data was read, and describes each."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify
from core.data import Screen
from core.data.folders import input_list
from core.data.packed import origin
from core.errors import CorruptFile, UserError
from core.inference import PredictionRow, Runner, inputs_of, predict_files, shared_out
from projects.parallelformer import evaluate, options, packed_files
from projects.parallelformer.data import detection, geometry
from projects.parallelformer.data.clip_files import CLIP_SUFFIXES, parse_clip, read_array
from projects.parallelformer.data.conversion import ClipFormat, Converted
from projects.parallelformer.data.reading import report_omissions
from projects.parallelformer.data.source import Cropping
from projects.parallelformer.data.spec import SkeletonSpec
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.model import Pretrainer
from third_party.skeleton_sets import NO_LABEL, STGCN_AXES, Clip

_log = logging.getLogger(__name__)


def predict(
    config: ConfigDict, spec: SkeletonSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """A row for each clip at `path`. The rows of a packed file have their clips' names as "clip"."""
    predictor = _Predictor(
        clip_format=options.clip_format(config, spec),
        cropping=options.cropping(config, spec),
        preprocessing=options.preprocessing(config, spec),
        spec=spec,
        with_embedding=bool(flags.get("embed")),
        data_options=config.data,
        screen=Screen(config),
    )
    packed = packed_files.packed_inputs(path, CLIP_SUFFIXES) if path else []
    if packed:
        return itertools.chain.from_iterable(predictor.predict_packed(runner, file) for file in packed)
    return predict_files(
        config, runner, input_list(path, CLIP_SUFFIXES), predictor.read_file, predictor.describe
    )


@dataclasses.dataclass(frozen=True)
class _Predictor:
    clip_format: ClipFormat
    cropping: Cropping
    preprocessing: Preprocessing
    spec: SkeletonSpec
    with_embedding: bool
    data_options: ConfigDict
    screen: Screen

    def describe(self, model: nn.Module, clips: Tensor) -> list[PredictionRow]:
        """Each clip's "label", "probability" and "top5" or, from a pretrained model, its "embedding"."""
        if isinstance(model, Pretrainer):
            embeddings = evaluate.output(self.preprocessing, model, clips)
            return [{"embedding": embedding} for embedding in embeddings.tolist()]
        with inputs_of(model, "head") as head_inputs:
            logits = evaluate.output(self.preprocessing, model, clips)
        rows = classify.describe(logits, self.spec["classes"])
        if self.with_embedding:
            for row, embedding in zip(rows, head_inputs[0].mean((1, 2, 3)).tolist(), strict=True):
                row["embedding"] = embedding
        return rows

    def read_file(self, file: Path) -> Tensor:
        """The clip [M, T, V, 3] of a file that holds one."""
        name = origin(file)
        clip = parse_clip(file, self.clip_format)
        if file.suffix.lower() == ".npy":  # Channels unlike those that were trained on are refused.
            detection.detect_format(self.clip_format, [Clip(name, read_array(file), NO_LABEL)], name)
        self._check([clip], [name], as_stored=False)
        return self.cropping.for_evaluation(clip.frames)

    def predict_packed(self, runner: Runner, file: Path) -> Iterator[PredictionRow]:
        """The rows of a packed file, whose batches the processes share out."""
        clips = packed_files.all_clips(file)
        sample = list(itertools.islice(clips, detection.SAMPLE_SIZE))
        documented_axes = "" if packed_files.is_npz(file) else STGCN_AXES
        clip_format = detection.detect_format(self.clip_format, sample, file, documented_axes)
        predict_batch = functools.partial(self._predict_batch, runner, file, clip_format)
        return shared_out(itertools.chain(sample, clips), runner.batch_size, predict_batch)

    def _predict_batch(
        self, runner: Runner, file: Path, clip_format: ClipFormat, batch: list[Clip]
    ) -> list[PredictionRow]:
        kept = []
        converted = []
        for clip in batch:
            usable = self._convert_or_skip(file, clip, clip_format)
            if usable is not None:
                kept.append(clip)
                converted.append(usable)
        if not kept:
            return []
        names = [packed_files.full_name(file, clip) for clip in kept]
        self._check(converted, names, as_stored=packed_files.is_npz(file))
        inputs = torch.stack([self.cropping.for_evaluation(clip.frames) for clip in converted])
        rows = runner(self.describe, inputs.to(runner.device))
        return [
            {"input": origin(file), "clip": clip.name} | row for clip, row in zip(kept, rows, strict=True)
        ]

    def _convert_or_skip(self, file: Path, clip: Clip, clip_format: ClipFormat) -> Converted | None:
        try:
            converted = packed_files.convert_packed(file, clip, clip_format)
        except UserError as error:
            if not self.data_options.skip_corrupt:
                raise CorruptFile(str(error)) from error
            _log.warning("Skipped: %s", error)
            return None
        if len(converted.frames) == 0:
            self.screen.pass_over("clips with nobody in them", [packed_files.full_name(file, clip)])
            return None
        return converted

    def _check(self, clips: Sequence[Converted], names: list[str], *, as_stored: bool) -> None:
        """Says what was left out of the clips, and refuses those that are unlike the training data."""
        omitted = np.array([clip.omitted for clip in clips])
        report_omissions(self.screen, omitted, names.__getitem__, self.clip_format)
        measured = geometry.measure(names, np.stack([clip.frames[0] for clip in clips]), self.clip_format)
        geometry.check_alike(measured, self.spec, self.data_options, as_stored=as_stored)
