import pytest
import torch
import torch.distributed as dist

from core import distributed
from core.distributed import buckets
from core.inference import Runner
from core.testing import assert_identical
from core.train import evaluate, fit, init_state, make_gradient_fn, make_train_step
from tests.helpers import ToyNet, double, relative_error, toy_data, toy_loss, toy_task, vector
from tests.processes import results


def differentiate_collectives():
    rank = distributed.rank()
    x = torch.tensor([1.0 + rank], requires_grad=True)
    gathered = distributed.all_gather(x)
    summed = distributed.all_reduce(x)
    by_gather = torch.autograd.grad((rank + 1) * (gathered**2).sum(), x)[0]
    by_reduce = torch.func.grad(lambda x: (rank + 1) * distributed.all_reduce(x).sum() ** 2)(x.detach())
    return gathered.tolist(), summed.item(), by_gather.item(), by_reduce.item()


def test_the_backward_pass_of_a_collective_sums_over_ranks():
    # The ranks' objectives add up to 6·Σx² and 6·(Σx)².
    assert results(3, differentiate_collectives) == [([1, 2, 3], 6, 12 * x, 72) for x in (1, 2, 3)]


def order_of_events():
    events = []
    all_reduce = dist.all_reduce

    def noting(tensor, *args, async_op=False):
        events.extend(["bucket"] * async_op)
        return all_reduce(tensor, *args, async_op=async_op)

    def loss(model, batch, context):
        hidden = model.stem(batch["x"])
        hidden.register_hook(lambda _: events.append("backward reaches the stem"))
        return toy_task().loss(lambda _: model.head(model.blocks(hidden)), batch, context)

    dist.all_reduce = noting
    buckets.BUCKET_BYTES = 100
    task = toy_task(loss=loss)
    make_gradient_fn(task)(init_state(task), [task.example_batch()] * 3)
    return events


def test_buckets_leave_during_the_last_backward_pass_only():
    stem = ["backward reaches the stem"]
    # The head and each of two blocks fill a bucket; the stem fills the last.
    assert results(2, order_of_events) == [stem * 2 + ["bucket"] * 3 + stem + ["bucket"]] * 2


class OneRankOnly(ToyNet):
    def __init__(self):
        super().__init__(norm=True)
        self.extra = torch.nn.Linear(3, 3)

    def forward(self, x):
        logits = super().forward(x)
        return self.extra(logits) if distributed.rank() == 0 else logits


def with_a_layer_on_one_rank(bucket_bytes):
    buckets.BUCKET_BYTES = bucket_bytes
    task = toy_task(model=OneRankOnly, sync_bn=True)
    return make_train_step(task)(double(init_state(task)), task.example_batch(distributed.rank()))[0]


def test_buckets_keep_their_order_among_batch_norms_collectives():
    assert_identical(
        results(2, with_a_layer_on_one_rank, 10)[1], results(2, with_a_layer_on_one_rank, 10**6)[0]
    )


def reading_by_pointer(precision):
    """From the second step it asks for the weights' addresses, as Inductor and cuDNN's autotuner do."""

    def loss(model, batch, context):
        if context.clock.step > 0:
            for param in model.parameters():
                param.data_ptr()
        return toy_loss(model, batch, context)

    task = toy_task(loss=loss, precision=precision)
    state = init_state(task)
    gradients = make_gradient_fn(task)
    return [
        list(gradients(state | {"step": torch.tensor(step)}, [task.example_batch()]).written)
        for step in (0, 1)
    ]


def test_a_read_is_not_taken_for_a_write():
    assert results(2, reading_by_pointer, "bfloat16") == [[[], []]] * 2


def with_inductor(compiled):
    task = toy_task(compile=compiled)
    state = init_state(task)
    step = make_train_step(task)
    for size in (4, 1):
        state, _ = step(state, task.example_batch(distributed.rank(), size))
    return state["params"]


@pytest.mark.thorough
def test_inductors_kernels_on_two_processes():
    torch.testing.assert_close(*(results(2, with_inductor, compiled)[0] for compiled in (True, False)))


def train_toy(changes):
    task = toy_task(norm=True, drop_path=0.3, accumulate=2, **changes)
    return fit(task, double(init_state(task)), toy_data(), eval_every=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_whole_run_matches_one_process(recompute):
    expected = train_toy({})
    for state in results(3, train_toy, {"sync_bn": True, "recompute": recompute}):
        for part in ("params", "buffers"):
            assert relative_error(vector(state[part]), vector(expected[part])) < 1e-8


def test_without_sync_bn_the_ranks_still_hold_one_state():
    assert_identical(*results(2, train_toy, {"dropout": 0.2}))


def one_step(compiled):
    task = toy_task(norm=True, sync_bn=True, compile=compiled)
    step = make_train_step(task, backend="aot_eager")
    return step(double(init_state(task)), task.example_batch(seed=distributed.rank()))[0]["params"]


@pytest.mark.thorough
def test_a_compiled_step_communicates_too():
    compiled, plain = (results(2, one_step, compiled)[0] for compiled in (True, False))
    assert relative_error(vector(compiled), vector(plain)) < 1e-8


def score(examples):
    task = toy_task()
    data = toy_data(test=examples)
    runner = Runner(task.model, init_state(task), batch_size=4)
    collected = runner.collect(lambda model, batch: {"index": batch["index"]}, data.splits["test"])
    return evaluate(task, runner, data, ["test"]), collected["index"].tolist()


def scores():
    return {examples: score(examples) for examples in (1, 2, 13)}


def test_evaluation_counts_each_example_once():
    expected = scores()
    for found in results(3, scores):
        for examples, (metrics, indices) in found.items():
            assert metrics == pytest.approx(expected[examples][0], rel=1e-6)
            assert metrics["test/count"] == examples
            assert indices == list(range(examples))
