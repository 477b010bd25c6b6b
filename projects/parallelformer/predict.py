"""Applies a trained model: to clips that are read exactly as its test data was, or as an exported graph."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn

from core import classify, rng
from core.data.folders import input_list
from core.data.packed import origin
from core.inference import PredictionRow, Runner, inputs_of, predict_files, shared_out
from core.task import Export
from projects.parallelformer.data import clip_files, geometry, set_files
from projects.parallelformer.data.conversion import ClipFormat, Converted
from projects.parallelformer.data.detection import SAMPLE_SIZE, complete_format
from projects.parallelformer.data.reading import Reader
from projects.parallelformer.data.spec import SkeletonSpec
from projects.parallelformer.data.transforms import Preprocessing
from projects.parallelformer.model import Pretrainer
from third_party.skeleton_sets import STGCN_AXES, Clip

_log = logging.getLogger(__name__)


def output(preprocessing: Preprocessing, model: nn.Module, clips: Tensor) -> Tensor:
    """Centred joints [N, M, T, V, 3] → a classifier's logits [N, classes], or a pretrained model's embedding.

    The embedding [N, D] is the encoder's mean feature over bodies, time and joints.
    """
    inputs = preprocessing(clips)
    if not isinstance(model, Pretrainer):
        return model(inputs)
    bodies = clips.shape[1]
    return model.encoder(inputs).unflatten(0, (-1, bodies)).mean((1, 2, 3))


def export(
    config: ConfigDict, preprocessing: Preprocessing, clip_shape: tuple[int, ...], classes: Sequence[str]
) -> Export:
    """The graph of `output` for clips of the shape (M, T, V, 3). Its metadata says how to prepare those."""
    is_classifier = config.train.stage != "pretrain"
    metadata = {
        "frames": config.data.frames,
        "centre_joint": preprocessing.layout.centre,
        "eval_share": config.data.eval_share,
        "channels": "xyc" if preprocessing.confidences else "xyz",
    }
    return Export(
        function=functools.partial(output, preprocessing),
        inputs=lambda key, size: {"clips": rng.normal(key, (size, *clip_shape))},
        outputs=["logits" if is_classifier else "embedding"],
        metadata=metadata | ({"classes": classes} if is_classifier else {}),
    )


def predict(
    config: ConfigDict, spec: SkeletonSpec, runner: Runner, path: Path | None, flags: Mapping[str, str]
) -> Iterator[PredictionRow]:
    """A row for each clip at `path`. The rows of a packed file have their clips' names as "clip"."""
    reader = Reader(config, spec)
    preprocessing = Preprocessing(config, reader.clip_format.confidences)

    def describe(model: nn.Module, clips: Tensor) -> list[PredictionRow]:
        """Each clip's "label", "probability" and "top5" or, from a pretrained model, its "embedding"."""
        if isinstance(model, Pretrainer):
            return [{"embedding": embedding} for embedding in output(preprocessing, model, clips).tolist()]
        with inputs_of(model, "head") as head_inputs:
            rows = classify.describe(output(preprocessing, model, clips), spec["classes"])
        if flags.get("embed"):
            for row, embedding in zip(rows, head_inputs[0].mean((1, 2, 3)).tolist(), strict=True):
                row["embedding"] = embedding
        return rows

    def checked(clips: Sequence[Converted], names: Sequence[str], as_stored: bool = False) -> Tensor:
        """The inputs [N, M, T, V, 3]. It reports what was left out, and refuses clips unlike the run's."""
        reader.report_omissions(np.array([clip.omitted for clip in clips]), names.__getitem__)
        geometry.check_alike(reader, names, np.stack([clip.frames[0] for clip in clips]), spec, as_stored)
        return torch.stack([reader.cropping.for_evaluation(clip.frames) for clip in clips])

    def read_file(file: Path) -> Tensor:
        clip = clip_files.read_clip(file, reader.clip_format)
        if file.suffix.lower() == ".npy":  # Channels unlike those that were trained on are refused.
            complete_format(ClipFormat(config, spec), [clip_files.read_array(file)], origin(file))
        return checked([clip], [origin(file)])[0]

    def predict_set(file: Path) -> Iterator[PredictionRow]:
        """The rows of a packed file, whose batches the processes share out."""
        is_npz, clips = set_files.is_npz(file), set_files.all_clips(file)
        sample = list(itertools.islice(clips, SAMPLE_SIZE))
        clip_format = ClipFormat(config, spec)
        complete_format(clip_format, sample, file, "" if is_npz else STGCN_AXES)

        def predict_batch(batch: list[Clip]) -> list[PredictionRow]:
            kept = []
            for clip in batch:
                name = set_files.full_name(file, clip)
                converted, problem = set_files.convert(file, clip, clip_format)
                if problem:
                    _log.warning("Skipped: %s", problem)
                elif len(converted.frames) > 0:
                    kept.append((converted, name, {"input": origin(file), "clip": clip.name}))
                else:
                    reader.screen.pass_over("clips with nobody in them", [name])
            if not kept:
                return []
            usable, names, places = zip(*kept, strict=True)
            rows = runner(describe, checked(usable, names, is_npz).to(runner.device))
            return [place | row for place, row in zip(places, rows, strict=True)]

        return shared_out(itertools.chain(sample, clips), runner.batch_size, predict_batch)

    if path and (sets := set_files.sets_at(path, clip_files.CLIP_SUFFIXES)):
        return itertools.chain.from_iterable(map(predict_set, sets))
    return predict_files(config, runner, input_list(path, clip_files.CLIP_SUFFIXES), read_file, describe)
