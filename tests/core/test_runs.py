"""Runs from Python."""

import concurrent.futures
import json
import logging
import signal

import numpy as np
import pytest
import torch
from PIL import Image

from core import runs
from core.errors import Diverged, UserError
from core.launch.config_files import load_config
from core.storage import tensor_files
from projects.classification.configs import smoke
from projects.classification.main import PROJECT
from projects.parallelformer.data import synthetic as motions
from tests import toy_project
from tests.helpers import read_json, snapshot, write_image_folder
from tests.processes import run_command
from tests.projects.parallelformer.sets import read_clip
from tests.projects.registry import PROJECTS, smoke_task, smokes, synthetic_root
from tests.runs import assert_same_run

TOY = toy_project.PROJECT


@pytest.fixture(scope="module")
def by_command(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("command")
    run_command(1, "classification", "--config=smoke", "--config.model.dropout=0.1", f"--workdir={workdir}")
    return workdir


def surroundings():
    loggers = [logging.getLogger(name) for name in ("", "core", "projects", "tests")]
    handlers = [
        signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
    ]
    return [(x.level, x.propagate, [*x.handlers]) for x in loggers], handlers, torch.get_rng_state().tolist()


def test_train_gives_the_commands_bits_from_any_thread_and_leaves_no_trace(by_command, tmp_path):
    config = smoke.get_config()
    config.model.dropout = 0.1
    before = surroundings()
    values = config.to_dict()
    stopped = runs.train(PROJECT, config, tmp_path / "a", overrides={"train.stop_at_step": 5})
    assert read_json(stopped.path / "summary.json")["step"] == 5
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda name: runs.train(PROJECT, config, tmp_path / name), "abb"))
    assert (surroundings(), config.to_dict()) == (before, values)
    for run in found:
        assert_same_run(run.path, by_command)
        assert run.metrics == run.evaluate() == read_json(by_command / "summary.json")["metrics"]


def test_train_raises_where_the_command_exits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = surroundings()
    with pytest.raises(Diverged):
        runs.train(TOY, "demo", overrides={"optim.lr": 1e30})
    first = runs.train(TOY, "demo")
    assert first.path.parent == tmp_path / "runs"
    with pytest.raises(UserError, match="Add --extend"):
        runs.train(TOY, None, first.path, overrides={"train.epochs": 4})
    assert (
        runs.train(TOY, None, first.path, overrides={"train.epochs": 4}, extend=True).config.train.epochs == 4
    )
    with pytest.raises(UserError, match="'many' is not a whole number"):
        runs.train(TOY, "demo", overrides={"train.epochs": "many"})
    assert surroundings() == before


def test_load_gives_an_ordinary_module_and_writes_nothing(by_command):
    before = snapshot(by_command)
    run = runs.load(by_command)
    last = runs.load(by_command / "last.safetensors")
    assert run.spec["classes"] == list("0123456789") and run.config.model.dropout == 0.1
    assert run.evaluate() == run.metrics and last.metrics == {}
    assert last.evaluate() == runs.load(by_command, weights="last").evaluate()

    image = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    [row] = run.predict(image, embed=True)
    logits = run.module(torch.from_numpy(image)[None, None] / 127.5 - 1)
    assert logits.softmax(1).max().item() == pytest.approx(row["probability"], rel=1e-5)
    torch.testing.assert_close(run.module.logits(torch.tensor([row["embedding"]])), logits)
    logits.sum().backward()
    run.module.logits.weight.data.zero_()
    assert run.predict(image, embed=True) == [row]
    assert snapshot(by_command) == before


@pytest.mark.parametrize("name", ["toy", "os", "classification.main", "../classification"])
def test_a_saved_file_cannot_choose_code(tmp_path, name):
    run = runs.train(TOY, "demo", tmp_path, overrides={"train.stop_at_step": 1})
    trap = tmp_path / "trap.py"
    trap.write_text("raise SystemExit('imported')")
    (tmp_path / "run.json").write_text(json.dumps({"project": name, "recipe": str(trap)}))
    tensors, header = tensor_files.read(tmp_path / "last.safetensors")
    tensor_files.write(tmp_path / "alone.safetensors", tensors, header | {"project": name})
    for path in (tmp_path, tmp_path / "alone.safetensors"):
        with pytest.raises(UserError, match=r"project=PROJECT"):
            runs.load(path)
    if name == "toy":
        assert runs.load(tmp_path, TOY).metrics == run.metrics
        runs.train(TOY, None, tmp_path)


def test_images_in_memory_are_treated_as_their_files(by_command, tmp_path):
    run = runs.load(by_command)
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "x.png")
    expected = run.predict(tmp_path / "x.png")[0] | {"input": 0}
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for value in (pixels, Image.fromarray(pixels), tensor, tensor / 255, pixels[None], [pixels.astype(int)]):
        assert run.predict(value) == [expected]

    exif = Image.Exif()
    exif[0x0112] = 6
    for mode in ("RGB", "CMYK"):
        Image.fromarray(pixels).convert(mode).save(tmp_path / "turned.jpg", exif=exif)
        [from_file] = run.predict(tmp_path / "turned.jpg")
        assert run.predict(Image.open(tmp_path / "turned.jpg")) == [from_file | {"input": 0}]

    for value, message in ((tensor - 0.5, "floats of 0 … 1"), (pixels[0, 0], r"\[H, W\]"), (3, "not int")):
        with pytest.raises(UserError, match=message):
            run.predict(value)
    with pytest.raises(UserError, match="no predict flag 'text'"):
        run.predict(pixels, text="x")


def inputs_for(name, config, folder):
    """Three inputs as files in a folder, and the same in memory."""
    if PROJECTS[name].takes_images:
        folder = write_image_folder(folder, ["all"], ["red"], count=3) / "all/red"
        return folder, [np.array(Image.open(file)) for file in sorted(folder.iterdir())]
    if name == "vipformer":
        arrays = list(np.random.default_rng(0).normal(size=(3, 200, 3)))
    else:
        files = sorted(synthetic_root(motions, config).rglob("*.skeleton"))
        arrays = [read_clip(file, config) for file in files[:3]]
    folder.mkdir()
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    return folder, arrays


@pytest.mark.parametrize(("name", "recipe"), [x for x in smokes() if smoke_task(*x.values).predict])
def test_every_project_gives_embeddings(cli, tmp_path, name, recipe):
    config = load_config(PROJECTS[name], recipe)
    config.train.stop_at_step = 1
    config.eval.batch_size = 2
    config.data.limit = max(config.train.batch_size, 12)
    runs.train(PROJECTS[name], config, "run")
    run = runs.load("run")
    folder, arrays = inputs_for(name, config, tmp_path / "inputs")
    flags = {"text": "the red circle", "pictures": ""} if name == "simrec" else {}
    if recipe == "smoke_parts":
        flags = {"category": "chair", "pictures": ""}
    arguments = (
        "--workdir=run",
        "--mode=predict",
        f"--input={folder}",
        *(f"--{k}={x}" for k, x in flags.items()),
    )

    rows = run.predict(folder, embed=True, **flags)
    assert rows == cli(PROJECTS[name], *arguments, "--embed").lines
    assert run.predict(arrays, embed=True, **flags) == [row | {"input": n} for n, row in enumerate(rows)]
    expected = np.array([row["embedding"] for row in rows], np.float32)
    assert expected.shape[0] == 3 < expected.shape[1] and len(np.unique(expected, axis=0)) == 3

    lines = cli(PROJECTS[name], *arguments, "--output=out/all.npy").lines
    assert [(line["input"], line["row"]) for line in lines] == [
        (row["input"], n) for n, row in enumerate(rows)
    ]
    for found in (
        np.load("out/all.npy"),
        run.embed(arrays, **flags),
        run.embed(folder, "again.npy", **flags),
    ):
        np.testing.assert_array_equal(found, expected, strict=True)
