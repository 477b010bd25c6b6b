"""InvReg's two hot spots: the head at MS1MV2's size, and the partition step."""

import statistics

import torch

from core import rng
from core.optim import Clock
from core.task import Context
from core.train import init_state, make_train_step
from projects.invreg import configs
from projects.invreg.losses.invariance import Penalty, objective
from projects.invreg.model import FaceModel
from projects.invreg.task import partitions
from tests.benchmarks.baselines import written_out_objective
from tests.benchmarks.measuring import Row, growth_mb, in_new_process, in_turns, ratios

IDENTITIES = 85_742
BATCH = 128
PARTITION_BATCH = 2048


def _head():
    config = configs.defaults()
    key = rng.key(0)
    penalty = Penalty(**config.penalty)
    head = FaceModel(config, IDENTITIES).head
    embeddings = rng.normal(key, (BATCH, config.model.embedding_size)).requires_grad_()
    batch = {"label": rng.randint(key, IDENTITIES, (BATCH,)), "weight": torch.ones(BATCH)}
    extras = {"partitions": rng.normal(key, (3, IDENTITIES, 2)), "active": torch.ones(3, dtype=torch.bool)}
    context = Context(key, key, Clock.at(0, 1), extras, {})

    def loss_and_gradients():
        scores = head(embeddings, batch["label"], batch["weight"])
        loss = objective(penalty, scores, batch, context)["loss"].mean()
        torch.autograd.grad(loss, [embeddings, head.kernel])

    growth = growth_mb(lambda: in_turns(loss_and_gradients, rounds=3))
    x = embeddings.detach()
    kernel = head.kernel.detach()
    cosines = x @ kernel
    by_kernel = torch.zeros_like(kernel)

    def products():
        torch.mm(x, kernel, out=cosines)
        torch.mm(x.T, cosines, out=by_kernel)
        torch.mm(cosines, kernel.T)

    return growth, *in_turns(loss_and_gradients, products, rounds=9)


def head(options):
    growths, ours, floor = zip(*(in_new_process(_head) for _ in range(options.runs)), strict=True)
    ours, floor = ([x for run in runs for x in run] for runs in (ours, floor))
    note = f"{statistics.median(ours):.2f} s; its three products take {statistics.median(floor):.2f}"
    yield Row(
        f"invreg head, {IDENTITIES:,} classes, batch {BATCH}",
        "time / floor",
        ratios(ours, floor),
        1.5,
        note=note,
    )
    yield Row("", "MiB", growths, 600)


def _partition():
    task = partitions.partition_task(configs.defaults(), (IDENTITIES, 2), 3_000_000, PARTITION_BATCH)
    step = make_train_step(task)
    state = init_state(task)
    batch = task.example_batch()
    batch["label"] %= IDENTITIES
    logits = state["params"]["logits"].clone().requires_grad_()
    optimizer = torch.optim.Adam([logits], 0.5)

    def written_out():
        optimizer.zero_grad()
        written_out_objective(
            logits, batch["features"].flatten(0, 1), batch["label"].repeat_interleave(2)
        ).backward()
        optimizer.step()

    return in_turns(written_out, lambda: step(state, batch), rounds=21)


def partition(options):
    theirs, ours = in_new_process(_partition)
    note = f"{1e3 * statistics.median(ours):.0f} ms against {1e3 * statistics.median(theirs):.0f}"
    yield Row(
        f"invreg partition step, batch {PARTITION_BATCH}",
        "speed-up",
        ratios(theirs, ours),
        at_least=6,
        note=note,
    )
