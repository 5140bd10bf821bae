"""Reports the speed, time breakdown and loss curves of training runs, from their DLLogger files.

python -m harness.report RUN_OR_LOG...
python -m harness.report runs/a runs/b --html report.html
python -m harness.report runs/new --baseline runs/old --max_slowdown 5%

RUN_OR_LOG is a run's output directory, or a DLLogger JSON file written by harness or by NVIDIA's
example scripts.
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
    """Defines the flags for the report's format, and for the comparison with a baseline."""
    flags.switch("json", False, "Print the report as JSON instead of a table.")
    flags.switch("csv", False, "Print the report as CSV, one row per run, instead of a table.")
    flags.output_file("html", None, "Also write the report, with charts, to this .html file.")
    flags.text(
        "baseline",
        None,
        "A run directory or log to compare throughput with. The exit status is 1 if any run is "
        "slower than it by more than --max_slowdown.",
    )
    flags.text("max_slowdown", "5%", "Largest allowed drop in throughput from --baseline.")


def main(flags: Flags, places: list[str]) -> None:
    """Prints the report on the run directories or logs in `places`, and writes any HTML page.

    Raises:
        HarnessError: If a run is slower than --baseline by more than --max_slowdown.
    """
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
        log.info("The HTML report is in %s.", page)
    if slower := [change for change in found.changes if change.is_regression]:
        raise HarnessError(" ".join(formatting.verdict(change, limit) for change in slower))


def _check(flags: Flags, places: list[str]) -> None:
    # A misspelt --baseline must not turn the check off.
    if unknown := [place for place in places if place.startswith("-")]:
        raise InputError(f"{unknown[0]} is not a flag of harness.report. --help lists its flags.")
    if not places or not all(places):
        raise InputError(
            "no run is named. Pass one or more output directories or DLLogger files: python -m "
            "harness.report RUN_OR_LOG..."
        )
    if flags.json and flags.csv:
        raise InputError("--json and --csv both print to standard output. Pass only one of them.")
    if flags.baseline == "" or (flags["max_slowdown"].present and flags.baseline is None):
        raise InputError(
            "there is no baseline run to compare with. Pass its output directory or log as "
            "--baseline=RUN_OR_LOG."
        )


def _page_path(name: str) -> Path:
    path = Path(name).expanduser()
    # Otherwise `--html a.json b.json` would overwrite a log.
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"--html={name} is not an .html file. Pass a name such as report.html.")
    return path


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app.run_with_operands(main, define_flags)
