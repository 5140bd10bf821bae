"""Replaces this process, by `exec`, with an ordinary `python script.py` that runs a TF1 script.

startup/sitecustomize.py, which is put on PYTHONPATH, applies harness's patches as that Python
starts. So `__main__`, `sys.argv`, `sys.path`, tracebacks, signals and the exit code behave exactly
as they do without harness.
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
    """Replaces this process with a Python that runs the script with harness's TF1 patches.

    Args:
        command: A script or `-m MODULE`, and then its arguments.
        options: The flags of `harness.legacy`, which are passed on in the environment.

    Raises:
        InputError: If there is no such script or module, or Python was started with -E, -I or -S.
    """
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise InputError(
            "harness.legacy cannot load the TF1 API if Python is started with -E, -I or -S. Run "
            "Python without those options."
        )
    require_runnable(command, "harness.legacy")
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


def require_runnable(command: Sequence[str], program: str) -> None:
    """Raises `InputError`, which names `program`, unless `command` has a script or `-m MODULE`."""
    if command[0] == "-m":
        _require_module(command[1] if command[1:] else "")
    else:
        _require_script(Path(command[0]), program)


def is_interpreter(path: Path) -> bool:
    """Returns whether a path is named as Python itself is, such as `python3.7`."""
    return bool(re.fullmatch(r"python[\d.]*", path.name))


def _require_script(script: Path, program: str) -> None:
    if is_interpreter(script):
        raise InputError(
            f"expected a script, but got the interpreter '{script}'. {program} starts Python "
            "itself, so put the script's name directly after its flags."
        )
    if script.suffix == ".ipynb":
        raise InputError(
            f"{script} is a notebook. Convert it with 'jupyter nbconvert --to script {script}', "
            "and run the resulting .py file."
        )
    if script.suffix == ".sh":
        raise InputError(
            f"{script} is a shell script. Put '-m {program}' after each 'python' in it, "
            "and run it with your shell."
        )
    if not os.path.exists(script / "__main__.py" if os.path.isdir(script) else script):
        raise InputError(
            f"{script} is not a script. Give the path of a .py file, or -m and a module's name."
        )


def _require_module(name: str) -> None:
    parts = name.split(".")
    if name.endswith(".py") or not all(part.replace("-", "_").isidentifier() for part in parts):
        raise InputError(
            f"-m needs a module's name, such as package.train, but got {name!r}. To run a file, "
            "give its path without -m."
        )
    # Looking for a submodule would run its package, before our patches are applied.
    if importlib.util.find_spec(parts[0]) is None:
        raise InputError(
            f"-m {name}: there is no module {parts[0]!r}. Install it, or add the directory "
            "that holds it to PYTHONPATH."
        )


def _interpreter_options() -> list[str]:
    """Returns the options that this Python interpreter was started with, such as -u and -W."""
    found: list[str] = []
    words = iter(sys.orig_argv[1:])
    for word in words:
        if last := re.fullmatch(r"(-[^-cmWX]*)[cm].*", word):
            return found if last[1] == "-" else [*found, last[1]]
        if not word.startswith("-"):
            break
        found += [word, next(words)] if re.fullmatch(r"-[^-WX]*[WX]|--check-.*", word) else [word]
    return found
