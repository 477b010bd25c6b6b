"""MLflow. Its store keeps a value for each time that it is sent, so what it has is not sent again."""

import fcntl
import os
import posixpath
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from core.writers import media
from core.writers.writer import Row, RunInfo

# The limits of mlflow.utils.validation.
_NAME_LENGTH = 250
_VALUE_LENGTH = 6000
_ID_TAG = "purestep.id"


def allowed_name(name: str) -> str:
    """The name itself if MLflow takes it, and otherwise a near one with a hash that keeps it distinct."""
    plain = re.sub(r"[^/\w.\- ]", "_", name)
    if posixpath.normpath(plain) != plain or plain.startswith((".", "/")):
        plain = re.sub(r"[./]", "_", plain)
    if plain == name and len(name) <= _NAME_LENGTH:
        return name
    return f"{plain[: _NAME_LENGTH - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}"


class MlflowWriter:
    """The address and the experiment come from the client's own environment variables."""

    def __init__(self, run: RunInfo) -> None:
        import mlflow

        # A sweep's runs start together, and must not each create the store, the experiment and the parent.
        with ((run.sweep or run.workdir) / "trackers" / ".mlflow.opening").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            self._client = mlflow.MlflowClient()
            self._experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._find_experiment(run.project)
            tags = {}
            if run.sweep:
                tags["mlflow.parentRunId"] = self._find_run(run.sweep_id, run.sweep.name, {}).info.run_id
                self._client.set_terminated(tags["mlflow.parentRunId"])
            found = self._find_run(run.id, run.name, tags)
        self._id = found.info.run_id
        self._params = found.data.params
        self._status = "KILLED"
        self._client.update_run(self._id, status="RUNNING")
        self._latest = {
            name: max(metric.step for metric in self._client.get_metric_history(self._id, name))
            for name in found.data.metrics
        }
        self._workdir = run.workdir
        # Files are sent before their row's metrics, so those of any earlier step are there already.
        self._first_unsent_step = max(self._latest.values(), default=0)
        self._sent: set[Path] = set()

    def _find_experiment(self, project: str) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", project)
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _find_run(self, own_id: str, name: str, tags: Mapping[str, str]) -> Any:
        found = self._client.search_runs([self._experiment], f"tags.`{_ID_TAG}` = '{own_id}'")
        if found:
            return found[0]
        return self._client.create_run(self._experiment, tags={_ID_TAG: own_id, **tags}, run_name=name[:250])

    def config(self, values: Mapping[str, Any]) -> None:
        from mlflow.entities import Param, RunTag

        texts = {allowed_name(key): str(value)[:_VALUE_LENGTH] for key, value in values.items()}
        params = [Param(key, text) for key, text in texts.items() if key not in self._params]
        # A parameter can never change, so the value that a run has resumed with becomes a tag.
        changed = {key: text for key, text in texts.items() if self._params.get(key, text) != text}
        tags = [RunTag(allowed_name(f"resumed.{key}"), text) for key, text in changed.items()]
        self._client.log_batch(self._id, params=params, tags=tags)

    def rows(self, rows: Sequence[Row]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for step, seconds, values in rows:
            files = media.files_of(self._workdir, step) if step >= self._first_unsent_step else {}
            for name, file in files.items():
                if file not in self._sent:
                    folder = f"media/step-{step:09d}/{posixpath.dirname(name)}"
                    self._client.log_artifact(self._id, str(file), folder)
                    self._sent.add(file)
            for name, value in values.items():
                key = allowed_name(name)
                if step > self._latest.get(key, -1):
                    self._latest[key] = step
                    metrics.append(Metric(key, float(value), round(1000 * seconds), step))
        if metrics:
            self._client.log_batch(self._id, metrics=metrics)  # It splits what one request cannot hold.

    def images(self, step: int, files: Mapping[str, Path]) -> None:
        for file in files.values():
            self._client.log_artifact(self._id, str(file), "images")

    def summary(self, values: Mapping[str, Any]) -> None:
        # Under names of their own, since they may be of an earlier step's weights.
        results = {f"final/{name}": x for name, x in values.items() if name not in ("step", "finished")}
        self.rows([Row(values["step"], time.time(), results)])
        self._status = "FINISHED" if values["finished"] else "KILLED"

    def close(self) -> None:
        self._client.set_terminated(self._id, self._status)
