"""Choosing a GPU and its kernels, as far as that can be seen without one."""

import contextlib

import pytest
import torch

from core import rng
from core.distributed.group import communicating
from core.errors import RunError, UserError
from core.launch import torch_settings
from core.launch.modes.train import training
from projects.simrec.model.upsampling import upsample
from tests import toy_project
from tests.core.launch.test_flags import job_of
from tests.projects.registry import PROJECTS, smokes
from tests.runs import rows

TOY = toy_project.PROJECT


def switches():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return lambda *flags: torch_settings.chosen(job_of(TOY, *flags).config.train, torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (True, False)),
        (["--config.train.tf32"], (True, True)),
        (["--config.train.tf32=false"], (False, False)),
    ],
)
def test_tf32(on_a_gpu, flags, expected):
    with on_a_gpu(*flags):
        assert switches() == expected
    assert switches() == (True, False)


def test_deterministic_is_strict_and_names_an_operator_without_such_a_kernel(on_a_gpu):
    with (
        pytest.raises(UserError, match="no deterministic kernel for put_"),
        on_a_gpu("--config.train.deterministic"),
    ):
        assert (
            not torch.is_deterministic_algorithms_warn_only_enabled() and not torch.backends.cudnn.benchmark
        )
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("shape", "factor"), [((2, 3, 5, 7), 2), ((1, 1, 1, 4), 8)])
def test_deterministic_upsampling_is_torchs(on_a_gpu, shape, factor):
    maps = rng.normal(rng.key(0), shape).double().requires_grad_()
    expected = torch.nn.UpsamplingBilinear2d(scale_factor=factor)(maps)
    with on_a_gpu("--config.train.deterministic"):
        found = upsample(maps, factor)
    assert "Upsample" not in found.grad_fn.name()
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sin().sum(), maps)) for x in (found, expected)))


@pytest.mark.parametrize(
    ("flag", "processes", "message"),
    [
        ("cuda:0", 2, "all 2 processes on one GPU"),
        ("cuda", 3, "--nproc-per-node=2"),
        ("", 3, "--nproc-per-node=2"),
    ],
)
def test_each_process_needs_a_gpu_of_its_own(cli, monkeypatch, flag, processes, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert message in cli(TOY, f"--device={flag}", code=2).err


@pytest.mark.parametrize(
    ("error", "start", "kept"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried 2 GiB"), "The device ran out", "Tried 2 GiB"),
        (
            RuntimeError("NCCL error, invalid usage\nLast error:\nDuplicate GPU\nframe #0: c10"),
            "The processes",
            "GPU",
        ),
        (RuntimeError("[pair.cc:534] Connection closed by peer"), "Lost contact", "by peer"),
    ],
)
def test_a_collectives_failure_keeps_its_cause(error, start, kept):
    with pytest.raises(RunError) as caught, communicating():
        raise error
    assert str(caught.value).startswith(start) and str(caught.value).endswith(kept)


@pytest.mark.parametrize(("has_it", "precision"), [(True, "auto"), (True, "float32"), (False, "auto")])
def test_the_log_mentions_a_cpus_bfloat16(cli, monkeypatch, has_it, precision):
    monkeypatch.setattr(training, "cpu_has_bfloat16", lambda: has_it)
    log = cli(TOY, f"--config.train.precision={precision}", "--config.train.stop_at_step=1").err
    assert ("train.precision=bfloat16 is faster" in log) == has_it


@pytest.mark.parametrize(("name", "config"), smokes("classification"))
def test_every_smoke_config_is_vmapped_in_bfloat16(cli, tmp_path, name, config):
    flags = (f"--config={config}", "--config.train.precision=bfloat16", "--config.train.stop_at_step=1")
    swept = cli(PROJECTS[name], *flags, "--mode=sweep", "--sweep=seed=0,1", "--vmap=on", "--workdir=sweep")
    assert "2 runs were vmapped" in swept.out, swept.err
    cli(PROJECTS[name], *flags, "--config.seed=1", "--workdir=alone")
    losses = [rows(tmp_path / run)[0]["train/loss"] for run in ("sweep/seed=1", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
