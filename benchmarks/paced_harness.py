"""Runs one of our training programs as a contestant.

python -m benchmarks.paced_harness [--pin FIRST] PROGRAM FLAGS...

With --pin, each rank keeps to one core of its own, counted from FIRST of the usable ones.
"""

import os
import sys
from typing import Any

from benchmarks import turns
from harness import api
from harness.cluster import launchers
from harness.reporting.style import LogStyle
from harness.training import host


def _pacing_hook() -> Any:
    from harness.compat import tf

    class Pacer(tf.train.SessionRunHook):
        def after_create_session(self, session: Any, coord: Any) -> None:
            self._turns = turns.Turns()

        def before_run(self, run_context: Any) -> None:
            while (order := self._turns.next_order()) == turns.BARE_STEP:
                # This session lies beneath all hooks.
                run_context.session.run(run_context.original_args.fetches)
            if order == turns.STOP:
                run_context.request_stop()

    return Pacer()


def main(words: list[str]) -> None:
    if words[0] == "--pin":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(words[1]) + launchers.detect().local_rank]})
        words = words[2:]
    host.prepare_process()  # The hook imports TensorFlow sooner than the program would.
    LogStyle.warm_up_updates = 1  # Contests are short, and read the TIMING record at their end.
    api.run(words[0], words[1:], hooks=[_pacing_hook()])


if __name__ == "__main__":
    main(sys.argv[1:])
