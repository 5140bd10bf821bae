"""Runs the user's script in this process, as `__main__`, with the hooks that watch it."""

import atexit
import os
import re
import runpy
import sys
import threading
from typing import Any, List

from . import draws, gradients, isolation, one_rank, races, sums
from .doors import EstimatorSessions
from .eager import Eager
from .hooking import after_import, internal, wrap
from .notes import Settings
from .sessions import Sessions
from .watcher import Watcher


def run(settings: Settings, scratch: str) -> None:
    """Runs the script until it ends or has made its updates. Its writes go to `scratch`."""
    watcher, eager = Watcher(settings), []
    isolation.enter(scratch, settings.directory)
    draws.seed_python(settings.seed)
    if settings.is_reference:
        one_rank.install()
    after_import("tensorflow", lambda: eager.append(_watch_tensorflow(watcher)))
    try:
        run_as_main(settings.command)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    finally:
        if watcher.is_watching:
            watcher.write()
    # Python first waits for the script's other threads, and one of those may be training.
    if sum(not x.daemon for x in threading.enumerate()) > 1:
        atexit.register(_finish, watcher, eager)
    else:
        _finish(watcher, eager)


def _finish(watcher: Watcher, eager: List[Eager]) -> None:
    if watcher.is_watching:
        for hooks in eager:
            hooks.end()
        watcher.write()


def _watch_tensorflow(watcher: Watcher) -> Eager:
    # Under harness.legacy, `tf.__version__` is that of the old release.
    version = watcher.notes.data["tensorflow"] = internal("framework.versions").__version__
    release = [int(x) for x in re.findall(r"\d+", version)[:2]]
    kind = EstimatorSessions if watcher.settings.door else Sessions
    sessions, eager = kind(watcher, draws.Draws(watcher), release), Eager(watcher)

    def note_gradients(loss: Any, sources: List[Any], results: List[Any]) -> None:
        if eager.is_in_use():
            eager.note_gradients(loss, sources, results)
        elif not internal("framework.ops").get_default_graph().building_function:
            sessions.note_gradients(loss, sources, results)

    races.gate_gradients()
    if abs(watcher.settings.nudge) > 1:
        sums.shift(watcher.settings.nudge)

    def cast(original: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        result = original(x, *arguments, **options)
        is_narrowed = "16" in result.dtype.name and "float32" in str(getattr(x, "dtype", ""))
        if is_narrowed and not draws.is_in_input_pipeline():
            watcher.variables.note_cast(result.dtype.name)
        return result

    wrap(internal("ops.gen_math_ops"), "cast", cast)
    gradients.listen(note_gradients)
    return eager


def run_as_main(command: List[str]) -> None:
    """Runs a script, or `-m MODULE`, with the arguments that follow it, as Python itself would."""
    # The first entry is the zip file of this package, which Python would have made the script's
    # directory. It stays on the path, for the processes that the script may spawn.
    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(command)
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
        runpy.run_path(command[0], run_name="__main__")
