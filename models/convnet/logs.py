"""Writes the per-epoch console lines and TensorBoard scalars of the SageMaker scripts."""

import collections
from dataclasses import dataclass, field

from harness.logs.clock import Timing
from harness.logs.style import LogStyle, Metrics, Sink, Update


@dataclass
class EpochLog(LogStyle):
    """Prints the loss and accuracy after each epoch, and writes them to TensorBoard.

    The training loop calls its methods, as for any `LogStyle`. If `network` is "cifar10", it uses
    that original script's wording, and reports accuracy in percent.
    """

    network: str
    steps_per_epoch: int
    last_step: int
    # Whether each epoch ends with a validation. If so, the epoch's line is printed after it.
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
        accuracy = metrics["accuracy"] * self._accuracy_scale
        sink.line(f"Test loss: {metrics['loss']:.6f}, Test accuracy: {accuracy:.4f}")

    @property
    def _accuracy_scale(self) -> int:
        return 100 if self.network == "cifar10" else 1

    def _end_epoch(self, sink: Sink, step: int, metrics: Metrics) -> None:
        step += sink.step_offset
        if step % self.steps_per_epoch and step != self.last_step:
            return
        sums, epoch = dict(self._sums), -(-step // self.steps_per_epoch)
        self._sums.clear()
        figures = {
            "train_loss": sums["loss"] / sums["images"],
            "train_accuracy": sums["right"] / sums["images"] * self._accuracy_scale,
        }
        if metrics:
            figures["val_loss"] = metrics["loss"]
            figures["val_accuracy"] = metrics["accuracy"] * self._accuracy_scale
        sink.scalars(epoch, figures, "epochs")
        head = f"Epoch {epoch}"
        labels = ("Train Loss", "Train Accuracy", "Test Loss", "Test Accuracy")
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
