"""The manual's page on LoRA, with a tiny GPT-2 of random weights."""

import importlib
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from core import runs
from core.launch import run
from core.reporting.metrics_log import read_rows
from core.testing import assert_identical
from tests.helpers import read_json
from tests.processes import Ranks
from tests.runs import final_state
from tests.test_docs import blocks

WORDS = ["<end>", "The", *(f"w{number}" for number in range(58))]
LINES = [" ".join(["The", *WORDS[2 + number % 3 :][: 2 + number % 7]]) for number in range(30)]
FLAGS = ["--config.model.name=tiny", "--config.data.root=texts", "--config.optim.lr=0.03"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lora", raising=False)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "<end>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        "tiny"
    )
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    Path("texts").mkdir()
    Path("texts/train.txt").write_text("\n".join(LINES[:24]))
    Path("texts/val.txt").write_text("\n".join(LINES[24:]))
    Path("lora.py").write_text(blocks("language_models.md")[0])
    return importlib.import_module("lora").PROJECT


def test_it_trains_resumes_logs_samples_and_exports_the_adapter(cli, project):
    assert "tokens/s" in cli(project, *FLAGS, "--workdir=runs/lora").err
    for stop in (2, 0):
        cli(project, *FLAGS, "--workdir=stopped", f"--config.train.stop_at_step={stop}")
    assert_identical(final_state(Path("stopped")), final_state(Path("runs/lora")))
    logged = list(read_rows(Path("runs/lora/metrics.jsonl")))
    first, second = (row["val/loss"] for row in logged if "val/loss" in row)
    assert second < first
    # The first step is logged alone, and the rest of its epoch together.
    speeds = [row for row in logged if "perf/tokens_per_second" in row][:2]
    per_example = [row["perf/tokens_per_second"] / row["perf/examples_per_second"] for row in speeds]
    predicted_tokens = sum(len(line.split()) - 1 for line in LINES[:24])
    assert 8 * per_example[0] + 16 * per_example[1] == pytest.approx(predicted_tokens, rel=0.1)
    samples = [file.read_text() for file in Path("runs/lora/media").glob("*/val/sample.txt")]
    assert len(samples) == 2 and all(sample.startswith("The ") for sample in samples)

    _, exporting, packing = blocks("language_models.md")
    exec(exporting, {})
    ids = torch.tensor([[1, 2, 3]])
    loaded, trained = (
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter"),
        runs.load("runs/lora", project),
    )
    torch.testing.assert_close(loaded(input_ids=ids).logits, trained.module(input_ids=ids).logits)
    assert all(
        "lora" in name and x.any() for name, x in load_file("adapter/adapter_model.safetensors").items()
    )
    names = {}
    exec(packing.replace("distilbert/distilgpt2", "tiny"), names)
    assert len(names["source"]) == (predicted_tokens + 2 * 24 - 1) // 64


def command(folder, *flags):
    sys.path.insert(0, folder)
    assert run(importlib.import_module("lora").PROJECT, [*FLAGS, *flags]) == 0


@pytest.mark.thorough
def test_with_sharded_parameters_it_trains_and_generates_the_same(project, tmp_path):
    for name, is_sharded in (("sharded", True), ("whole", False)):
        flags = [f"--workdir={name}", f"--config.train.shard_parameters={is_sharded}"]
        with Ranks(2, command, str(tmp_path), *flags) as ranks:
            ranks.succeed()
    folders = [tmp_path / "sharded", tmp_path / "whole"]
    losses = [read_json(x / "summary.json")["metrics"]["val/loss"] for x in folders]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert len({(x / "outputs/val_sample.txt").read_text() for x in folders}) == 1
