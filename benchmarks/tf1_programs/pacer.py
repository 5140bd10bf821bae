"""Runs a program as a contestant, whose step is one update. It also runs on Python 3.7.

pacer.py theirs|ours SCRIPT|-mMODULE [ARGS]
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

import stand_ins  # type: ignore[import-not-found]
import tensorflow as tf

sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
turns = importlib.import_module("turns")
del sys.path[-1]


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _updates(fetch: Any) -> bool:
    seen, waiting = set(), [getattr(fetch, "op", fetch)]
    while waiting:
        op = waiting.pop()
        if isinstance(op, tf.Operation) and op not in seen:
            seen.add(op)
            waiting += [x.op for x in op.inputs] + list(op.control_inputs)
    return any("Apply" in op.type for op in seen)


def _has_update(fetches: Any) -> bool:
    if isinstance(fetches, (dict, list, tuple)):
        return any(map(_has_update, fetches.values() if isinstance(fetches, dict) else fetches))
    return _updates(fetches)


def main() -> None:
    stand_ins.install(is_original=sys.argv[1] == "theirs")
    session = importlib.import_module("tensorflow.python.client.session").BaseSession
    original, pace = session.run, turns.Turns()

    def run(own: Any, fetches: Any, *arguments: Any, **options: Any) -> Any:
        if _has_update(fetches):
            pace.next_order()
        return original(own, fetches, *arguments, **options)

    session.run = run
    stand_ins.run_program(sys.argv[2:])


if __name__ == "__main__":
    main()
