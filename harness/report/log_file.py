"""Finds DLLogger files and reads their records, even while they grow or after a crash."""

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
    """The file itself, or the logs in a run's directory."""
    path = Path(place).expanduser()
    if "://" in place:
        raise InputError(f"{place} is a URL. Copy the log here, and name that file.")
    if not path.is_dir():
        return [path]
    if (path / USUAL_NAME).is_file():
        return [path / USUAL_NAME]
    if found := [file for file in sorted(path.glob("*.json")) if _is_log(file)]:
        return found
    raise InputError(
        f"{path} holds no DLLogger file. Name a run's own directory, or the file that its "
        "--dllog_path, --raport_file or --log_path named."
    )


def _is_log(path: Path) -> bool:
    with contextlib.suppress(InputError):
        lines = (
            files.read_lines(path, _WHAT, None, len(PREFIX), lenient=True) if path.is_file() else ()
        )
        return next((line.strip() for line in lines if line.strip()), "").startswith(_MARK)
    return False


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Other lines are passed over, so a job's whole output may be given if it holds the records."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{_WHAT}: {path} is over the limit of {MAX_BYTES:,} bytes. Give its last part."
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
                f"{where} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Remove it."
            )
        record = _parse(line.partition(_MARK)[2], where)
        if record is None:
            damaged.append(number)
            # A start that appends to a cut line leaves its first record on that line.
            record = _parse(line.rpartition(_MARK)[2], where)
        if record is not None:
            count += 1
            yield record
    if not count:
        raise InputError(
            f"{path} holds no whole DLLogger record. Give the JSON log, whose lines begin with "
            f"'{_MARK} {{', once the job has written some."
        )
    # A last line that is cut short is just a log that is being written.
    if damaged := [number for number in damaged if number != last]:
        log.warning(
            "%s: %d damaged line(s) are left out, first line %d.", path, len(damaged), damaged[0]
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
