"""Imports a Hugging Face model into a cached checkpoint, so that checkpoint flags accept it."""

import logging
import subprocess
import sys
from pathlib import Path

from harness.checkpoints import hub
from harness.checkpoints.directory import CheckpointDir
from harness.errors import HarnessError, InputError
from harness.storage import atomic, files, inputs, lock
from harness.storage.run_files import MANIFEST_NAME
from harness.version import __version__

log = logging.getLogger(__name__)

# Increase this when the importer's output changes, so that cached imports are made again.
_IMPORT_VERSION = 3


def resolve(name: str, flag: str) -> str:
    """Returns the local path of the checkpoint that `name`, the value of `flag`, refers to.

    An s3:// or gs:// URL is downloaded, and a Hugging Face model is imported into the cache unless
    it is there already. Any other name is returned unchanged.
    """
    name = inputs.local(name, flag)
    if not is_hf_model(name):
        return name
    try:
        folder = hub.locate(name).absolute()
    except HarnessError as error:
        raise type(error)(f"{flag}: {error}") from None
    cache = files.cache_directory() / "weights"
    directory = cache / _identity(folder)
    with lock.in_turn(cache, flag):
        if not ((directory / MANIFEST_NAME).exists() and CheckpointDir(directory).steps()):
            log.info("Importing %s into %s.", name, directory)
            with atomic.replacing(directory) as scratch:
                _import(folder, scratch, flag)
    return str(directory)


def is_hf_model(name: str) -> bool:
    """Returns whether `name` is an hf:// name, or a folder that holds a Hugging Face model.

    Such a folder has a config.json, and no .index file of a TensorFlow checkpoint.
    """
    folder = Path(name).expanduser()
    is_theirs = (folder / hub.CONFIG).is_file() and not any(folder.glob("*.index"))
    return name.startswith(hub.SCHEME) or is_theirs


def _identity(folder: Path) -> str:
    paths = [(folder / name).resolve() for name in hub.ALL_FILES if (folder / name).exists()]
    facts = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return files.short_hash(ascii([__version__, _IMPORT_VERSION, facts]).encode())


def _import(folder: Path, directory: Path, flag: str) -> None:
    # Import in a subprocess, because the first session of a process fixes its devices and threads,
    # and that must be the job's own session.
    command = [sys.executable, "-m", "harness.weights", "import", str(folder)]
    done = subprocess.run([*command, f"--output_dir={directory}"], capture_output=True, text=True)
    lines = done.stderr.splitlines()
    if done.returncode:
        kind = InputError if done.returncode == InputError.exit_code else HarnessError
        killed = f"the process that imports {folder} was killed. Check the free memory, and retry."
        raise kind(f"{flag}: {(lines or [killed])[-1].removeprefix('error: ')}")
    for line in lines:
        if line.startswith("warning: "):
            log.warning("%s", line.removeprefix("warning: "))
