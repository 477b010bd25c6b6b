"""Windows of token files, and Datasets of text and ragged items."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from core.data import DatasetSource, TokenWindows, training_batches
from core.errors import InvalidArgument, UserError


def test_an_epoch_predicts_each_token_of_each_file_once(tmp_path):
    np.arange(14, dtype=np.uint16).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.arange(2))
    np.save(tmp_path / "c.npy", np.arange(70_000, 70_009, dtype=np.uint32))
    source = TokenWindows(sorted(tmp_path.iterdir()), 4, "uint16")
    order = {"seed": 0, "epoch": 0, "numbers": range(1), "batches_per_epoch": 1}
    (batch,) = training_batches(source, 5, workers=1, **order)
    tokens = batch["tokens"]
    assert sorted(tokens[:, 1:].flatten().tolist()) == [*range(1, 13), *range(70_001, 70_009)]
    assert (tokens.diff() == 1).all() and source.name(4).endswith("c.npy, from token 4")


def test_a_file_larger_than_memory_is_not_read_whole(tmp_path):
    with (tmp_path / "sparse.bin").open("wb") as file:
        file.seek(2**39)
        file.write(np.uint16(7).tobytes())
    source = TokenWindows(tmp_path / "sparse.bin", 2**10, np.uint16)
    assert len(source) == 2**28 and source.read(np.array([2**28 - 1]), None)["tokens"][0, -1] == 7


def test_bad_token_files_are_named(tmp_path):
    (tmp_path / "odd.bin").write_bytes(bytes(21))
    np.save(tmp_path / "floats.npy", np.zeros(20))
    torch.save(torch.arange(50), tmp_path / "pickled.pt")
    cases = [
        ("pickled.pt", "uint8", "follow a header"),
        ("odd.bin", None, "dtype="),
        ("odd.bin", "uint16", "not a multiple"),
        ("odd.bin", "uint8", "No file has the 31 tokens"),
        ("floats.npy", None, "one row of integers"),
        ("missing.npy", None, "Cannot read"),
    ]
    for name, dtype, message in cases:
        with pytest.raises(UserError, match=message):
            TokenWindows(tmp_path / name, 30, dtype)


def test_collate_pads_text_and_its_draws_are_seeded():
    rows = [{"text": "ab"}, {"text": "c"}, {"text": "def"}]

    def collate(items):
        ids = pad_sequence([torch.tensor(list(item["text"].encode())) for item in items], batch_first=True)
        return {"ids": ids, "last": ids[:, -1], "noise": torch.rand(len(items))}

    source = DatasetSource(rows, collate=collate)
    first, second = (source.read(np.array([1, 0]), None) for _ in range(2))
    assert first["ids"].tolist() == [[99, 0], [97, 98]] and first["noise"].equal(second["noise"])
    assert source.identity() != DatasetSource(rows[::-1], collate=collate).identity()
    with pytest.raises(InvalidArgument, match="`collate`"):
        DatasetSource(rows).read(np.arange(2), None)
    with pytest.raises(InvalidArgument, match="'text' as a tensor"):
        DatasetSource(rows, collate=lambda items: {"text": ["a", "b"]}).read(np.arange(2), None)


def test_collate_may_pad_its_items_in_place():
    def collate(items):
        longest = max(len(item["ids"]) for item in items)
        for item in items:
            item["ids"] = item["ids"] + [0] * (longest - len(item["ids"]))
        return torch.tensor([item["ids"] for item in items])

    source = DatasetSource([{"ids": [1]}, {"ids": [2, 3]}], collate=collate)
    assert [source.read(np.arange(size), None)["x"].tolist() for size in (2, 1)] == [[[1, 0], [2, 3]], [[1]]]


def test_a_stream_is_pointed_to_token_files():
    with pytest.raises(InvalidArgument, match="TokenWindows"):
        DatasetSource(torch.utils.data.ChainDataset([]))
