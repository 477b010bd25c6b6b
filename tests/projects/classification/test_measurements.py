"""Sets of measurements, from training to prediction and export. All are synthetic."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from core import runs
from core.data.images import decode_image
from core.errors import UserError
from projects.classification import data, task
from projects.classification.configs import folder
from projects.classification.main import PROJECT
from tests.helpers import read_json

SMALL = [
    "--config=folder",
    "--config.data.root=data",
    "--config.data.workers=0",
    "--config.model.name=convnet",
    "--config.model.depth_multiplier=0.25",
    "--config.train.batch_size=4",
    "--config.optim.warmup_steps=0",
    "--workdir=run",
]


def counts(label, generator, bands=1):
    """Only the last band tells the classes apart, by less than one level of 8 bits."""
    values = generator.normal(1000, 12, (bands, 16, 16))
    values[-1] += 60 * label
    return values.astype(np.uint16)


def decibels(label, generator):
    values = generator.normal(-22 + 12 * label, 1.5, (1, 16, 16)).astype(np.float32)
    values[0, 5, 5] = 1e6  # A glint.
    values[0, 0, :3] = np.nan, -np.inf, -9999
    return values


def write_set(root, make=counts, **options):
    generator = np.random.default_rng(0)
    for number in range(32):
        path = root / ("test" if number >= 24 else "train") / "ab"[number % 2] / f"{number}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, make(number % 2, generator), photometric="minisblack", **options)
    return root


def config_for(root, model="convnet", **keys):
    config = folder.get_config()
    config.model.name = model
    config.data.update(root=str(root), **keys)
    return config


def images_of(loaded, split="train"):
    source = loaded.splits[split]
    return source.read(np.arange(len(source)), None)["image"]


def test_radar_with_glints_and_gaps_is_learned_and_its_gaps_are_counted(cli, tmp_path):
    write_set(tmp_path / "data", decibels, extratags=[(42113, "s", 0, "-9999")])
    cli(PROJECT, *SMALL, "--config.augment.mixup=0.1", "--config.augment.erase=0.1")
    summary = read_json(tmp_path / "run/summary.json")
    assert summary["metrics"]["test/top1"] == 100
    assert any("24 of 24 images" in text and "72 pixels without data" in text for text in summary["warnings"])
    with pytest.raises(UserError, match="another unit"):  # Linear power.
        runs.load(tmp_path / "run").predict(np.random.default_rng(0).uniform(0.01, 0.2, (16, 16)))


@pytest.mark.thorough
def test_bands_reach_predict_arrays_and_onnx_on_the_saved_scale(cli, tmp_path):
    import onnxruntime

    root = write_set(tmp_path / "data", lambda label, generator: counts(label, generator, 5))
    assert "float32 [2, 16, 16]" in cli(PROJECT, *SMALL[:-1], "--mode=inspect", "--config.data.bands=5,1").out
    cli(PROJECT, *SMALL, "--config.data.bands=5,1")
    run = runs.load(tmp_path / "run")
    assert run.metrics["test/top1"] == 100
    rows = run.predict(root / "test")
    probabilities = [row["probability"] for row in rows]
    assert -np.log(probabilities).mean() == pytest.approx(run.metrics["test/loss"], rel=1e-4)
    assert run.evaluate()["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-4)
    stored = np.stack([tifffile.imread(row["input"]) for row in rows])
    for arrays in (stored, torch.from_numpy(stored.astype(np.float64)).permute(0, 2, 3, 1)):
        assert [row["probability"] for row in run.predict(arrays)] == probabilities

    cli(PROJECT, "--workdir=run", "--mode=export")
    session = onnxruntime.InferenceSession(tmp_path / "run/model.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    scale = metadata["measurements"]
    low, high = np.array([scale["low"], scale["high"]])[:, :, None, None]
    u = (stored[:, np.array(scale["bands"]) - 1] - low) / (high - low)
    levels = np.where(u > 1, 1 + np.log(u.clip(1)), np.where(u < 0, -np.log(1 - u.clip(None, 0)), u))
    [logits] = session.run(None, {"image": np.float32((levels - metadata["mean"][0]) / metadata["std"][0])})
    np.testing.assert_allclose(torch.tensor(logits).softmax(1).amax(1), probabilities, atol=1e-5)

    for other, problem in [
        (stored[0] * 4, "far outside"),
        (stored[0] / 10_000, "another type"),
        ((stored[0] // 16).astype(np.uint8), "another type"),
    ]:
        with pytest.raises(UserError, match=f"(?s){problem}.*data.any_values"):
            run.predict(other)
    assert runs.load(tmp_path / "run", overrides={"data.any_values": True}).predict(stored[0] * 4)
    with pytest.raises(UserError, match=r"another data\.bands"):
        runs.load(tmp_path / "run", overrides={"data.bands": (1, 5)})
    write_set(tmp_path / "other", lambda label, generator: counts(label, generator, 5) + 1024)
    assert (
        "far outside" in cli(PROJECT, "--workdir=run", "--mode=eval", "--config.data.root=other", code=2).err
    )

    # Fine-tuning keeps the scale while it suits the data.
    write_set(tmp_path / "near", lambda label, generator: counts(label, generator, 5) + 3)
    for name, is_kept in (("near", True), ("other", False)):
        keys = [f"--config.data.root={name}", "--config.init.weights=run", "--config.train.epochs=1"]
        cli(PROJECT, *SMALL[:1], *SMALL[2:-1], *keys, f"--workdir=tuned_{name}")
        assert (runs.load(tmp_path / f"tuned_{name}").spec["measurements"] == scale) == is_kept


def test_the_range_is_the_training_split_s_alone(tmp_path):
    root = write_set(tmp_path)
    before = data.load(config_for(root)).spec["measurements"]
    assert 960 < before["low"][0] < 980 and 1080 < before["high"][0] < 1100
    for path in root.glob("test/*/*"):
        tifffile.imwrite(path, tifffile.imread(path) + 40)
    assert data.load(config_for(root)).spec["measurements"] == before


def test_a_given_range_is_a_window_and_missing_values_are_its_middle(tmp_path):
    root = write_set(tmp_path)
    loaded = data.load(config_for(root, range=(990, 1070), no_data=(1000,), channels=1))
    stored = np.stack([tifffile.imread(loaded.splits["test"].name(row)) for row in range(8)])
    expected = np.where(stored == 1000, 127.5, np.interp(stored, (990, 1070), (0, 255)))
    np.testing.assert_allclose(images_of(loaded, "test"), expected, atol=1e-4)


def test_an_undeclared_fill_value_is_refused_until_it_is_named(tmp_path):
    def with_border(label, generator):
        values = decibels(label, generator)
        values[:, :4] = -9999
        return values

    root = write_set(tmp_path, with_border)
    with pytest.raises(UserError, match=r"data\.no_data"):
        data.load(config_for(root))
    assert (images_of(data.load(config_for(root, no_data=(-9999,))))[:, :, :4] == 127.5).all()


@pytest.mark.parametrize(
    ("stranger", "key"),
    [
        (np.full((2, 16, 16), 1000, np.uint16), "data.bands"),
        (np.full((16, 16), 0.1, np.float32), "data.any_values"),
        (np.full((16, 16), 99, np.uint8), "data.photographs"),
    ],
)
def test_a_set_of_two_kinds_is_refused(tmp_path, stranger, key):
    tifffile.imwrite(write_set(tmp_path) / "train/a/stranger.tif", stranger)
    with pytest.raises(UserError, match=key):
        data.load(config_for(tmp_path))


def test_photographs_keep_their_numbers_and_refuse_measurements(tmp_path):
    root = write_set(tmp_path, lambda label, generator: counts(label, generator).astype(np.uint8))
    Image.fromarray(np.arange(256, dtype=np.uint16).reshape(16, 16) * 255).save(root / "train/a/deep.png")
    loaded = data.load(config_for(root))
    expected = torch.stack([decode_image(file) for file in loaded.splits["train"].inputs()])
    assert loaded.spec["measurements"] is None and torch.equal(images_of(loaded), expected)
    tifffile.imwrite(root / "test/a/counts.tif", counts(0, np.random.default_rng(0)))
    with pytest.raises(UserError, match=r"data\.photographs"):
        images_of(data.load(config_for(root, skip_corrupt=True)), "test")
    assert len(images_of(data.load(config_for(root, photographs=True)), "test")) == 9


def test_weights_of_an_earlier_release_squeeze_as_they_did(tmp_path, caplog):
    spec = {"classes": ["a", "b"], "channels": 1, "image_size": 16, "stored_size": None}
    assert images_of(data.load(config_for(write_set(tmp_path)), spec), "test").unique().tolist() == [4]
    assert "squeezes measurements" in caplog.text


def test_cached_features_follow_the_scale_and_randaugment_is_refused(tmp_path):
    root = write_set(tmp_path)
    settings = set()
    for keys in ({}, {"range": (0, 4095)}, {"no_data": (0,)}, {"photographs": True}):
        config = config_for(root, **keys)
        config.train.cache_features = True
        settings.add(task.build(config, data.load(config).spec).features.settings)
    assert len(settings) == 4
    config = config_for(root)
    config.augment.rand_ops = 2
    with pytest.raises(UserError, match=r"augment\.rand_ops"):
        data.load(config)


def test_a_pretrained_backbone_needs_one_band_or_three(tmp_path):
    import transformers

    small = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(small).save_pretrained(tmp_path / "model")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(processor))
    root = write_set(tmp_path / "data", lambda label, generator: counts(label, generator, 5))
    with pytest.raises(UserError, match=r"takes 3 channels.*data\.bands"):
        data.load(config_for(root, str(tmp_path / "model")))
    for bands in ((5,), (5, 3, 1)):
        images = images_of(data.load(config_for(root, str(tmp_path / "model"), bands=bands)), "test")
        assert images.shape == (8, 3, 32, 32) and images[:4, 0].mean() + 100 < images[4:, 0].mean()
