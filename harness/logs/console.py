"""The DLLogger backend that keeps a training run's console short."""

import math
import sys
from collections.abc import Callable
from datetime import datetime

from harness.logs import dllogger
from harness.logs.dllogger import Data, Step
from harness.logs.progress import Progress

# The metric definitions in deploy/sagemaker/metrics.json search the console for these keys.
_SHORT_KEYS = ("throughput_train", "imgs_per_sec", "total_loss", "learning_rate")
# The first records all get a line, so that the user sees at once that the job is training.
_FIRST_LINES = 20
_SECONDS_BETWEEN_LINES = 5.0


class QuietBackend(dllogger.StdoutBackend):
    """The default DLLogger backend for the console, which shortens the records of training steps.

    It prints results in full, and omits the record of the run's flags. On a terminal, a step's loss
    and throughput appear beside the progress bar. Elsewhere they get a short line on stdout: the
    first 20 records all do, and then at most one every 5 seconds.

    Args:
        step_label: Formats a record's step for its line, such as "Iteration: 5 ".
    """

    def __init__(self, step_label: Callable[[Step], str]) -> None:
        super().__init__(step_label)
        self._lines = 0
        self._last_line = -math.inf

    def log(self, timestamp: datetime, elapsedtime: float, step: Step, data: Data) -> None:
        if step == "PARAMETER":
            return
        if step == () or "total_loss" not in data:
            return super().log(timestamp, elapsedtime, step, data)
        speed = data.get("throughput_train", data.get("imgs_per_sec"))
        unit = self._metadata.get("throughput_train", {}).get("unit", "images/s")
        status = f"loss {data['total_loss']:.4f}" + (f"  {speed:.1f} {unit}" if speed else "")
        if Progress.show_status(status) and sys.stdout.isatty():
            return
        # The time may also go backwards, when the system's clock is set.
        is_due = abs(elapsedtime - self._last_line) >= _SECONDS_BETWEEN_LINES
        if is_due or self._lines < _FIRST_LINES:
            self._lines, self._last_line = self._lines + 1, elapsedtime
            short = {key: float(f"{data[key]:.6g}") for key in _SHORT_KEYS if key in data}
            attempt = {"attempt": data["attempt"]} if data.get("attempt", 1) > 1 else {}
            super().log(timestamp.replace(microsecond=0), elapsedtime, step, short | attempt)
