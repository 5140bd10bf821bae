"""Replaces this process by a plain `python script.py`, whose start-up turns the bridges on.

So `__main__`, `sys.argv`, `sys.path`, tracebacks, signals and the exit code are Python's own.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from harness.errors import InputError
from harness.legacy import old_keras, tuning
from harness.legacy.options import Options

_STARTUP = Path(__file__).parent / "startup"


def start(command: Sequence[str], options: Options) -> NoReturn:
    """`command` is a script or `-m MODULE`, and then its arguments."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise InputError("Python's -E, -I and -S keep the bridges from loading. Leave them out.")
    _require_target(command)
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environ = {
        # Warnings from TensorFlow's C++, such as on running out of memory, stay visible.
        "TF_CPP_MIN_LOG_LEVEL": "1",
        **(tuning.environment() if options.tune else {}),
        **os.environ,
        **old_keras.environment(),
        **options.as_environment(),
        "HARNESS_LEGACY_PREFIX": sys.prefix,
        "PYTHONPATH": path,
    }
    os.execve(sys.executable, [sys.executable, *_interpreter_options(), *command], environ)


def _require_target(command: Sequence[str]) -> None:
    if command[0] == "-m":
        _require_module(command[1] if command[1:] else "")
    else:
        _require_script(Path(command[0]))


def _require_script(script: Path) -> None:
    if re.fullmatch(r"python[\d.]*", script.name):
        raise InputError(f"harness.legacy takes the place of Python. Leave out '{script}'.")
    if script.suffix == ".ipynb":
        raise InputError(f"{script} is a notebook. Run what 'jupyter nbconvert --to script' makes.")
    if script.suffix == ".sh":
        raise InputError(
            f"{script} is a shell script. Put '-m harness.legacy' after each 'python' in it."
        )
    if not os.path.exists(script / "__main__.py" if os.path.isdir(script) else script):
        raise InputError(
            f"{script} is not a script. Give the path of a .py file, or -m and a module's name."
        )


def _require_module(name: str) -> None:
    parts = name.split(".")
    if name.endswith(".py") or not all(part.replace("-", "_").isidentifier() for part in parts):
        raise InputError("-m needs a module's name, such as -m package.train. A file needs no -m.")
    # Looking for a submodule would run its package, before the bridges are there.
    if importlib.util.find_spec(parts[0]) is None:
        raise InputError(
            f"-m {name}: there is no module {parts[0]!r}. Install it, or add the directory "
            "that holds it to PYTHONPATH."
        )


def _interpreter_options() -> list[str]:
    """Such as -u and -W, where they were given to this interpreter."""
    found: list[str] = []
    words = iter(sys.orig_argv[1:])
    for word in words:
        if last := re.fullmatch(r"(-[^-cmWX]*)[cm].*", word):
            return found if last[1] == "-" else [*found, last[1]]
        if not word.startswith("-"):
            break
        found += [word, next(words)] if re.fullmatch(r"-[^-WX]*[WX]|--check-.*", word) else [word]
    return found
