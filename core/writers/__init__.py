"""Where a run's metrics go besides metrics.jsonl: TensorBoard, the trackers, and writers of your own."""

from core.writers.writer import RunInfo, Writer

__all__ = ["RunInfo", "Writer"]
