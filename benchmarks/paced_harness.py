"""Runs one of our training programs as a contestant.

python -m benchmarks.paced_harness [--pin FIRST] PROGRAM FLAGS...

With --pin, each rank keeps to one core of its own, counted from FIRST of the usable ones.
"""

import sys
from typing import Any

from benchmarks import common, turns
from harness import api
from harness.host import process
from harness.logs.style import LogStyle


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
        common.pin_to_core(int(words[1]))
        words = words[2:]
    process.prepare()  # The hook imports TensorFlow sooner than the program would.
    LogStyle.warm_up_updates = 1  # Contests are short, and read the TIMING record at their end.
    api.run(words[0], words[1:], hooks=[_pacing_hook()])


if __name__ == "__main__":
    main(sys.argv[1:])
