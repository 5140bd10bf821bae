"""Horovod's callbacks on one rank, for standalone Keras or for `tf.keras`."""

from typing import Any, Dict


def for_keras(keras: Any) -> Dict[str, Any]:
    """Returns the callbacks' classes by name, as subclasses of this Keras's `Callback`."""
    backend = keras.backend

    class Idle(keras.callbacks.Callback):
        """Stands in for a callback that only talks to other ranks."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__()

    class Schedule(keras.callbacks.Callback):
        """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` to `end_epoch`.

        Early releases of Horovod have no `initial_lr`. They take the optimizer's rate, and use a
        constant multiplier as it is, where later ones raise it to the power of the epochs passed.
        """

        def __init__(
            self,
            initial_lr: Any = None,
            multiplier: Any = None,
            start_epoch: int = 0,
            end_epoch: Any = None,
            staircase: bool = True,
            momentum_correction: bool = True,
            steps_per_epoch: Any = None,
        ) -> None:
            super().__init__()
            if multiplier is None:
                initial_lr, multiplier = None, initial_lr
            self.initial_lr, self.multiplier = initial_lr, multiplier
            if not callable(multiplier) and initial_lr is None:
                self.multiplier, staircase = (lambda epoch: multiplier), True
            elif not callable(multiplier):
                self.multiplier = lambda epoch: multiplier ** (epoch - start_epoch)
            self.start_epoch, self.end_epoch, self.staircase = start_epoch, end_epoch, staircase
            self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
            self._epoch, self._momentum = 0, None

        def on_train_begin(self, logs: Any = None) -> None:
            if self.initial_lr is None:
                self.initial_lr = backend.get_value(self.model.optimizer.lr)
            if not (self.staircase or self.steps_per_epoch):
                self.steps_per_epoch = _steps_per_epoch(self.params)

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self._epoch = epoch

        def on_batch_begin(self, batch: int, logs: Any = None) -> None:
            has_ended = self.end_epoch is not None and self._epoch >= self.end_epoch
            if self._epoch < self.start_epoch or has_ended or (self.staircase and batch):
                return
            epoch = self._epoch if self.staircase else self._epoch + batch / self.steps_per_epoch
            optimizer = self.model.optimizer
            old, new = backend.get_value(optimizer.lr), self.initial_lr * self.multiplier(epoch)
            backend.set_value(optimizer.lr, new)
            if self.momentum_correction and hasattr(optimizer, "momentum"):
                self._momentum = backend.get_value(optimizer.momentum)
                backend.set_value(optimizer.momentum, self._momentum * new / old)

        def on_batch_end(self, batch: int, logs: Any = None) -> None:
            if self._momentum:
                backend.set_value(self.model.optimizer.momentum, self._momentum)
                self._momentum = None

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            if logs is not None:
                logs["lr"] = backend.get_value(self.model.optimizer.lr)

    class Warmup(Schedule):
        """Starts from `initial_lr` divided by the number of ranks, so on one it holds that rate."""

        def __init__(
            self,
            initial_lr: Any = None,
            warmup_epochs: float = 5,
            momentum_correction: bool = True,
            steps_per_epoch: Any = None,
            verbose: int = 0,
        ) -> None:
            super().__init__(
                initial_lr, lambda _: 1.0, 0, warmup_epochs, False, momentum_correction, 1
            )

    class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
        """Saves the best model, once the script has set its `filepath`."""

        def __init__(self, monitor: str = "val_loss", verbose: int = 0, **options: Any) -> None:
            super().__init__("", monitor, verbose, save_best_only=True, **options)

    return {
        "BestModelCheckpoint": BestModelCheckpoint,
        "BroadcastGlobalVariablesCallback": Idle,
        "LearningRateScheduleCallback": Schedule,
        "LearningRateWarmupCallback": Warmup,
        "MetricAverageCallback": Idle,
    }


def _steps_per_epoch(params: Any) -> Any:
    if params.get("steps"):
        return params["steps"]
    if params.get("samples") and params.get("batch_size"):
        return params["samples"] // params["batch_size"]
    raise ValueError("Keras does not know the length of an epoch. Pass steps_per_epoch.")
