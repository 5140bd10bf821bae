"""Writes SSD's DLLogger records, with the keys that NVIDIA's scripts used."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.logs.clock import Timing
from harness.logs.style import LogStyle, Metrics, Sink, Update

PREFIX = "DetectionBoxes_"
_SIZES = (" (small)", " (medium)", " (large)")
# COCO's twelve statistics.
KEYS = (
    *(f"Precision/mAP{part}" for part in ("", "@.50IOU", "@.75IOU", *_SIZES)),
    *(f"Recall/AR@{part}" for part in ("1", "10", "100", *(f"100{size}" for size in _SIZES))),
)


@dataclass
class SsdLog(LogStyle):
    """The `LogStyle` that logs SSD's throughput and COCO metrics after each round of training.

    Args:
        round_steps: The steps in a round. --eval_count splits training into that many rounds.
        eval_events: The name of the subdirectory for the evaluation's TensorBoard events.
    """

    round_steps: int
    eval_events: str
    # The examples and seconds since the current round of training began.
    _timed: Timing = field(default_factory=Timing)

    unit = "images"

    def metadata(self) -> dict[str, dict[str, Any]]:
        return {"train_throughput": {"unit": "images/s"}, **super().metadata()}

    def updated(self, sink: Sink, update: Update) -> None:
        super().updated(sink, update)
        if update.interval:
            rate = update.interval["throughput_train"] / update.lap.examples
            sink.line(f"global_step/sec: {rate:g}")
        if update.lap.is_warm:
            self._timed.examples += update.lap.examples
            self._timed.seconds += update.lap.seconds
        if update.step % self.round_steps == 0:
            self._end_round(sink)

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        self._end_round(sink)
        super().trained(sink, timing, last_average_loss)

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        sink.record((), {**{key: metrics[PREFIX + key] for key in KEYS}, "global_step": step})

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        self._throughput(sink, "throughput_val", "Inference", timing)
        self.validated(sink, step, metrics)

    def _end_round(self, sink: Sink) -> None:
        if self._timed.throughput:
            sink.record((), {"train_throughput": self._timed.throughput})
        self._timed = Timing()


@dataclass
class BenchmarkLog(LogStyle):
    """The `LogStyle` that logs the throughput and latencies of SSD's inference benchmark."""

    percentiles: Sequence[str]
    warm_up_batches: int

    def metadata(self) -> dict[str, dict[str, Any]]:
        latencies = ("eval_avg_latency", *(f"eval_{level}%_latency" for level in self.percentiles))
        return {
            "infer_throughput": {"unit": "images/s"},
            **{key: {"unit": "ms"} for key in latencies},
        }

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        if timing.throughput:
            times = 1000 * np.array(timing.latencies)
            levels = {
                f"eval_{x}%_latency": float(np.percentile(times, float(x)))
                for x in self.percentiles
            }
            means = {"infer_throughput": timing.throughput, "eval_avg_latency": float(times.mean())}
            sink.record((), {**means, **levels})
