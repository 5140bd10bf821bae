"""A DLLogger backend that reports to MLflow."""

import json
import numbers
import queue
import re
import threading
import time
from typing import Any

from harness.errors import InputError, Stopped, first_line
from harness.logs.dllogger import Data
from harness.logs.options import LogOptions
from harness.logs.tracker import TrackerBackend

_IDENTITY_TAG = "harness.run"
# MLflow's limits: the entries of one request, and the characters of a parameter.
_BATCH, _MAX_VALUE = 100, 6000
_CLOSING_SECONDS = 60


class MlflowBackend(TrackerBackend):
    """Sends DLLogger records to an MLflow run, from a thread, so that no step waits for them.

    Creating it starts the MLflow run, or reopens it for a resumed job.

    Args:
        options: Gives the experiment's name, and the output directory, which identifies the job.
        parameters: The job's flags and settings, which become the run's parameters.
    """

    title = "MLflow"

    def __init__(self, options: LogOptions, parameters: Data) -> None:
        super().__init__(options, parameters)
        try:
            import mlflow

            self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
            self._run = self._open_run(str(options.mlflow_experiment), parameters)
        except Exception as error:  # The client raises many kinds.
            raise InputError(
                f"--mlflow_experiment: MLflow cannot start a run: {first_line(error)}. Check "
                "MLFLOW_TRACKING_URI and your credentials."
            ) from None
        self._step: int = parameters["start_step"]
        # Holds metrics, and at the end the run's final status.
        self._pending: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_pending, daemon=True)
        self._sender.start()

    def _open_run(self, experiment_name: str, parameters: Data) -> str:
        client, entities = self._client, self._entities
        found = client.get_experiment_by_name(experiment_name)
        experiment = found.experiment_id if found else client.create_experiment(experiment_name)
        query = f"tags.`{_IDENTITY_TAG}` = '{self._identity}'"
        if self._identity and (earlier := client.search_runs([experiment], query, max_results=1)):
            run = earlier[0]
            client.update_run(run.info.run_id, "RUNNING")
        else:
            tags = {_IDENTITY_TAG: self._identity} if self._identity else {}
            run = client.create_run(experiment, tags=tags, run_name=self._name)
        for name, text in ((_key(name), _text(value)) for name, value in parameters.items()):
            # A parameter can never change, so what a resumed run changes becomes a tag.
            if run.data.params.get(name, text) != text or name in run.data.tags:
                client.set_tag(run.info.run_id, name, text)
        new = [
            entities.Param(_key(name), _text(value))
            for name, value in parameters.items()
            if _key(name) not in run.data.params
        ]
        for start in range(0, len(new), _BATCH):
            client.log_batch(run.info.run_id, params=new[start : start + _BATCH])
        return str(run.info.run_id)

    def _send(self, step: int | None, data: Data) -> None:
        self._step, now = self._step if step is None else step, int(time.time() * 1000)
        for name, value in data.items():
            if isinstance(value, numbers.Real):
                self._pending.put(self._entities.Metric(_key(name), float(value), now, self._step))

    def _finish(self, error: BaseException | None) -> None:
        is_stopped = isinstance(error, Stopped | KeyboardInterrupt)
        self._pending.put("KILLED" if is_stopped else "FAILED" if error else "FINISHED")
        self._sender.join(_CLOSING_SECONDS)
        if self._sender.is_alive():
            raise TimeoutError(
                "the MLflow server had not confirmed the job's last metrics and final status "
                f"{_CLOSING_SECONDS} s after the job ended; check the server at MLFLOW_TRACKING_URI"
            )

    def _send_pending(self) -> None:
        with self._surviving():
            status = None
            while status is None:
                batch = [self._pending.get()]
                while len(batch) < _BATCH and not self._pending.empty():
                    batch.append(self._pending.get())
                status = batch.pop() if isinstance(batch[-1], str) else None
                self._client.log_batch(self._run, metrics=batch)
            self._client.set_terminated(self._run, status)


def _key(name: str) -> str:
    """Returns `name` with an underscore for each character that MLflow refuses, such as @ or (."""
    return re.sub(r"[^\w./ -]", "_", name)


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_VALUE]
