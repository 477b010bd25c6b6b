"""Phrases reach the model with their meaning, or are refused."""

import importlib
import json

import pytest
import torch

from core import testing
from core.config import extended
from core.data import history
from core.errors import UserError
from projects.simrec import data, task
from projects.simrec.configs import smoke
from projects.simrec.data import text
from tests import tiny_models
from tests.projects.registry import PROJECTS
from tests.projects.simrec import sets

PROJECT = PROJECTS["simrec"]
TABLE = ["--config=smoke", "--config.data.dataset=table", "--config.data.root=set", "--config.train.steps=2"]
WEIGHTS = ("the 2.5 kg plate", "the 25 kg plate")
FRUITS = ("苹果", "蓝莓")


def write_pairs(root, *pairs):
    """Each picture has two objects, which the two phrases of a pair name."""
    objects = []
    for thing in sets.things():
        first, second = pairs[thing.number % len(pairs)]
        objects += [thing._replace(sentence=first, box=(30, 2, 20, 20)), thing._replace(sentence=second)]
    sets.write_table(root, objects)
    return root


def write_singles(root, phrases):
    sets.write_table(root, [x._replace(sentence=phrases[x.number % len(phrases)]) for x in sets.things()])
    return root


def write_encoder(folder, words):
    """A tiny encoder that keeps case and knows these words. Returns its key, and the library's tokenizer."""
    transformers = pytest.importorskip("transformers")
    model, _ = tiny_models.write_text_model(folder)
    vocabulary = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *words.split()]
    assert len(vocabulary) <= model.config.vocab_size
    ids = {word: number for number, word in enumerate(vocabulary)}
    tokenizer = transformers.BertTokenizer(vocab=ids, do_lower_case=False)
    tokenizer.save_pretrained(folder)
    return {"encoder": str(folder), "max_tokens": 12}, tokenizer


def are_told_apart(found, pair):
    return not torch.equal(*found.splits["test"].tokenizer(pair))


def test_only_the_recipe_for_the_english_sample_flips():
    configs = {
        name: importlib.import_module(f"projects.simrec.configs.{name}") for name in PROJECT.config_names()
    }
    assert [name for name, module in configs.items() if module.get_config().augment.flip] == ["refcoco_small"]


@pytest.mark.thorough
def test_a_step_with_flips_is_sound():
    config = extended(smoke.get_config(), augment={"flip": 0.5})
    testing.check_task(task.build(config, data.load(config).spec))


@pytest.mark.parametrize(
    ("phrase", "words"),
    [
        ("The 2.5 kg plate, at 10:30.", "the 2.5 kg plate at 10:30"),
        ("floor -1 (or -.5), 1/2 of 1,000", "floor -1 or -.5 1/2 of 1,000"),
        ("man's t-shirt, left/top no.5", "mans t shirt left top no5"),
        ("the # key in C#", "the # key in c #"),
        ("左边的2.5公斤 cup", "左 边 的 2.5 公 斤 cup"),
        ("赤いカップ", "赤 い カ ッ プ"),
    ],
)
def test_words_keep_numbers_and_need_no_spaces(phrase, words):
    assert text.words_of(phrase, "characters") == words.split()


@pytest.mark.parametrize("pair", [WEIGHTS, FRUITS, ("floor -1", "floor 1"), ("the # key", "the * key")])
def test_learned_word_vectors_tell_phrases_apart(tmp_path, pair):
    assert are_told_apart(sets.load(write_pairs(tmp_path, pair)), pair)


@pytest.mark.parametrize(
    ("pair", "options"),
    [
        (("grade A-", "grade A"), {}),
        (("the letter a", "the letter A"), {}),
        (("the box that is red", "the box that is blue"), {"max_tokens": 4}),
        (("the cup", "the mug"), {"min_count": 100}),
    ],
)
def test_phrases_that_become_alike_are_counted_and_refused(tmp_path, pair, options):
    write_pairs(tmp_path, pair)
    with pytest.raises(UserError, match=r"24 phrases.*text\.any_phrases"):
        sets.load(tmp_path, text=options)
    assert not are_told_apart(sets.load(tmp_path, text=options | {"any_phrases": True}), pair)


def test_one_object_may_be_named_in_two_spellings(tmp_path):
    objects = [x._replace(sentence=phrase) for x in sets.things() for phrase in ("The box!", "the box")]
    sets.write_table(tmp_path, objects)
    assert not are_told_apart(sets.load(tmp_path), ("The box!", "the box"))


def test_a_file_of_vectors_must_have_the_words_that_matter(tmp_path):
    root = write_pairs(tmp_path / "set", FRUITS)
    vectors = tmp_path / "vectors.txt"
    options = {"vectors": str(vectors), "embedding_size": 2}
    vectors.write_text("PAD 5 1\napple 1 2\n")
    with pytest.raises(UserError, match="cannot read 24 of 24 phrases"):
        sets.load(root, text=options)
    vectors.write_text("苹果 1 2\n蓝莓 3 4\n", "utf-8")
    assert set(FRUITS) < set(sets.load(root, text=options).spec["vocabulary"])


def test_an_encoder_gets_the_phrase_as_it_was_typed(tmp_path):
    options, library = write_encoder(tmp_path / "encoder", "the The 2 5 25 . - kg plate")
    pair = ("The -2.5 kg plate.", "the 25 kg plate")
    found = sets.load(write_pairs(tmp_path / "set", pair), text=options)
    expected = library(list(pair), padding="max_length", max_length=12, return_tensors="pt").input_ids
    assert torch.equal(found.splits["train"].read_labels([0, 1], None)["tokens"], expected)


@pytest.mark.parametrize(
    "phrases",
    [
        ["the 苹果", "the 蓝莓"],
        [" ".join(["the"] * count + [noun]) for count, noun in enumerate("杯狗猫车门桌")],
        ["сосна" + "а" * count for count in range(1, 7)],
    ],
    ids=["alike", "unknown", "spelled out"],
)
def test_a_language_that_the_encoder_cannot_read_is_refused(tmp_path, phrases):
    options, _ = write_encoder(tmp_path / "encoder", "the с ##о ##с ##н ##а")
    with pytest.raises(UserError, match=r"cannot read 12 of 12 phrases.*multilingual"):
        sets.load(write_singles(tmp_path / "set", phrases), text=options | {"max_tokens": 16})


def test_a_few_unknown_words_that_confuse_nothing_are_accepted(tmp_path):
    options, _ = write_encoder(tmp_path / "encoder", "左 右 的")
    pair = ("左边 的 方块", "右边 的 方块")
    assert are_told_apart(sets.load(write_pairs(tmp_path / "set", pair), text=options), pair)


def test_a_flip_exchanges_sides_in_any_case_or_is_refused(tmp_path):
    options, _ = write_encoder(tmp_path / "encoder", "left right Left Right L ##EFT box")
    keys = {"dataset": "table", "root": str(tmp_path / "set")}
    config = extended(smoke.get_config(), data=keys, text=options, augment={"flip": 0.5})
    write_singles(tmp_path / "set", ["Left box", "right box"])
    tokenizer = data.load(config).splits["train"].tokenizer
    assert torch.equal(tokenizer.mirror(tokenizer(["Left box right"])), tokenizer(["Right box left"]))
    write_singles(tmp_path / "set", ["LEFT box", "right box"])
    with pytest.raises(UserError, match=r"'LEFT box'\. Set augment\.flip=0"):
        data.load(config)


@pytest.mark.parametrize("has_encoder", [False, True])
def test_a_stored_run_keeps_its_reading_and_a_new_one_from_its_weights_does_not(tmp_path, has_encoder):
    options = write_encoder(tmp_path / "encoder", "the 2 5 25 . kg plate")[0] if has_encoder else {}
    root = write_pairs(tmp_path / "set", WEIGHTS)
    stored = dict(sets.load(root, text=options).spec)
    del stored["reading"]
    assert not are_told_apart(sets.load(root, text=options, spec=stored), WEIGHTS)
    with history.following(history.History(spec=stored)):
        assert not are_told_apart(sets.load(root, text=options), WEIGHTS)
    with history.following(history.History(spec=stored, is_initial=True)):
        assert are_told_apart(sets.load(root, text=options), WEIGHTS)


def test_upstreams_word_numbers_need_upstreams_words(tmp_path):
    with history.following(history.History(spec={"words": 7}, is_initial=True)):
        found = sets.load(write_singles(tmp_path, WEIGHTS[:1]))
    assert found.spec["vocabulary"][3:] == ["the", "25", "kg", "plate"]


def test_predict_reads_as_training_did_and_lists_unknown_words(cli, tmp_path):
    write_encoder(tmp_path / "encoder", "the 2 5 25 . kg plate")
    write_pairs(tmp_path / "set", WEIGHTS)
    flags = [*TABLE, "--config.text.encoder=./encoder", "--config.text.max_tokens=12"]
    cli(PROJECT, *flags, "--workdir=run")
    command = ["--workdir=run", "--mode=predict", "--input=set/images/1.png", "--pictures=", "--embed"]
    rows = [json.loads(cli(PROJECT, *command, f"--text={x}").out) for x in (*WEIGHTS, "The 苹果 plate")]
    assert rows[0]["embedding"] != rows[1]["embedding"]
    assert [row.get("unknown_words") for row in rows] == [None, None, ["The", "苹果"]]

    # A new run from weights is checked like any other.
    write_pairs(tmp_path / "set", ("grade A-", "grade A"))
    refused = cli(
        PROJECT, *TABLE, "--config.init.weights=run", "--config.data.overlap=any", "--workdir=next", code=2
    )
    assert "24 phrases have the same tokens" in refused.err
