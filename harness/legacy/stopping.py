"""Makes each of a script's Estimators save a checkpoint when a signal stops its training."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from harness.compat import Session, tf
from harness.host import process
from harness.legacy.hooks import horovod_of_graph
from harness.legacy.tf1 import sessions
from harness.patching import Patch, When
from harness.training.hooks.stop_requests import StopRequests

# The chief's time, after a signal, to finish its step and read the variables from their servers.
_SECONDS_FOR_SERVERS = 60
# The all-reduce of stop requests takes a millisecond or two, so short steps do not each run it.
_SECONDS_BETWEEN_CHECKS, _MAX_STEPS_BETWEEN_CHECKS = 0.25, 64

_TRAIN = Patch(
    When.SCRIPT,
    f"{sessions.ESTIMATOR}.train",
    "Restores the signal handlers when training ends, and exits if a stop signal came after the "
    "last step. `--nocheckpoint_on_sigterm` leaves this out.",
)
_SIGNAL_HOOK = Patch(
    When.SCRIPT,
    sessions.CALL_MODEL_FN,
    "Adds a hook that saves a checkpoint and ends the script after a stop signal. "
    "`--nocheckpoint_on_sigterm` leaves this out.",
)


class _Interrupted(KeyboardInterrupt, SystemExit):
    """Ends the script quietly after Ctrl-C, unless the script catches KeyboardInterrupt."""


def add_to_estimators() -> None:
    """Patches `Estimator.train` to save a checkpoint and exit on a stop signal, such as SIGTERM.

    A signal that the script handles or ignores itself is left alone.
    """
    requests, listeners = StopRequests(), list[contextlib.ExitStack]()

    def train(original_train: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            with contextlib.ExitStack() as stack:
                listeners.append(stack)
                result = original_train(*arguments, **keywords)
        finally:
            listeners.remove(stack)
            number, requests.signal = requests.signal, None
        if number:  # It came after the last step, which the Estimator has saved.
            _exit(number)
        return result

    def add_hook(owner: Any, inputs: Any, spec: Any) -> Any:
        if not (listeners and _can_save_alone(owner.config)):
            return spec
        hook = _SignalHook(requests, listeners[-1], spec.scaffold, owner.config)
        return spec._replace(training_hooks=[*spec.training_hooks, hook])

    _TRAIN.wrap(train)
    sessions.change_training_specs(_SIGNAL_HOOK, add_hook)


def _can_save_alone(config: Any) -> bool:
    """Returns whether the task with this `RunConfig` can save a checkpoint without other tasks.

    In a TF_CONFIG cluster only the chief saves. Under a distribution strategy across hosts even the
    chief cannot save alone, because it needs the workers for that.
    """
    return bool(config.is_chief) and not (config.train_distribute and config.cluster_spec)


def _is_handled(number: int) -> bool:
    """Returns whether the script has its own handler for the signal `number`, or ignores it."""
    if signal.getsignal(number) not in (signal.SIG_DFL, signal.default_int_handler):
        return True
    if number not in (signal.SIGUSR1, signal.SIGUSR2) or sys.platform != "linux":
        return False
    # Only the kernel knows of a handler that `faulthandler.register` has installed.
    caught = Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0]
    return bool(int(caught, 16) >> (number - 1) & 1)


@contextlib.contextmanager
def _ending_if_stuck(numbers: Collection[int]) -> Iterator[None]:
    """Exits the process if the block has not ended 60 seconds after one of the signals `numbers`.

    If the parameter servers were stopped too, `session.run` would wait for them forever. No Python
    signal handler runs meanwhile, so a thread learns of the signal through a pipe.
    """
    has_ended, (reading, writing) = threading.Event(), os.pipe()

    def watch() -> None:
        with open(reading, "rb", buffering=0) as pipe:
            while received := pipe.read(1):
                if received[0] in numbers and not has_ended.wait(_SECONDS_FOR_SERVERS):
                    print(
                        f"error: the chief has not saved within {_SECONDS_FOR_SERVERS} s of the "
                        "stop signal, probably because its parameter servers do not answer. The "
                        "next launch resumes from the last checkpoint. Next time, stop the chief "
                        "before its parameter servers, so that it can save.",
                        file=sys.stderr,
                    )
                    os._exit(128 + received[0])

    threading.Thread(target=watch, daemon=True).start()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing)
    try:
        yield
    finally:
        has_ended.set()
        signal.set_wakeup_fd(previous)
        os.close(writing)


class _SignalHook(tf.train.SessionRunHook):
    """Saves a checkpoint and raises `SystemExit` after a stop signal, such as SIGTERM.

    Horovod's ranks all-reduce their signals between steps, so that all stop after the same step.

    Args:
        requests: Installs the signal handlers, and holds the signal that has arrived.
        cleanup: An `ExitStack` that closes when `Estimator.train` ends, and restores the handlers.
        scaffold: The `EstimatorSpec`'s Scaffold, whose Saver is used if it has one.
        config: The Estimator's `RunConfig`.
    """

    def __init__(
        self, requests: StopRequests, cleanup: contextlib.ExitStack, scaffold: Any, config: Any
    ) -> None:
        self._requests, self._cleanup = requests, cleanup
        self._scaffold, self._config = scaffold, config

    def begin(self) -> None:
        self._hvd, self._step = horovod_of_graph(), tf.train.get_global_step()
        if self._hvd:
            with tf.device("/cpu:0"):
                self._request = tf.placeholder_with_default([0, 0], [2], name="harness_signal")
                # Unlike an all-gather, this goes on when a rank has left through `hvd.join`.
                self._result = self._hvd.mpi_ops._allreduce(self._request, op=self._hvd.Max)
        self._steps_to_check = self._steps_between_checks = 1
        self._checked_at = time.monotonic()

    def after_create_session(self, session: Session, coord: Any) -> None:
        # Until now there was nothing to save, and a signal simply ended the script.
        unhandled = [number for number in process.stop_signals() if not _is_handled(number)]
        self._cleanup.enter_context(self._requests.listening(unhandled))
        if self._config.num_ps_replicas and threading.current_thread() is threading.main_thread():
            self._cleanup.enter_context(_ending_if_stuck(unhandled))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._steps_to_check -= 1
        if self._steps_to_check == 0 and (number := self._check_ranks(run_context.session)):
            self._leave(run_context.session, number)

    def _check_ranks(self, session: Session) -> int:
        """Returns the number of a stop signal that any rank has received, or 0 if there is none.

        Under Horovod it runs an all-reduce, so every rank must call it. It also sets the number of
        steps until the next check, alike on all ranks.
        """
        number, steps = self._requests.signal or 0, 1
        if self._hvd:
            step_seconds = (time.monotonic() - self._checked_at) / self._steps_between_checks
            steps = min(int(_SECONDS_BETWEEN_CHECKS / step_seconds), _MAX_STEPS_BETWEEN_CHECKS)
            # The maximum of the negated counts is that of the slowest rank.
            number, negated = session.run(self._result, {self._request: [number, -steps]})
            steps, self._checked_at = max(1, -negated), time.monotonic()
        self._steps_to_check = self._steps_between_checks = steps
        return int(number)

    def _leave(self, session: Session, number: int) -> NoReturn:
        """Saves a checkpoint on rank 0, and raises `SystemExit` with 128 + the signal's `number`.

        Every rank must call it, and waits for the save. If training merely stopped, the script
        would go on as if it were complete.
        """
        if not self._hvd or self._hvd.rank() == 0:
            saver = self._scaffold.saver or session.graph.get_collection(tf.GraphKeys.SAVERS)[0]
            prefix = os.path.join(self._config.model_dir, "model.ckpt")
            saved = saver.save(session, prefix, global_step=self._step)
            with contextlib.suppress(OSError):  # The launcher may be gone, with its pipe.
                print(f"{signal.Signals(number).name}: saved {saved}", file=sys.stderr, flush=True)
        # A launcher kills the other ranks once one has left, so none leaves before the save.
        self._check_ranks(session)
        _exit(number)


def _exit(number: int) -> NoReturn:
    error = _Interrupted() if number == signal.SIGINT else SystemExit()
    error.code = 128 + number
    raise error
