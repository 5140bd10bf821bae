"""Makes the runs that the comparison of a job needs, and judges them."""

import contextlib
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import masking
from harness.errors import DISK_FULL, InputError
from harness.verify import environment
from harness.verify.job import parting, presenting, recording, ties
from harness.verify.job.history import History, Runs
from harness.verify.job.verdict import Judgement
from harness.verify.outcome import Outcome, Verdict
from harness.verify.probe import recorder, runs
from harness.verify.probe.notes import Notes, Settings

log = logging.getLogger(__name__)

OURS, OURS_TRACED = "harness", "harness-traced"


@dataclass(frozen=True)
class Command:
    """How one side runs the job.

    Attributes:
        python: The command that starts a Python file on that side.
        script: The script or `-m MODULE`, and then its arguments.
        environment: Variables to set for it.
        door: If one side is a program of harness, the kind of comparison, from `probe.doors`.
    """

    python: Sequence[str]
    script: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    door: str = ""


@dataclass(frozen=True)
class Options:
    """The flags of `harness.verify` that concern a job. Each has the meaning of its flag."""

    output_dir: str
    updates: int
    seed: int
    timeout: float
    keep_runs: bool


def under_legacy(script: Sequence[str], reference_version: str) -> Command:
    """Returns the command that runs a script under `harness.legacy`, with the reference's API."""
    api = [] if reference_version.startswith("1.") else ["--tf2"]
    return Command([sys.executable, "-m", "harness.legacy", *api], script)


def compare(theirs: Command, ours: Command, options: Options, notes: Sequence[str] = ()) -> Outcome:
    """Runs a job on both sides, and returns the outcome, with `notes` among its notes.

    Raises:
        InputError: If the job fails on the reference.
    """
    with _workspace(options) as root:
        side = _side(theirs, root, options, options.updates, options.seed, is_reference=True)

        def on_reference(name: str, nudge: int = 0, traced_update: int = 0) -> History:
            try:
                return History(side.run(name, nudge, traced_update))
            except runs.ScriptFailed as error:
                raise _reference_error(theirs, name, str(error)) from None

        def confirm(update: int) -> list[History]:
            log.info("Checking the difference against larger nudges of the reference")
            return [on_reference(name, units, update) for name, units in runs.COARSE.items()]

        log.info("Recording %s on the reference", recorder.script_name(list(theirs.script)))
        if not (reference := on_reference(runs.REFERENCE)).updates:
            return _no_update(ours, reference)
        log.info("Measuring the reference's own noise")
        noise = on_reference(runs.NOISE, 1)
        replay = _side(ours, root, options, options.updates, options.seed)
        return _judge(ours, replay, root, (reference, noise), confirm, notes, side)


def replay(path: Path, script: Sequence[str], options: Options) -> Outcome:
    """Runs a script under `harness.legacy`, and compares it with the recording at `path`."""
    with _workspace(options) as root:
        index = recording.unpack(path, root)
        with recording.reading(path):
            reference, noise, *coarse = (History(Notes.read(str(root / x))) for x in recording.RUNS)
            # Judging the recording against itself reads all of it, before any run is spent.
            Judgement(Runs(reference, noise, coarse, noise)).verdict()
            ours = under_legacy(script, reference.notes.data["tensorflow"])
            notes = []
            if index["sha256"] != recorder.script_digest(list(script)):
                notes = [f"The recording is of another file, or version, named {index['script']}."]
        side = _side(ours, root, options, index["updates"], index["seed"])
        return _judge(ours, side, root, (reference, noise), lambda update: coarse, notes)


def _judge(
    command: Command,
    side: runs.Side,
    root: Path,
    recorded: tuple[History, History],
    confirm: Callable[[int], list[History]],
    notes: Sequence[str],
    reference: runs.Side | None = None,
) -> Outcome:
    """Replays the reference on our side, and looks further into any difference.

    Args:
        command: Our side's command.
        side: What runs it.
        root: The directory of all runs.
        recorded: The reference, and the run that measures its noise.
        confirm: Returns the coarsely nudged runs, traced at the given update if that can be done.
        notes: Sentences for the outcome.
        reference: What runs the reference, or None if there is only a recording of it.
    """
    log.info("Replaying it under harness")
    failure, found = "", None
    try:
        ours = History(side.run(OURS))
    except runs.ScriptFailed as error:
        failure, ours = str(error), History(Notes.read(str(root / OURS)))
    judged = Judgement(Runs(*recorded, (), ours), failure)
    if judged.first_update and not failure:
        coarse = confirm(judged.first_update)
        judged = Judgement(Runs(*recorded, coarse, ours))
        if judged.may_be_a_tie():
            if reference is None:
                notes = [*notes, ties.UNCHECKED]
            elif again := ties.without_tie(judged, reference, side):
                notes = [*notes, ties.note(judged)]
                return presenting.outcome(_subject(command), again, None, notes)
        trace = coarse[0].notes.data["trace"]
        if trace and trace["update"] == judged.first_update:
            log.info("Looking for the first op that differs")
            differing = {judged.changes.ours[x.index] for x in judged.first_differences()}
            with contextlib.suppress(runs.ScriptFailed):
                traced = History(side.run(OURS_TRACED, traced_update=trace["update"]))
                found = parting.find(coarse, traced, differing)
    return presenting.outcome(_subject(command), judged, found, notes)


@contextlib.contextmanager
def _workspace(options: Options) -> Iterator[Path]:
    """Yields a new directory for the runs, which holds the zip file that watches them.

    It lies beside the results, since the runs' checkpoints may be too large for /tmp.
    """
    prefix = "runs-" if options.keep_runs else ".runs-"
    root = Path(tempfile.mkdtemp(prefix=prefix, dir=options.output_dir)).absolute()
    try:
        with runs.exiting_on_signals():
            recording.write_recorder(root / "probe.pyz")
            yield root
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise InputError(
            f"--output_dir={options.output_dir} has no room for the runs, which hold the weights "
            "and the script's checkpoints. Pass a directory on a larger disk."
        ) from None
    finally:
        if options.keep_runs:
            log.info("The runs, and what each printed, are kept in %s", root)
        else:
            shutil.rmtree(root, ignore_errors=True)


def _side(
    command: Command,
    root: Path,
    options: Options,
    updates: int,
    seed: int,
    is_reference: bool = False,
) -> runs.Side:
    settings = Settings(
        list(command.script), str(root), is_reference, updates, seed, door=command.door
    )
    python = [*command.python, str(root / "probe.pyz")]
    return runs.Side(python, settings, options.timeout, command.environment)


def _subject(command: Command) -> str:
    return recorder.script_name(list(command.script))


def _no_update(command: Command, reference: History) -> Outcome:
    finding = (
        "It ran to its end without changing a variable by its gradient. The processes that it "
        "starts are not watched."
    )
    if not reference.notes.data["tensorflow"]:
        finding = "It never imported TensorFlow. If it starts another script, name that one."
    summary = "The script made no update on the reference. Pass the flags that make it train."
    return Outcome("job", _subject(command), Verdict.INCONCLUSIVE, summary, [finding])


def _reference_error(command: Command, name: str, failure: str) -> InputError:
    when = "" if name == runs.REFERENCE else " when it is run again, with nudged weights"
    remedy = "Make it run there first."
    if missing := re.search(r"No module named '([\w.]+)'", failure):
        remedy = environment.how_to_add_packages(Path(command.python[0]), missing[1])
    return InputError(
        masking.masked_message(
            f"{_subject(command)} fails on the reference{when}: {failure}\n{remedy}"
        )
    )
