"""Writes Mask R-CNN's DLLogger records, with the keys that NVIDIA's scripts used."""

from dataclasses import dataclass
from typing import Any

from harness.logs.clock import Timing
from harness.logs.style import LogStyle, Metrics, Sink, Update

LOSSES = (
    *("L2 loss", "Mask loss", "Total loss", "RPN box loss", "RPN score loss", "RPN total loss"),
    *("FastRCNN class loss", "FastRCNN box loss", "FastRCNN total loss"),
)


@dataclass
class MaskRcnnLog(LogStyle):
    """The `LogStyle` that logs Mask R-CNN's losses, speed and COCO metrics in NVIDIA's format."""

    _last: Update | None = None

    unit = "images"

    def metadata(self) -> dict[str, dict[str, Any]]:
        shared = super().metadata()
        speeds = ("Average_throughput", "avg_inference_throughput")
        rates = {key: {"unit": "images/s"} for key in speeds}
        return {**rates, **dict.fromkeys(LOSSES, shared["total_loss"]), **shared}

    def updated(self, sink: Sink, update: Update) -> None:
        super().updated(sink, update)
        self._last = update

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        if last := self._last:
            speed = {"Average_throughput": timing.throughput} if timing.throughput else {}
            totals = {
                "Total processed steps": last.step,
                "Total_processing_time": timing.all_seconds,
            }
            sink.record((), {**speed, **totals})
            losses = {key: last.values[key] for key in LOSSES}
            sink.record((), {**losses, "Learning rate": last.values["learning_rate"]})

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        sink.record((), {**metrics, "global_step": step})

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        if timing.throughput:
            speed = {"avg_inference_throughput": timing.throughput}
            sink.record((), {**speed, "avg_inference_time": timing.all_seconds})
        self.validated(sink, step, metrics)
