"""How long a user waits: for help, for a flag error, and for the first training step."""

import functools
import statistics
import sys
import time
from collections.abc import Iterator

from benchmarks import contest, processes
from benchmarks.bench import Bench
from benchmarks.contest import ORIGINAL
from benchmarks.figures import Figure, ratios
from benchmarks.processes import Command, run_program
from benchmarks.sections import bert_jobs as jobs
from harness.registry import PROGRAMS

_IMPORT, _BASE = "Importing TensorFlow", "BERT-Base"
_SHORT = "--num_train_steps=3"


def help_time(setup: Bench) -> Iterator[Figure]:
    """Times `--help` and a flag error in every program, and reports the slowest program."""

    def ask(name: str, flag: str, status: int) -> float:
        return processes.run(processes.program(name, flag), status=status).seconds

    for flag, status in (("--help", 0), ("--flagfile=", 2)):
        asks = {name: functools.partial(ask, name, flag, status) for name in PROGRAMS}
        seconds = contest.alternate(asks, setup.rounds())
        slowest = max(seconds, key=lambda name: statistics.median(seconds[name]))
        label = f"{flag}: the slowest of {len(seconds)} programs ({slowest}), s"
        yield Figure(label, seconds[slowest], under=1)


def first_step(setup: Bench) -> Iterator[Figure]:
    """Times BERT from the command to the end of its first step, against importing TensorFlow.

    Google's original is timed too. It saves a checkpoint of step 0 before its first step.
    """
    flags, run = jobs.flags(setup, jobs.random_records(setup)), setup.directory()

    def ours(*words: str) -> float:
        return _first_step(jobs.ours(setup.directory(), *flags, *words, "--nobenchmark"))

    def freeze() -> float:
        return run_program("freeze", checkpoint=run, output_file=setup.directory() / "m.pb").seconds

    run_program("bert_pretrain", *flags, jobs.TINY, _SHORT, output_dir=run)
    launches = {
        _IMPORT: lambda: processes.run([sys.executable, "-c", "import harness.compat"]).seconds,
        "A tiny BERT, in a run too short to compile for": lambda: ours(jobs.TINY, _SHORT),
        "The same in a long run": lambda: ours(jobs.TINY),
        "Freezing it": freeze,
        _BASE: lambda: ours(),
        ORIGINAL: lambda: _first_step(jobs.google(setup, "run_pretraining", *flags)),
    }
    seconds = contest.alternate(launches, setup.rounds())
    importing, original = seconds.pop(_IMPORT), seconds.pop(ORIGINAL)
    yield Figure(f"{_IMPORT}, s", importing, form=".1f")
    yield from (Figure(f"{x}, over that", ratios(seconds[x], importing)) for x in seconds)
    yield Figure(f"{_BASE} over {ORIGINAL}", ratios(seconds[_BASE], original), under=1)


def _first_step(command: Command) -> float:
    with contest.Contestant(command) as job:
        job.steps(1)
        return time.perf_counter() - job.started
