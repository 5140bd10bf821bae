"""The per-epoch lines and TensorBoard tags of the old scripts."""

import collections
from dataclasses import dataclass, field

from harness.logs.clock import Timing
from harness.logs.style import LogStyle, Metrics, Sink, Update


@dataclass
class EpochLog(LogStyle):
    """A log style with a line for each epoch.

    The CIFAR-10 script has its own labels, and gives accuracies in percent.
    """

    network: str
    steps_per_epoch: int
    last_step: int
    # Whether a validation follows each epoch, so that its line must wait.
    validates: bool
    _sums: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))

    unit = "images"

    def updated(self, sink: Sink, update: Update) -> None:
        super().updated(sink, update)
        for name, value in {**update.totals, "seconds": update.lap.seconds}.items():
            self._sums[name] += value
        if update.interval and self.network == "mnist_dropout":
            loss = update.totals["loss"] / update.totals["images"]
            sink.line(f"Step #{update.step}\tLoss: {loss:.6f}")
        if not self.validates:
            self._end_epoch(sink, update.step, {})

    def validated(self, sink: Sink, step: int, metrics: Metrics) -> None:
        super().validated(sink, step, metrics)
        if self.validates:
            self._end_epoch(sink, step, metrics)

    def evaluated(self, sink: Sink, step: int, metrics: Metrics, timing: Timing) -> None:
        super().evaluated(sink, step, metrics, timing)
        accuracy = metrics["accuracy"] * self._full_marks
        sink.line(f"Test loss: {metrics['loss']:.6f}, Test accuracy: {accuracy:.4f}")

    @property
    def _full_marks(self) -> int:
        return 100 if self.network == "cifar10" else 1

    def _end_epoch(self, sink: Sink, step: int, metrics: Metrics) -> None:
        step += sink.step_offset
        if step % self.steps_per_epoch and step != self.last_step:
            return
        sums, epoch = dict(self._sums), -(-step // self.steps_per_epoch)
        self._sums.clear()
        figures = {
            "train_loss": sums["loss"] / sums["images"],
            "train_accuracy": sums["right"] / sums["images"] * self._full_marks,
        }
        if metrics:
            figures["val_loss"] = metrics["loss"]
            figures["val_accuracy"] = metrics["accuracy"] * self._full_marks
        sink.scalars(epoch, figures, "epochs")
        head, labels = (
            f"Epoch {epoch}",
            ("Train Loss", "Train Accuracy", "Test Loss", "Test Accuracy"),
        )
        if self.network == "cifar10":
            head = f"Epoch: {epoch}, Epoch duration: {sums['seconds']:.2f} sec"
            labels = (
                "Training loss",
                "Training accuracy",
                "Validation Loss",
                "Validation Accuracy",
            )
        pairs = zip(labels, figures.values(), strict=False)
        sink.line(", ".join([head, *(f"{label}: {value:.6f}" for label, value in pairs)]))
