"""What --mode chooses among. To add a mode, give it a module in this folder and a row in `MODES`."""

from typing import NamedTuple


class Mode(NamedTuple):
    """One thing that a command can do.

    Attributes:
        function: "module:name" in this package, which is imported when it is needed and given the `Job`.
        flags: The flags that only this mode takes.
        applies_weights: Whether it uses trained weights.
        is_distributed: Whether torchrun may start it on several processes.
        replays: Whether it takes a run's steps again.
    """

    function: str
    meaning: str
    flags: tuple[str, ...] = ()
    applies_weights: bool = False
    is_distributed: bool = False
    replays: bool = False


MODES = {
    "train": Mode(
        "train.training:train_and_print",
        "Trains, or resumes what the workdir holds, then evaluates.",
        flags=("extend", "resume_from"),
        is_distributed=True,
    ),
    "eval": Mode(
        "evaluate:evaluate_and_print",
        "Scores the run's weights, or init.weights, and writes eval.json.",
        applies_weights=True,
        is_distributed=True,
    ),
    "predict": Mode(
        "predict:predict_and_print",
        "Prints one JSON object for each file of --input.",
        flags=("input", "embed", "output"),
        applies_weights=True,
        is_distributed=True,
    ),
    "export": Mode("export:export", "Writes model.onnx, and checks it against torch.", applies_weights=True),
    "inspect": Mode("inspect:inspect", "Says what was read of the data, in inspect.html and manifest.csv."),
    "profile": Mode(
        "profile:profile", "Times the train step on random batches, and writes profile.json and trace.json."
    ),
    "sweep": Mode(
        "sweep.sweeping:sweep_and_print",
        "Trains a run for each point of --sweep, and ranks them.",
        flags=("sweep", "vmap", "trials", "sweep_seed", "parallel", "halving", "metrics", "output"),
    ),
    "audit": Mode(
        "audit:audit",
        "Ranks the training examples by loss and gradient norm, in audit.jsonl.",
        applies_weights=True,
    ),
    "replay": Mode(
        "replay.explaining:replay",
        "Takes a step again, and names the examples and the layer at fault, in replay.json.",
        flags=("step",),
        applies_weights=True,
        replays=True,
    ),
    "attribute": Mode(
        "attribute.attributing:attribute",
        "Gives each training example's effect on the validation loss or on --input, in attribution.jsonl.",
        flags=("input", "retrain", "leave_out"),
        applies_weights=True,
        replays=True,
    ),
}
