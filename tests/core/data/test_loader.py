import pickle

import numpy as np
import pytest
import torch

from core import rng
from core.data import ArraySource, Data, limit, training_batches, with_validation
from core.data.cache import cached_arrays
from core.datasets.fingerprints import quick_fingerprint
from core.errors import RunError, UserError


class Noisy(ArraySource):
    def read(self, indices, draw):
        return super().read(indices, draw) | {"noise": rng.uniform(draw.keys)}


def epoch(number=0, *, seed=0, batch_size=5, skip=0, workers=0):
    count = -(-23 // batch_size)
    numbers = range(number * count + skip, (number + 1) * count)
    batches = list(
        training_batches(
            Noisy(x=np.arange(23)),
            batch_size,
            seed=seed,
            epoch=number,
            numbers=numbers,
            batches_per_epoch=count,
            workers=workers,
        )
    )
    return [
        pair for batch in batches for pair in zip(batch["x"].tolist(), batch["noise"].tolist(), strict=True)
    ]


def test_order_and_noise_follow_from_seed_epoch_and_index():
    first = epoch()
    assert sorted(x for x, _ in first) == list(range(23))
    assert first == epoch(batch_size=7) == epoch(workers=2)
    assert first[10:] == epoch(skip=2)
    for other in (epoch(1), epoch(seed=1)):
        assert [x for x, _ in other] != [x for x, _ in first]
        assert not set(other) & set(first)


def test_reading_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    epoch(workers=1)
    assert torch.equal(before, torch.get_rng_state())


def test_subsets():
    source = ArraySource(x=np.arange(50))
    rest, held = (
        [*part.read(np.arange(len(part)), None)["x"].tolist()]
        for part in with_validation({"train": source}, 0.2).values()
    )
    assert len(held) == 10
    assert sorted(rest + held) == list(range(50))
    assert (len(limit(source, 7)), len(limit(source, 70)), len(limit(source, 0))) == (7, 50, 50)


def test_the_fingerprint_sees_one_label():
    labels = np.zeros(1000, np.int64)
    before = quick_fingerprint({"train": ArraySource(y=labels)})
    assert quick_fingerprint({"train": ArraySource(y=labels.copy())}) == before
    labels[333] = 1
    assert quick_fingerprint({"train": ArraySource(y=labels)}) != before


def test_an_empty_split_is_refused():
    with pytest.raises(UserError, match="'val' split has no examples"):
        Data({"val": ArraySource(x=np.arange(0))})


def test_the_cache_is_built_once_mapped_and_rebuilt_when_stale_or_damaged(tmp_path):
    origin = tmp_path / "origin"
    origin.write_text("1")
    builds = []

    def chunks():
        builds.append(1)
        return ({"x": np.full((1000, 4), value, np.float32)} for value in (1, 2))

    def load():
        return cached_arrays(str(tmp_path / "cache"), "toy", [origin], chunks)["x"]

    assert load()[[0, 1999], 0].tolist() == [1, 2]
    assert isinstance(load(), np.memmap)
    assert len(pickle.dumps(load())) < 1000
    assert pickle.loads(pickle.dumps(load()[998:1002]))[:, 0].tolist() == [1, 1, 2, 2]
    assert len(builds) == 1
    next((tmp_path / "cache").glob("*/x.bin")).write_bytes(b"short")
    assert load().shape == (2000, 4)
    origin.write_text("22")
    load()
    assert len(builds) == 3


def test_an_unwritable_cache_names_the_key(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"data\.cache_dir"):
        cached_arrays(str(tmp_path / "file" / "cache"), "toy", [], list)
