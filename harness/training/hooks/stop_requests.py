"""Records requests to stop training, from signals and users' hooks, without acting on them.

`SaveEvalStopHook` later shares them among the ranks, so that all stop at the same step.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from harness.compat import Session, tf
from harness.host import process


class StopRequests:
    """Records whether a signal or a user's hook has asked this rank to stop.

    `signal` is the signal's number or None, and `by_hook` is a bool. It stops nothing itself:
    `SaveEvalStopHook` reads both, and stops all ranks at the same step.
    """

    def __init__(self) -> None:
        self.signal: int | None = None
        self.by_hook = False

    @contextlib.contextmanager
    def listening(self, numbers: Sequence[int] | None = None) -> Iterator[None]:
        """Within the block, records a signal in `self.signal` instead of ending the process.

        `numbers` are the signals to catch, by default SIGTERM, SIGINT and the others that ask a job
        to save and exit. A second SIGINT raises `KeyboardInterrupt`. Outside the main thread, it
        catches nothing.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._process = os.getpid()
        numbers = process.stop_signals() if numbers is None else numbers
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                if signal.getsignal(number) == self._note:  # A hook may have set its own since.
                    signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:
            # A forked worker of the input pipeline, which its pool ends with SIGTERM.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the checkpoint.
        self.signal = number


class HookWrapper(tf.train.SessionRunHook):
    """The base class of hooks that wrap another `SessionRunHook`, which they store in `_hook`.

    It forwards `begin`, `after_create_session` and `end`. A subclass decides when to forward
    `before_run` and `after_run`.
    """

    _hook: Any

    def begin(self) -> None:
        self._hook.begin()

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._hook.after_create_session(session, coord)

    def end(self, session: Session) -> None:
        self._hook.end(session)


class UserHook(HookWrapper):
    """Wraps a user's `SessionRunHook`, so that its `request_stop` does not stop this rank alone.

    The request is only recorded in `requests`, and all ranks then stop at the same step.
    """

    def __init__(self, hook: Any, requests: StopRequests) -> None:
        self._hook, self._requests = hook, requests

    def before_run(self, run_context: Any) -> Any:
        self._context = tf.train.SessionRunContext(run_context.original_args, run_context.session)
        return self._hook.before_run(self._context)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._hook.after_run(self._context, run_values)
        self._requests.by_hook |= self._context.stop_requested
