"""The DLLogger metadata and timing lines of NVIDIA's BERT, which dashboards and scripts parse."""

from typing import Any

import numpy as np

from harness.logs.clock import Timing
from harness.logs.style import LogStyle

_LOSS = {"format": ":.4f", "GOAL": "MINIMIZE", "STAGE": "TRAIN"}
_EVAL_LOSS = {**_LOSS, "STAGE": "VAL"}
_SCORE = {"format": ":.4f", "GOAL": "MAXIMIZE", "STAGE": "VAL"}
_RATE = {"unit": "sequences/s", "format": ":.3f", "GOAL": "MAXIMIZE"}

# NVIDIA's twelve metrics come first, in NVIDIA's order.
_METADATA: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("mlm_loss", "nsp_loss", "avg_loss_step", "total_loss", "loss"), _LOSS),
    "f1": {"unit": None, **_SCORE},
    **dict.fromkeys(("precision", "recall", "mcc"), _SCORE),
    "exact_match": {"unit": None, **_SCORE},
    "throughput_train": {**_RATE, "STAGE": "TRAIN"},
    "throughput_inf": {**_RATE, "STAGE": "VAL"},
    **dict.fromkeys(("masked_lm_accuracy", "next_sentence_accuracy"), _SCORE),
    **dict.fromkeys(("masked_lm_loss", "next_sentence_loss"), _EVAL_LOSS),
    "sentence_order_accuracy": _SCORE,
    "sentence_order_loss": _EVAL_LOSS,
}
_FINE_TUNING = {
    **dict.fromkeys(("eval_accuracy", "eval_f1", "MCC", "matthew_corr", "pearson"), _SCORE),
    **dict.fromkeys(("eval_loss", "MSE"), _EVAL_LOSS),
}


class BertLog(LogStyle):
    """Formats the log of BERT pretraining as NVIDIA's `run_pretraining.py` does."""

    unit = "sequences"

    def metadata(self) -> dict[str, dict[str, Any]]:
        """Returns the DLLogger metadata of each metric, with NVIDIA's metrics first."""
        shared = {key: value for key, value in super().metadata().items() if key not in _METADATA}
        return {**_METADATA, **shared}

    def timing_lines(self, stage: str, timing: Timing) -> list[str]:
        """Returns the log lines with the total time and throughput that `timing` measured.

        `stage` is "Training" or "Inference". The lines start with `INFO:tensorflow:`, because
        NVIDIA's benchmark scripts search for that.
        """
        return [f"INFO:tensorflow:{line}" for line in self._figures(stage, timing)]

    def _figures(self, stage: str, timing: Timing) -> list[str]:
        overall, total = timing.all_examples / timing.all_seconds, f"Total {stage} Time"
        return [
            f"{total} = {timing.all_seconds:.2f} for Sentences = {timing.all_examples}",
            f"{total} W/O Overhead = {timing.seconds:.2f} for Sentences = {timing.examples}",
            f"Throughput Average (sentences/sec) with overhead = {overall:.2f}",
            f"Throughput Average (sentences/sec) = {timing.throughput:.2f}",
        ]


class FineTuningLog(BertLog):
    """Formats the log of BERT fine-tuning, which adds task metrics and latency percentiles."""

    def metadata(self) -> dict[str, dict[str, Any]]:
        return {**super().metadata(), **_FINE_TUNING}

    def _figures(self, stage: str, timing: Timing) -> list[str]:
        lines = super()._figures(stage, timing)
        if timing.latencies:
            times = 1000 * np.array(timing.latencies)
            for level in (50, 90, 95, 99, 100):
                worst = np.percentile(times, level)
                lines.append(f"Latency Confidence Level {level} (ms) = {worst:.2f}")
            lines.append(f"Latency Average (ms) = {times.mean():.2f}")
        return lines
