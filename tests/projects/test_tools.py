"""Per-example gradients, audits, sweeps and reports, on every smoke config."""

import pytest
import torch

from core.errors import UserError
from core.model import materialize
from core.train import gradient_norms, init_state, make_per_example_fn
from tests.helpers import read_json, relative_error
from tests.projects.registry import PROJECTS, SMOKES, smoke_task, smokes
from tests.runs import rows

PRETRAINING = {("vipformer", "smoke"), ("parallelformer", "smoke")}
FIGURES = {
    "classification": ["Confusions on test", "The worst mistakes"],
    "colored_mnist": ["test/top1"],
    "invreg": ["ROC", "Identities in each environment"],
    "simrec": ["Predictions on test"],
    ("vipformer", "smoke"): ["Features of test", "nearest renderings"],
    ("vipformer", "smoke_parts"): ["Mean IoU on test", "The worst shapes"],
    ("parallelformer", "smoke"): ["masked joints"],
}


@pytest.mark.parametrize(("name", "config"), SMOKES)
def test_per_example_gradients_match_a_loop(name, config):
    task = smoke_task(name, config)
    if (name, config) in PRETRAINING:
        with pytest.raises(UserError, match="supervised"):
            make_per_example_fn(task)
        return
    state = init_state(task)
    batch = task.example_batch(size=3)
    chunks = list(make_per_example_fn(task, chunk_size=2)(state, batch))
    assert [len(losses) for losses, _ in chunks] == [2, 1]
    model = materialize(task.model, state)
    params = [dict(model.named_parameters())[name] for name in chunks[0][1]]
    for row in range(3):
        loss = task.example_loss(model, {name: x[row : row + 1] for name, x in batch.items()})[0]
        expected = torch.cat([x.flatten() for x in torch.autograd.grad(loss, params, materialize_grads=True)])
        losses, grads = chunks[row // 2]
        assert relative_error(torch.cat([x[row % 2].flatten() for x in grads.values()]), expected) < 1e-4
        torch.testing.assert_close(
            (losses[row % 2], gradient_norms(grads)[row % 2]), (loss, expected.norm()), rtol=1e-4, atol=0
        )


@pytest.mark.curves
@pytest.mark.parametrize(("name", "config"), smokes("classification"))
def test_a_vmapped_sweep_its_reports_and_an_audit(cli, tmp_path, name, config):
    project = PROJECTS[name]
    flags = (f"--config={config}", "--config.train.epochs=2")
    assert (
        "2 runs were vmapped"
        in cli(project, *flags, "--mode=sweep", "--sweep=seed=0,1", "--vmap=on", "--workdir=.").out
    )
    cli(project, *flags, "--config.seed=1", "--workdir=alone", "--config.train.stop_at_step=3")
    losses = [[row["train/loss"] for row in rows(tmp_path / run)[:3]] for run in ("seed=1", "alone")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert [run["status"] for run in read_json(tmp_path / "sweep.json")["runs"]] == ["finished"] * 2
    assert "seed=1" in (tmp_path / "report.html").read_text()

    expected = FIGURES.get((name, config)) or FIGURES.get(name, FIGURES["classification"])
    if (name, config) in PRETRAINING:
        assert "supervised" in cli(project, "--workdir=seed=0", "--mode=audit", code=2).err
    else:
        cli(project, "--workdir=seed=0", "--mode=audit")
        expected = [*expected, "fit worst"]
    page = (tmp_path / "seed=0/report.html").read_text()
    assert [title for title in expected if title not in page] == []
