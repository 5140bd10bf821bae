"""Runs one of our training programs as a contestant.

python -m benchmarks.contestants.paced_harness [--pin FIRST] PROGRAM FLAGS...

With --pin, rank N runs only on the usable core with the index FIRST + N.
"""

import os
import sys
from typing import Any

from benchmarks.peers import turns
from harness import api
from harness.host import launchers, process
from harness.logs.style import LogStyle


def pin_to_core(first: int) -> None:
    """Restricts this process to one core: the usable one with the index `first` + its rank."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[first + launchers.detect().rank]})


def _pacing_hook() -> Any:
    from harness.compat import tf

    class Pacer(tf.train.SessionRunHook):
        """Holds each training step back until the benchmark asks for it."""

        def after_create_session(self, session: Any, coord: Any) -> None:
            self._turns = turns.Turns()

        def before_run(self, run_context: Any) -> None:
            while (order := self._turns.next_order()) == turns.BARE_STEP:
                # This is the raw session, so running it calls no hook.
                run_context.session.run(run_context.original_args.fetches)
            if order == turns.STOP:
                run_context.request_stop()

    return Pacer()


def main(words: list[str]) -> None:
    """Runs the program named in `words`, with a hook that lets the benchmark pace its steps."""
    if words[0] == "--pin":
        pin_to_core(int(words[1]))
        words = words[2:]
    process.prepare()  # The hook imports TensorFlow sooner than the program would.
    LogStyle.warm_up_updates = 1  # Contests are short, and read the TIMING record at their end.
    api.run(words[0], words[1:], hooks=[_pacing_hook()])


if __name__ == "__main__":
    main(sys.argv[1:])
