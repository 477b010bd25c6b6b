"""Steps on a GPU beside a module loop's: timed on a real one, and counted on the stand-in."""

import functools
import statistics
import subprocess
import sys

from tests import stand_in

# Two examples a batch and small inputs, so that the state makes up most of the bytes.
COUNTED = {
    "cifar10_resnet20": ("classification",),
    "cifar10_vgg16": ("classification",),
    "imagenet_resnet50": ("classification", "data.image_size=64"),
    "ms1mv2_r50": ("invreg", "data.image_size=32"),
    "ntu60_finetune": ("parallelformer", "data.frames=8"),
}
# Each published recipe, at its batch size on one device.
TIMED = [
    ("classification", "cifar10_resnet56", 128),
    ("classification", "imagenet_resnet50", 64),
    ("invreg", "ms1mv2_r50", 64),
    ("vipformer", "shapenet", 32),
    ("parallelformer", "ntu60_pretrain", 8),
    ("simrec", "refcoco_simrec", 16),
]


def _task(project, config, settings, spec=None):
    from tests.benchmarks.measuring import resolve

    job = resolve(project, [f"--config={config}", *(f"--config.{setting}" for setting in settings)])
    return job.project.build(job.config, spec)


def _ours(task, *, from_loader=True):
    import torch

    from core import host_copies
    from core.train import init_state, make_train_step

    device = torch.device("cuda", 0)
    send = host_copies.send if from_loader else torch.Tensor.to
    batch = {name: send(x, device) for name, x in task.example_batch().items()}
    state = init_state(task, device=device)
    step = make_train_step(task, donate=True)

    def advance():
        nonlocal state
        state, _ = step(state, batch)

    return advance


def _modules(task):
    from tests.benchmarks.baselines import ModuleTrainer

    trainer = ModuleTrainer(task, device="cuda:0")
    batch = {name: x.to("cuda:0") for name, x in task.example_batch().items()}
    return functools.partial(trainer.update, *trainer.prepare(batch))


def _count():
    import fake_cuda

    from tests.benchmarks.measuring import Row

    def cost(step):
        step()
        fake_cuda.OPERATORS.clear()
        fake_cuda.PEAK[0] = 0
        step()
        return fake_cuda.OPERATORS.total(), fake_cuda.PEAK[0]

    for config, (project, *settings) in COUNTED.items():
        spec = {"identities": 100} if project == "invreg" else None
        task = _task(project, config, ["train.batch_size=2", *settings], spec)
        ours, our_bytes = cost(_ours(task))
        theirs, their_bytes = cost(_modules(task))
        by_hand = cost(_ours(task, from_loader=False))[0]
        note = f"{ours} against {theirs}"
        print(Row(f"`{config}` on the stand-in GPU", "operators / module's", [ours / theirs], 1.4, note=note))
        print(Row("", "the same, for a batch that no loader made", [by_hand / theirs], 1.4))
        print(Row("", "peak bytes / module's", [our_bytes / their_bytes], 1.15), flush=True)


def launches(options):
    if not (stand_in.TOOLS / "fake_cuda.py").exists():
        print(f"Left out the GPU's operators: there is no stand-in in {stand_in.TOOLS}.", file=sys.stderr)
        return []
    return subprocess.check_output([sys.executable, "-m", __name__, "count"], text=True).splitlines()


def _time():
    import torch

    from tests.benchmarks.measuring import Row, in_turns, ratios

    def ten(step):
        for _ in range(10):
            step()
        torch.cuda.synchronize()

    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(0))
    print("| Case | Figure | Median (range) | Target | Detail |\n|---|---|---|---|---|")
    for project, config, size in TIMED:
        task = _task(project, config, [f"train.batch_size={size}"])
        ours, theirs = in_turns(*(functools.partial(ten, make(task)) for make in (_ours, _modules)), rounds=3)
        note = f"{100 * statistics.median(ours):.1f} ms against {100 * statistics.median(theirs):.1f}"
        print(
            Row(f"`{config}`, batch {size}", "time / module's", ratios(ours, theirs), note=note), flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["count"]:
        with stand_in.installed():  # Before torch, which is why this module imports that late.
            _count()
    else:
        _time()
