"""Reports speed, where the time goes, and curves, from DLLogger files of ours or the originals'.

python -m harness.report RUN_OR_LOG...
python -m harness.report runs/a runs/b --html report.html
python -m harness.report runs/new --baseline runs/old --max_slowdown 5%
"""

import logging
import sys
from pathlib import Path

from harness import app
from harness.cli.flagset import Flags, FlagSet
from harness.errors import HarnessError, InputError
from harness.report import comparing, contents, documents, formatting, terminal
from harness.storage import atomic, files

log = logging.getLogger("harness")


def define_flags(flags: FlagSet) -> None:
    flags.switch("json", False, "Print JSON in place of the table.")
    flags.switch("csv", False, "Print CSV, with a row for each run, in place of the table.")
    flags.output_file("html", None, "Also write a page of curves to this .html file.")
    flags.text("baseline", None, "A run or log. Exit with 1 if another is slower than it.")
    flags.text("max_slowdown", "5%", "The loss of throughput that --baseline allows.")


def main(flags: Flags, places: list[str]) -> None:
    _check(flags, places)
    page = None if flags.html is None else _page_path(flags.html or "report.html")
    limit = comparing.read_limit(flags.max_slowdown)
    found = contents.read(places, flags.baseline, limit)
    if page:
        from harness.report.page import as_html

        files.make_directory(page.parent, "--html")
        atomic.write_text(page, as_html(found))
    if flags.json or flags.csv:
        print(documents.as_json(found) if flags.json else documents.as_csv(found))
    else:
        terminal.show(found)
    sys.stdout.flush()
    if page:
        log.info("The page is in %s.", page)
    if slower := [change for change in found.changes if change.is_regression]:
        raise HarnessError(" ".join(formatting.verdict(change, limit) for change in slower))


def _check(flags: Flags, places: list[str]) -> None:
    # A misspelt --baseline must not turn the check off.
    if unknown := [place for place in places if place.startswith("-")]:
        raise InputError(f"{unknown[0]} is not a flag of this program. --help lists them.")
    if not places or not all(places):
        raise InputError(
            "name a run's directory or its DLLogger file: harness.report RUN_OR_LOG..."
        )
    if flags.json and flags.csv:
        raise InputError("--json and --csv both print to standard output. Keep one.")
    if flags.baseline == "" or (flags["max_slowdown"].present and flags.baseline is None):
        raise InputError("there is nothing to compare with. Give --baseline=RUN_OR_LOG.")


def _page_path(name: str) -> Path:
    path = Path(name).expanduser()
    # Otherwise `--html a.json b.json` would overwrite a log.
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--html={name} is not an .html file. Write --html=report.html.")
    return path


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app.run_with_operands(main, define_flags)
