"""Makes and checks the reference environment: the Python that has the old TensorFlow."""

import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.logs.text import plain
from harness.storage import files, lock

log = logging.getLogger(__name__)

INSTALLERS = ("micromamba", "mamba", "conda", "uv")

_FLAG = "--reference_python"
_OR_YOUR_OWN = f"pass {_FLAG} with a Python that has the old TensorFlow"
_OLDEST_PYTHON = (3, 6)
_ANSWER_SECONDS = 120
_QUOTED_LINES = 12

# Releases, their Python, and the limits that their wheels lack: NumPy 1.20 cannot convert symbolic
# tensors, h5py 3 breaks Keras's loading of weights, and protobuf 4 refuses older generated code.
_RECIPES = (
    ("1.13 1.14", "3.7", "numpy<1.17 h5py<3 protobuf<3.21 gast==0.2.2"),
    ("1.15 2.0 2.1", "3.7", "numpy<1.19 h5py<3 protobuf<3.21"),
    ("2.2 2.3", "3.8", "numpy<1.19 h5py<3 protobuf<3.21"),
    ("2.4 2.5", "3.8", "numpy<1.20 protobuf<3.21"),
    ("2.6", "3.8", "numpy<1.20 protobuf<3.21 keras<2.7 tensorflow-estimator<2.7"),
    ("2.7 2.8 2.9 2.10 2.11", "3.9", "numpy<1.24 protobuf<3.21"),
    ("2.12 2.13 2.14 2.15", "3.10", "numpy<2"),
)

# The packages of modules that have another name on PyPI.
_PACKAGES = {
    "PIL": "pillow",
    "absl": "absl-py",
    "bert": "bert-tensorflow",
    "cv2": "opencv-python-headless",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
    "zmq": "pyzmq",
}

# Python 2 must get far enough to give its version. Importing TensorFlow takes seconds, so its
# version is read from the name of the metadata beside it, if there is exactly one.
_INQUIRY = r"""
import sys
sys.path = [x for x in sys.path if x]
import json, os, re

def version(module, package):
    from importlib.util import find_spec
    try:
        home = find_spec(module).origin.rsplit(os.sep, 2 + module.count("."))[0]
        names = os.listdir(home)
    except (AttributeError, ImportError, OSError, TypeError):
        return None
    pattern = "(?:%s)-([0-9][^-]*)(?:-py.*)?[.](?:dist|egg)-info$" % package
    found = set(x.group(1) for x in map(re.compile(pattern).match, names) if x)
    return found.pop() if len(found) == 1 else __import__(module, fromlist="_").__version__

answer = {"python": list(sys.version_info[:3])}
if sys.version_info >= (3, 6):
    builds = "(?:intel_|nvidia_)?tensorflow(?:_cpu|_gpu|_rocm|_aarch64|_cpu_aws)?"
    answer["tensorflow"] = version("tensorflow", builds)
    answer["numpy"] = version("numpy", "numpy")
    answer["protobuf"] = version("google.protobuf", "protobuf")
print("\nanswer: " + json.dumps(answer))
"""


@dataclass(frozen=True)
class Reference:
    """A Python that can run the old side of a comparison.

    Attributes:
        python: The interpreter, as an absolute path.
        python_version: Such as "3.7.12".
        tensorflow_version: Such as "1.15.5".
    """

    python: Path
    python_version: str
    tensorflow_version: str


def provide(release: str = "1.15") -> Path:
    """Returns a Python with this release of TensorFlow, which the first call installs in the cache.

    Args:
        release: Such as "1.15", which gives its last patch release, or "2.4.1".

    Raises:
        InputError: If the release is not supported or cannot be installed.
    """
    python_version, packages = _recipe(release)
    cache = files.cache_directory().absolute()
    home = cache / f"tensorflow-{release}"
    if not home.exists():
        with lock.held(cache / f".{home.name}.lock", "the cache (XDG_CACHE_HOME)"):
            if not home.exists():
                _install(home, python_version, packages)
    python = home / "bin/python"
    try:
        found = check(python).tensorflow_version
    except InputError:
        found = ""
    if not re.match(rf"{re.escape(release)}(?!\d)", found):
        # It may hold packages that the user added, so it is not replaced unasked.
        raise InputError(
            f"the environment {home} should have TensorFlow {release}, but has "
            f"{found or 'none that works'}. Delete it, so that it is made again, or {_OR_YOUR_OWN}."
        )
    return python


def check(python: Path) -> Reference:
    """Returns the versions of an interpreter, which may also be named as a command on PATH.

    Raises:
        InputError: If it is not Python 3.6 or later, or has no TensorFlow.
    """
    python = python.expanduser()
    # A virtual environment's interpreter is a link, and would lose its packages if it was resolved.
    python = Path(shutil.which(python) or python).absolute()
    answer = _inquire(python)
    version = ".".join(map(str, answer["python"]))
    if tuple(answer["python"]) < _OLDEST_PYTHON:
        raise InputError(
            f"{_FLAG}: {python} is Python {version}, and 3.6 or later is needed. Pass a newer one, "
            "or leave the flag out to have TensorFlow 1.15 installed on Python 3.7."
        )
    if not answer["tensorflow"]:
        raise InputError(
            f"{_FLAG}: {python} has no TensorFlow. Pass the Python that runs the job today, or "
            "leave the flag out to have TensorFlow 1.15 installed."
        )
    return Reference(python, version, answer["tensorflow"])


def how_to_add_packages(python: Path, missing_module: str | None = None) -> str:
    """Returns a sentence with the command that installs a script's own packages for `python`.

    The command holds NumPy and protobuf at their versions, as newer ones break an old TensorFlow.

    Args:
        python: An interpreter that passes `check`.
        missing_module: The module that the script could not import, if that is known.
    """
    answer = _inquire(python)
    pins = [f"{name}=={answer[name]}" for name in ("numpy", "protobuf") if answer.get(name)]
    module = (missing_module or "").partition(".")[0]
    if not re.fullmatch(r"[A-Za-z]\w*", module):
        what, packages = "the script's own packages", ["-r", "requirements.txt"]
    else:
        what, packages = f"{module}, if it comes from PyPI,", [_PACKAGES.get(module, module)]
        if module == "keras" and str(answer.get("tensorflow")).startswith("1."):
            packages = ["keras<2.4"]  # Later releases need TensorFlow 2.
    command = shlex.join([str(python), "-m", "pip", "install", *packages, *pins])
    return f"To add {what} to the reference, run: {command}"


def _recipe(release: str) -> tuple[str, list[str]]:
    """Returns the version of Python for a release of TensorFlow, and the packages to install."""
    if parts := re.fullmatch(r"(\d\.\d+)(\.[0-9]{1,2})?", release):
        for releases, python_version, pins in _RECIPES:
            if parts[1] in releases.split():
                wanted = release if parts[2] else f"{release}.*"
                return python_version, [f"tensorflow=={wanted}", *pins.split()]
    raise InputError(
        f"cannot install TensorFlow {release!r} as the reference. Name a release from 1.13 to 1.15 "
        f"or from 2.0 to 2.15, or {_OR_YOUR_OWN}."
    )


def _install(home: Path, python_version: str, packages: Sequence[str]) -> None:
    """Makes an environment, which appears as `home` only once it can import TensorFlow."""
    installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
    if installer is None:
        raise InputError(
            f"installing {packages[0]} needs micromamba, mamba, conda or uv, and none is on PATH. "
            f"Install micromamba, or {_OR_YOUR_OWN}."
        )
    for abandoned in home.parent.glob(f".{home.name}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # An environment cannot be moved, so `home` is a link to it. Each attempt has its own directory,
    # because the installer of a killed one may still be writing.
    prefix = home.with_name(f".{home.name}-{uuid.uuid4().hex[:8]}")
    python = prefix / "bin/python"
    create: list[str | Path]
    if Path(installer).name == "uv":
        create = ["venv", "--no-project", "--seed", "--python", python_version, prefix]
        remedy = f"Install micromamba, or a Python {python_version} that uv can find"
    else:
        create = ["create", "--yes", "--quiet", "--prefix", prefix, "--override-channels"]
        create += ["--channel", "conda-forge", f"python={python_version}", "pip"]
        remedy = "Check that conda-forge can be reached and that the disk has room"
    log.info("Installing %s in %s. This takes a few minutes, once.", packages[0], home)
    try:
        _run([installer, *create], f"install Python {python_version}", remedy)
        _run(
            [python, "-I", "-m", "pip", "install", "--no-user", "--prefer-binary", *packages],
            f"install {packages[0]}",
            "Check that PyPI can be reached, that it has that release for this machine (before "
            "2.10, only for x86-64), and that the disk has room",
        )
        _run([python, "-I", "-c", "import tensorflow"], f"import {packages[0]}", "Name another one")
        home.unlink(missing_ok=True)  # It may be a link to a deleted environment.
        home.symlink_to(prefix.name)
    except BaseException:
        shutil.rmtree(prefix, ignore_errors=True)
        raise


def _run(command: Sequence[str | Path], purpose: str, remedy: str) -> None:
    # With these, pip would take the packages of another Python for installed ones.
    environ = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    try:
        status, output = _output_of(command, env=environ)
    except OSError as error:
        status, output = 1, str(error)
    if status:
        raise InputError(
            f"cannot {purpose} for the reference. {remedy}, or {_OR_YOUR_OWN}. This command "
            f"failed: {shlex.join(map(str, command))}{_quoted(output)}"
        )


def _inquire(python: Path) -> dict[str, Any]:
    """Returns the versions of an interpreter and of its TensorFlow, NumPy and protobuf."""
    remedy = "Pass the interpreter of the old environment, such as /old/env/bin/python."
    try:
        _, output = _output_of([python, "-c", _INQUIRY], timeout=_ANSWER_SECONDS)
    except OSError as error:
        cause = "it is a directory" if os.path.isdir(python) else error.strerror
        raise InputError(f"{_FLAG}: cannot run {python}: {cause}. {remedy}") from None
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{_FLAG}: {python} did not answer in {_ANSWER_SECONDS} seconds. {remedy}"
        ) from None
    if not (answer := re.search(r'^answer: (\{.*"python".*\})', output, re.MULTILINE)):
        raise InputError(
            f"{_FLAG}: {python} is not a Python with a working TensorFlow. {remedy}"
            + _quoted(output)
        )
    return dict(json.loads(answer[1]))


def _output_of(command: Sequence[str | Path], **options: Any) -> tuple[int, str]:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        **options,
    )
    return done.returncode, done.stdout


def _quoted(output: str) -> str:
    """Returns the last lines of a program's output, indented, to end an error message with."""
    return "".join(f"\n  {plain(x[:300])}" for x in output.strip().splitlines()[-_QUOTED_LINES:])
