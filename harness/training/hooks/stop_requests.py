"""Records requests to stop training, from signals and users' hooks, until the ranks next sync."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from harness.compat import Session, tf
from harness.host import process


class StopRequests:
    """Records whether a signal or a user's hook has asked this rank to stop."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.by_hook = False

    @contextlib.contextmanager
    def listening(self, numbers: Sequence[int] | None = None) -> Iterator[None]:
        """Within the block, records a signal in `self.signal` instead of ending the process.

        `numbers` are the signals to catch, by default all stop signals.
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
    """Forwards a session's start and end to `_hook`. Subclasses decide which runs that sees."""

    _hook: Any

    def begin(self) -> None:
        self._hook.begin()

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._hook.after_create_session(session, coord)

    def end(self, session: Session) -> None:
        self._hook.end(session)


class UserHook(HookWrapper):
    """Runs a user's hook, and turns its `request_stop` into a request to all ranks."""

    def __init__(self, hook: Any, requests: StopRequests) -> None:
        self._hook, self._requests = hook, requests

    def before_run(self, run_context: Any) -> Any:
        self._context = tf.train.SessionRunContext(run_context.original_args, run_context.session)
        return self._hook.before_run(self._context)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._hook.after_run(self._context, run_values)
        self._requests.by_hook |= self._context.stop_requested
