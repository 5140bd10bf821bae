"""Gives the outcome of a verification: a few lines on the terminal, a JSON file and a page."""

import dataclasses
import datetime
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import masking
from harness.errors import InputError, explain_os_error
from harness.logs.text import plain
from harness.report import documents
from harness.storage import atomic, files
from harness.verify import page
from harness.verify.outcome import Outcome, Plot, Table
from harness.version import __version__

VERSION = 1
JSON_NAME, PAGE_NAME = "verify.json", "verify.html"

_FLAG = "--output_dir"
_PRINTED_FINDINGS = 5
_PRINTED_NOTES = 8


def prepare(output_dir: Path) -> None:
    """Creates the directory for the results, or raises `InputError` if they cannot be written."""
    files.require_local_directory(output_dir, _FLAG)
    files.make_directory(output_dir, _FLAG)
    for name in (JSON_NAME, PAGE_NAME):
        if (output_dir / name).is_dir():
            raise InputError(
                f"{_FLAG}: {output_dir / name} is a directory, where a file must be written. "
                "Move it, or choose another path."
            )
    try:
        with tempfile.TemporaryFile(dir=output_dir, buffering=0) as trial:
            trial.write(b"\n")
    except OSError as error:
        raise InputError(
            f"{_FLAG}: cannot write in {output_dir}: {error.strerror}. Choose another path."
        ) from None


def write(outcome: Outcome, output_dir: Path) -> None:
    """Writes the JSON file and the page, both or neither, and prints the outcome in any case."""
    # This comes first, because it also finds secrets that the sentences may repeat.
    details = json.loads(json.dumps(dict(outcome.details), default=_as_json))
    for value in details.values():
        # In a command line, a secret may be the word after its flag.
        if isinstance(value, list) and all(isinstance(word, str) for word in value):
            masking.remember(" ".join(value))
    details = masking.masked(details)
    outcome = dataclasses.replace(outcome, subject=masking.masked(outcome.subject), details={})
    outcome = _without_secrets(outcome)
    time = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    texts = {
        output_dir / PAGE_NAME: page.as_html(outcome, time),
        output_dir / JSON_NAME: _document(outcome, details, time),
    }
    lines = list(_lines(outcome))
    try:
        prepare(output_dir)
        with atomic.replacing_all(list(texts), withdrawn=output_dir / JSON_NAME) as scratches:
            for scratch, text in zip(scratches, texts.values(), strict=True):
                scratch.write_text(text, encoding="utf-8")
        lines.append(f"The page is {output_dir / PAGE_NAME}, with {JSON_NAME} beside it.")
    except OSError as error:
        error.filename = str(output_dir)
        raise explain_os_error(error) from None
    finally:
        encoding = sys.stdout.encoding or "utf-8"
        printed = "\n".join(map(plain, lines))
        print(printed.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _as_json(value: Any) -> Any:
    """Converts what `json` cannot write, such as NumPy's numbers and paths."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _without_secrets(value: Any) -> Any:
    """Returns a copy of an outcome, or of a part of one, with the secrets in its text masked."""
    if isinstance(value, str):
        return masking.masked_message(value)
    if isinstance(value, Outcome | Plot | Table):
        return dataclasses.replace(value, **_without_secrets(vars(value)))
    if isinstance(value, Mapping):
        return {_without_secrets(key): _without_secrets(item) for key, item in value.items()}
    return list(map(_without_secrets, value)) if isinstance(value, Sequence) else value


def _document(outcome: Outcome, details: Mapping[str, Any], time: str) -> str:
    own = {
        "version": VERSION,
        "harness_version": __version__,
        "time": time,
        "kind": outcome.kind,
        "subject": outcome.subject,
        "verdict": outcome.verdict.value,
        "summary": outcome.summary,
        "findings": outcome.findings,
        "figures": outcome.figures,
        "notes": outcome.notes,
    }
    further = {name: value for name, value in details.items() if name not in own}
    return documents.versioned_json({**own, **further}) + "\n"


def _lines(outcome: Outcome) -> Iterator[str]:
    yield f"{outcome.verdict.value.upper()}: {outcome.summary}"
    for finding in _first(outcome.findings, _PRINTED_FINDINGS):
        # A finding may end with indented lines that the script printed.
        yield from re.split(r"\n(?= {4})", f"  - {finding}")
    width = max((len(plain(label)) for label in outcome.figures), default=0)
    yield from (f"  {plain(label):{width}}  {x}" for label, x in outcome.figures.items())
    yield from (f"Note: {x}" for x in _first(outcome.notes, _PRINTED_NOTES))


def _first(sentences: Sequence[str], limit: int) -> Sequence[str]:
    if len(sentences) <= limit + 1:
        return sentences
    return [*sentences[:limit], f"The page has {len(sentences) - limit:,} more."]
