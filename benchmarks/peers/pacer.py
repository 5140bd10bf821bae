"""Runs a program as a contestant, whose step is one update. It also runs on Python 3.7.

pacer.py SCRIPT|-m MODULE [ARGS]
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

import hosting  # type: ignore[import-not-found]
import tensorflow as tf
import turns  # type: ignore[import-not-found]


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _updates(fetch: Any) -> bool:
    """Returns whether computing this tensor or op also applies an optimizer's update."""
    op = getattr(fetch, "op", fetch)
    ops = hosting.probe("graphs").ancestors([op] if isinstance(op, tf.Operation) else [])
    return any("Apply" in x.type for x in ops)


def _has_update(fetches: Any) -> bool:
    if isinstance(fetches, (dict, list, tuple)):
        return any(map(_has_update, fetches.values() if isinstance(fetches, dict) else fetches))
    return _updates(fetches)


def main() -> None:
    """Runs the program, with a `Session.run` that waits for its turn before each update."""
    session = importlib.import_module("tensorflow.python.client.session").BaseSession
    original, pace = session.run, turns.Turns()

    def run(own: Any, fetches: Any, *arguments: Any, **options: Any) -> Any:
        if _has_update(fetches):
            pace.next_order()
        return original(own, fetches, *arguments, **options)

    session.run = run
    hosting.run_program(sys.argv[1:])


if __name__ == "__main__":
    main()
