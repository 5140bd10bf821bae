"""How long a user waits: for help, for a flag error, and for the first training step."""

import functools
import statistics
import subprocess
import sys
import time

from benchmarks import common, contest
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import Bench, Command
from benchmarks.bert_speed import ORIGINAL
from benchmarks.common import Failure
from benchmarks.figures import Figure, ratios
from harness.registry import PROGRAMS

# The exit code that each is to have.
_QUESTIONS = {"--help": 0, "--flagfile=": 2}
_IMPORT, _BASE = "Importing TensorFlow", "BERT-Base"
_SHORT = "--num_train_steps=3"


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
    """From the command to the end of the first step; the original saves step 0 before it"""
    flags = jobs.flags(setup, jobs.random_records(setup))
    tiny = [*flags, f"--bert_config_file={common.TINY_CONFIG}"]

    def ours(*words: str) -> float:
        return _first_step(jobs.ours(setup.directory(), *words, "--nobenchmark"))

    common.run([*common.PRETRAIN, *tiny, f"--output_dir={(run := setup.directory())}", _SHORT])
    freeze = ("-m", "harness.freeze", f"--checkpoint={run}")
    starts = {
        _IMPORT: lambda: common.python_seconds("-c", "import harness.compat"),
        "A tiny BERT, in a run too short to compile for": lambda: ours(*tiny, _SHORT),
        "The same in a long run": lambda: ours(*tiny),
        "Freezing it": lambda: common.python_seconds(
            *freeze, f"--output_file={setup.directory()}/model.pb"
        ),
        _BASE: lambda: ours(*flags),
        ORIGINAL: lambda: _first_step(setup.google("run_pretraining", *flags)),
    }
    seconds = contest.alternate(starts, setup.rounds())
    importing, original = seconds.pop(_IMPORT), seconds.pop(ORIGINAL)
    return [
        Figure(f"{_IMPORT}, s", importing, digits=1),
        *(Figure(f"{x}, over that", ratios(found, importing)) for x, found in seconds.items()),
        Figure(f"{_BASE} over {ORIGINAL}", ratios(seconds[_BASE], original), under=1),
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
