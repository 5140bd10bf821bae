"""Reads the logs of several runs into a `Report`, from which every output format is made."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.logs import dllogger
from harness.report import comparing, log_file
from harness.report.comparing import Change, Scaling
from harness.report.history import History
from harness.report.summary import Summary, summarise

log = logging.getLogger(__name__)

MAX_RUNS = 64


@dataclass(frozen=True)
class Report:
    """The summaries and logged curves of several runs, and the comparisons between them."""

    runs: Sequence[Summary]
    histories: Sequence[History]
    scaling: Mapping[str, Scaling]
    differing_flags: Sequence[str]
    # These two are None and empty without a baseline. With one, it is the first of `runs`.
    max_slowdown: float | None
    changes: Sequence[Change]


def read(places: Sequence[str], baseline: str | None, max_slowdown: float) -> Report:
    """Reads the logs of some runs, and returns the report on them.

    Args:
        places: Paths of run directories or DLLogger files.
        baseline: The run directory or file to compare throughput with, or None.
        max_slowdown: The largest slowdown, as a fraction, that is not a regression.
    """
    paths = list({x.resolve(): x for place in places for x in log_file.find(place)}.values())
    if len(paths) > MAX_RUNS:
        raise InputError(
            f"{len(paths)} logs are over a report's limit of {MAX_RUNS}. Pass fewer runs."
        )
    old = _baseline(baseline, paths) if baseline is not None else []
    histories = [History(path, log_file.records(path)) for path in old + paths]
    runs = list(map(summarise, _names(old + paths), histories))
    changes = [
        change
        for run in (runs[1:] if old else ())
        for change in comparing.changes(runs[0], run, max_slowdown)
    ]
    compared = (comparing.scaling(runs), comparing.differing_flags(runs))
    return Report(runs, histories, *compared, max_slowdown if old else None, changes)


def _baseline(place: str, others: Sequence[Path]) -> list[Path]:
    found = log_file.find(place)
    if len(found) > 1:
        raise InputError(f"--baseline: {place} holds {len(found)} logs. Pass one of those files.")
    if found[0].resolve() in map(Path.resolve, others):
        log.warning("--baseline: %s is compared with itself.", found[0])
    return found


def _names(paths: Sequence[Path]) -> list[str]:
    """Returns a display name for each run, given the `paths` of the runs' log files.

    A name is the fewest trailing path components that tell the run from the others. The usual file
    name, dllog.json, is left out. A repeated path gets the suffix " (again)".
    """
    wholes = [Path(os.path.abspath(path)) for path in paths]
    parts = [(x.parent if x.name == dllogger.USUAL_NAME else x).parts for x in wholes]
    names: list[str] = []
    for own in parts:
        others = [x for x in parts if x != own]
        lengths = (n for n in range(1, len(own)) if all(x[-n:] != own[-n:] for x in others))
        name = str(Path(*own[-next(lengths, len(own)) :]))
        names.append(f"{name} (again)" if name in names else name)
    return names
