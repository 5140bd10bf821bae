"""Writes ResNet's DLLogger records, with the keys that NVIDIA's scripts used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.logs.clock import Timing
from harness.logs.dllogger import Step
from harness.logs.style import Lap, LogStyle, Metrics, Sink, Update

_PERCENTILES = (90, 95, 99)
_ACCURACIES = ("top1_accuracy", "top5_accuracy")


@dataclass
class ResNetLog(LogStyle):
    """The `LogStyle` that logs ResNet's losses, accuracy and speed in NVIDIA's format."""

    benchmark: bool
    every: int
    steps_per_epoch: int
    warm_up_updates: int = 0
    warm_up_batches: int = 0

    unit = "images"

    def metadata(self) -> dict[str, dict[str, Any]]:
        latencies = ("avg", *(f"p{percentile}" for percentile in _PERCENTILES))
        return {
            **{f"{stage}_throughput": {"unit": "images/s"} for stage in ("train", "eval")},
            **{f"eval_latency_{name}": {"unit": "ms"} for name in latencies},
            **{name: {"unit": None} for name in _ACCURACIES},
        }

    def step_label(self, step: Step) -> str:
        return str(step)

    def opened(self, sink: Sink, parameters: Mapping[str, Any]) -> None:
        sink.record("PARAMETER", parameters)
        for key, metadata in self.metadata().items():
            sink.describe(key, metadata)
        if parameters["init_checkpoint"] and not parameters["start_step"]:
            sink.record((), {"Restoring variables from checkpoint": parameters["init_checkpoint"]})
        if parameters["quantize"]:
            # Dashboards match NVIDIA's spelling.
            mode = "SYMMETRIC" if parameters["symmetric"] else "ASSYMETRIC"
            sink.record((), {"QUANTIZATION AWARE TRAINING ENABLED": True})
            sink.record((), {"MODE": f"USING {mode} MODE"})

    def updated(self, sink: Sink, update: Update) -> None:
        if self.benchmark:
            self._timed(sink, update.lap)
            return
        epoch, within = divmod(update.step + sink.step_offset - 1, self.steps_per_epoch)
        if update.interval and update.step % self.every == 0:
            rate = {"imgs_per_sec": update.interval["throughput_train"]}
            ours = {k: x for k, x in update.interval.items() if k in ("loss_scaler", "input_wait")}
            sink.record((epoch, update.step), {**rate, **update.values, **ours, **sink.attempt})
        if within == self.steps_per_epoch - 1:
            sink.record((epoch,), {**update.values, **sink.attempt})

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        if timing.throughput is not None:
            sink.record((), {"train_throughput": timing.throughput})

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        data = {name: metrics[name] for name in _ACCURACIES}
        epoch = (step + sink.step_offset - 1) // self.steps_per_epoch
        sink.record((epoch, step), {**data, "eval_loss": metrics["loss"], **sink.attempt})

    def evaluated_batch(self, sink: Sink, lap: Lap) -> None:
        self._timed(sink, lap)

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        data = {name: metrics[name] for name in _ACCURACIES}
        if timing.throughput is not None:
            milliseconds = 1000 * np.array(timing.latencies)
            data["eval_throughput"] = timing.throughput
            data["eval_latency_avg"] = float(milliseconds.mean())
            for percentile in _PERCENTILES:
                data[f"eval_latency_p{percentile}"] = float(np.percentile(milliseconds, percentile))
        sink.record((), data)
        # NVIDIA's scripts take the result from the line before the last.
        sink.line("Model evaluation finished")

    def _timed(self, sink: Sink, lap: Lap) -> None:
        if lap.is_warm and lap.number % self.every == 0:
            sink.record((0, lap.number), {"total_ips": lap.examples / lap.seconds})
