"""Finds DLLogger files and reads their records, even if they are growing or were truncated."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.logs.dllogger import PREFIX, USUAL_NAME
from harness.storage import files

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
MAX_LINE_CHARACTERS = 1 << 20

_MARK = PREFIX.strip()
_WHAT = "the log"


def find(place: str) -> list[Path]:
    """Returns the DLLogger files that `place`, the path of a log or of a run's directory, names.

    A file stands for itself. A directory stands for its `dllog.json`, or else for every `*.json`
    file in it that is a DLLogger file.

    Raises:
        InputError: If `place` is a URL, or a directory without such a file.
    """
    path = Path(place).expanduser()
    if "://" in place:
        raise InputError(
            f"{place} is a URL, but reports read only local files. Download the log, and pass its "
            "path."
        )
    if not path.is_dir():
        return [path]
    if (path / USUAL_NAME).is_file():
        return [path / USUAL_NAME]
    if found := [file for file in sorted(path.glob("*.json")) if file.is_file() and _is_log(file)]:
        return found
    raise InputError(
        f"{path} holds no DLLogger file. Pass a run's output directory, or the log file that the "
        "run's --dllog_path, --raport_file or --log_path named."
    )


def _is_log(path: Path) -> bool:
    with contextlib.suppress(InputError):
        lines = files.read_lines(path, _WHAT, None, len(PREFIX), lenient=True)
        return next((line.strip() for line in lines if line.strip()), "").startswith(_MARK)
    return False


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the DLLogger records of a file, as dictionaries.

    Other lines are skipped, so the file may be a job's whole console output. Damaged records are
    skipped with a warning.

    Raises:
        InputError: If the file cannot be read, is too large, or has no complete record.
    """
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{_WHAT} {path} is over the limit of {MAX_BYTES:,} bytes. Copy its last lines to a "
            "smaller file, for example with 'tail', and pass that file."
        )
    damaged: list[int] = []
    count = last = 0
    lines = files.read_lines(path, _WHAT, MAX_BYTES, MAX_LINE_CHARACTERS, lenient=True)
    for number, line in enumerate(lines, 1):
        last = number if line.strip() else last
        if _MARK not in line:
            continue
        where = f"{_WHAT}: {path}, line {number}"
        if len(line) > MAX_LINE_CHARACTERS and line.startswith(_MARK):
            raise InputError(
                f"{where} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Delete that "
                "line from the file."
            )
        record = _parse(line.partition(_MARK)[2], where)
        if record is None:
            damaged.append(number)
            # A resumed run that appends to a truncated line puts its first record on that line.
            record = _parse(line.rpartition(_MARK)[2], where)
        if record is not None:
            count += 1
            yield record
    if not count:
        raise InputError(
            f"{path} holds no complete DLLogger record. Pass the JSON log, whose lines begin with "
            f"'{_MARK}', or wait until the job has written some."
        )
    # A last line that is cut short is just a log that is being written.
    if damaged := [number for number in damaged if number != last]:
        log.warning(
            "%s: skipped %d damaged line(s), starting at line %d.", path, len(damaged), damaged[0]
        )


def _parse(text: str, where: str) -> dict[str, Any] | None:
    try:
        record = json.loads(text)
    except ValueError:
        return None
    except RecursionError:
        record = None
    if text.count("[") + text.count("{") > files.MAX_JSON_DEPTH:
        record = files.parse_json_object(text, where)  # The slower way, which limits nesting.
    return record if isinstance(record, dict) and "type" in record else None
