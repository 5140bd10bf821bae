"""The log records of NVIDIA's Mask R-CNN."""

from dataclasses import dataclass, field
from typing import Any

from harness.logs.clock import Timing
from harness.logs.style import LogStyle, Metrics, Sink, Update

LOSSES = (
    *("L2 loss", "Mask loss", "Total loss", "RPN box loss", "RPN score loss", "RPN total loss"),
    *("FastRCNN class loss", "FastRCNN box loss", "FastRCNN total loss"),
)


@dataclass
class MaskRcnnLog(LogStyle):
    """Mask R-CNN's log style."""

    _last: list[Update] = field(default_factory=list)

    unit = "images"

    def metadata(self) -> dict[str, dict[str, Any]]:
        shared = super().metadata()
        speeds = ("Average_throughput", "avg_inference_throughput")
        rates = {key: {"unit": "images/s"} for key in speeds}
        return {**rates, **dict.fromkeys(LOSSES, shared["total_loss"]), **shared}

    def updated(self, sink: Sink, update: Update) -> None:
        super().updated(sink, update)
        self._last = [update]

    def trained(self, sink: Sink, timing: Timing, last_average_loss: float | None) -> None:
        for last in self._last:
            speed = {"Average_throughput": timing.throughput} if timing.throughput else {}
            sink.record(
                (),
                {
                    **speed,
                    "Total processed steps": last.step,
                    "Total_processing_time": timing.all_seconds,
                },
            )
            sink.record(
                (),
                {
                    **{key: last.values[key] for key in LOSSES},
                    "Learning rate": last.values["learning_rate"],
                },
            )

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        sink.record((), {**metrics, "global_step": step})

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        if timing.throughput:
            sink.record(
                (),
                {
                    "avg_inference_throughput": timing.throughput,
                    "avg_inference_time": timing.all_seconds,
                },
            )
        self.validated(sink, step, metrics)
