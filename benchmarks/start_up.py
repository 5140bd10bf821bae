"""How long a user waits: for help, for a flag error, and for the first training step."""

import functools
import statistics
import subprocess
import sys
import time

from benchmarks import contest
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import Bench, Command
from benchmarks.common import Failure
from benchmarks.figures import Figure, ratios
from harness.programs import PROGRAMS

# The exit code that each is to have.
_QUESTIONS = {"--help": 0, "--flagfile=": 2}


def answers(setup: Bench) -> list[Figure]:
    """--help and a flag error, for every program"""
    figures = []
    for word in _QUESTIONS:
        asks = {name: functools.partial(_answer_seconds, name, word) for name in PROGRAMS}
        seconds = contest.alternate(asks, setup.rounds())
        slowest = max(seconds, key=lambda name: statistics.median(seconds[name]))
        label = f"{word}: the slowest of {len(seconds)} programs ({slowest}), s"
        figures.append(Figure(label, seconds[slowest], under=1))
    return figures


def first_step(setup: Bench) -> list[Figure]:
    """From the command to the end of BERT-Base's first step; the original saves step 0 before it"""
    flags = jobs.flags(setup, jobs.random_records(setup))
    starts = {
        "ours": lambda: _first_step(jobs.ours(setup.directory(), *flags, "--nobenchmark")),
        "theirs": lambda: _first_step(setup.google("run_pretraining", *flags)),
    }
    seconds = contest.alternate(starts, setup.rounds())
    return [
        Figure("harness, s", seconds["ours"], digits=1),
        Figure("Google's original, s", seconds["theirs"], digits=1),
        Figure("Ours over the original's", ratios(seconds["ours"], seconds["theirs"]), under=1),
    ]


def _answer_seconds(program: str, word: str) -> float:
    command, began = [sys.executable, "-m", f"harness.{program}", word], time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != _QUESTIONS[word]:
        raise Failure.of(command, done.stdout)
    return time.perf_counter() - began


def _first_step(command: Command) -> float:
    with contest.Contestant(command) as job:
        job.steps(1)
        return time.perf_counter() - job.started
