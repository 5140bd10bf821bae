"""Packs the recorder into one file, and opens the recordings that it writes."""

import contextlib
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.verify import probe
from harness.verify.probe import recorder, runs
from harness.verify.probe.notes import NOTES_FILE

_PACKAGE = "harness_probe"
RUNS = (runs.REFERENCE, runs.NOISE, *runs.COARSE)
_MEMBER = re.compile(rf"({'|'.join(RUNS)})/({re.escape(NOTES_FILE)}|\d{{1,9}}\.npy)")
_MAX_JSON_BYTES = 256 << 20


def write_recorder(path: Path) -> None:
    """Writes the package `probe` as a zip file, which Python 3.6 or later runs as a script."""
    root = Path(probe.__file__).parent
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", f"from {_PACKAGE} import recorder\n\nrecorder.main()\n")
        for source in sorted(root.rglob("*.py")):
            archive.writestr(f"{_PACKAGE}/{source.relative_to(root)}", source.read_bytes())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """A context manager that blames the recording for any error in using what it holds."""
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, FileNotFoundError),
        *(LookupError, TypeError, ValueError, AttributeError, RecursionError),
    ) as error:
        raise InputError(
            f"--recording={path} is damaged, or is no recording ({type(error).__name__}: {error}). "
            "Copy it again, or make a new one with the file that --write_recorder writes."
        ) from None


def unpack(path: Path, directory: Path) -> dict[str, Any]:
    """Extracts each run of a recording into a folder of `directory`, and returns its index."""
    if not path.is_file():
        raise InputError(f"--recording={path} is not a file. Pass the zip file from the recorder.")
    with reading(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(x.filename.endswith(".json") and x.file_size > _MAX_JSON_BYTES for x in members):
            raise ValueError(f"it has a JSON file of over {_MAX_JSON_BYTES >> 20} MiB")
        index: dict[str, Any] = json.loads(archive.read(recorder.INDEX_FILE))
        if index["format"] != recorder.FORMAT:
            raise ValueError("it is of another format")
        if index["version"] > recorder.VERSION:
            raise InputError(
                f"--recording={path} has format version {index['version']}, and this release reads "
                f"up to {recorder.VERSION}. Upgrade harness, or use this release's recorder."
            )
        members = [x for x in members if _MEMBER.fullmatch(x.filename)]
        needed, free = sum(x.file_size for x in members), shutil.disk_usage(directory).free
        if needed > free:
            raise InputError(
                f"--recording={path} unpacks to {needed / 1e9:.1f} GB, and --output_dir "
                f"has {free / 1e9:.1f} GB free. Pass a directory on a larger disk."
            )
        archive.extractall(directory, members)
        # Some arrays are read only inside the script, where an error would look like its own.
        for member in (x for x in members if x.filename.endswith(".npy")):
            np.load(directory / member.filename, mmap_mode="r", allow_pickle=False)
        for name in RUNS:
            archive.getinfo(f"{name}/{NOTES_FILE}")
        return index | {name: int(index[name]) for name in ("updates", "seed")}
