"""The cost of training on 2 ranks, each on a core of its own: the all-reduce, and waiting."""

import contextlib
import functools
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import contest, processes
from benchmarks.bench import Bench, Skipped
from benchmarks.contest import Contestant
from benchmarks.figures import Figure, ratios
from benchmarks.processes import Command
from benchmarks.sections import bert_jobs as jobs
from harness.data.balancing import BalancedSource
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example
from harness.data.input import Input
from harness.data.sources import open_source
from harness.data.streams import Batches, Position, Share
from harness.host import hardware, launchers
from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain.spec import schema
from tools import two_hosts

# The sizes of the section `balance`.
_ACCUMULATION, _BATCH, _UPDATES = 4, 4, 200
# The heap grows over the first steps.
_WARM_UP_STEPS = 4
_BERT_BASE_BYTES = 440_425_712
# The backward pass's share of a step, by its FLOPs.
_BACKWARD_SHARE = 2 / 3
# Each rank's batch. It is large because the all-reduce uses the core too, which nothing can hide.
_OVERLAP_BATCH = 16
_LAUNCHER = processes.program("launch", "-np", "2")


def ranks(setup: Bench) -> Iterator[Figure]:
    """Times BERT-Base on 2 ranks at batch 8 each, against 2 unrelated jobs and against 1 rank."""
    records = jobs.random_records(setup)
    with (
        _unrelated(setup, records, jobs.BATCH) as unrelated,
        _pair(setup, records, jobs.BATCH, _LAUNCHER) as pair,
    ):
        # Cores that share a cache or their arithmetic units slow even unrelated jobs down.
        groups = {"pair": [pair], "unrelated": unrelated, "single": unrelated[:1]}
        seconds = _alternate(groups, setup.rounds(9))
    of_unrelated = ratios(seconds["unrelated"], seconds["pair"], 100)
    of_single = ratios(seconds["single"], seconds["pair"], 100)
    yield Figure("A step of 1 rank, s", seconds["single"])
    yield Figure("A step of 2 unrelated jobs side by side, s", seconds["unrelated"])
    yield Figure("A step of 2 ranks, s", seconds["pair"])
    yield Figure("Share of the unrelated jobs' speed, %", of_unrelated, 95, form=".0f")
    yield Figure("Share of twice 1 rank's speed, %", of_single, 90, form=".0f")


def exchange(setup: Bench) -> Iterator[Figure]:
    """Times the all-reduce of BERT-Base's gradients alone, under MPI and under Gloo."""
    _require_ranks()
    from harness.cluster.horovod_backend import import_horovod

    size = _BERT_BASE_BYTES // (100 if setup.quick else 1)
    for transport in ("mpi", "gloo") if import_horovod().mpi_built() else ("gloo",):
        command = [*_LAUNCHER, f"--{transport}", *_bare_exchange(size)]
        with Contestant(command, 2) as whole, Contestant([*command, "--fp16_allreduce"], 2) as half:
            rates = contest.race({"whole": whole, "half": half}, size, setup.rounds(5))
        yield Figure(f"{transport}, MB/s", [rate / 1e6 for rate in rates["whole"]], form=".0f")
        yield Figure("Speed with --fp16_allreduce", ratios(rates["half"], rates["whole"]))


def overlap(setup: Bench) -> Iterator[Figure]:
    """Measures how much of the all-reduce between 2 hosts is hidden behind the backward pass.

    The hosts are network namespaces. Their link is slowed until the all-reduce alone, under Gloo,
    takes half as long as BERT-Base's backward pass.
    """
    if not two_hosts.are_possible():
        raise Skipped(two_hosts.NEEDS)
    records, size = jobs.random_records(setup), _BERT_BASE_BYTES // (100 if setup.quick else 1)
    with (
        two_hosts.TwoHosts(setup.directory()) as hosts,
        _unrelated(setup, records, _OVERLAP_BATCH) as unrelated,
        _pair(setup, records, _OVERLAP_BATCH, [*hosts.on_both()]) as pair,
        Contestant([*hosts.on_both(), *_bare_exchange(size)], 2) as bare,
    ):
        backward = _BACKWARD_SHARE * statistics.median(_step(unrelated) for _ in range(3))
        bare.steps(1)
        hosts.limit(size / (backward / 2))
        groups = {"slow": [pair], "alone": [bare], "unrelated": unrelated}
        seconds = _alternate(groups, setup.rounds(7))
    added = [a - b for a, b in zip(seconds["slow"], seconds["unrelated"], strict=True)]
    hidden = [100 - share for share in ratios(added, seconds["alone"], 100)]
    yield Figure("A step of 2 unrelated jobs side by side, s", seconds["unrelated"])
    yield Figure("The all-reduce alone, s", seconds["alone"])
    yield Figure("A step of 2 ranks, s", seconds["slow"])
    yield Figure("Share of the all-reduce that is hidden, %", hidden, 70, form=".0f")


def balance(setup: Bench) -> Iterator[Figure]:
    """Counts how many more real tokens the busier of 2 ranks gets than the mean, in an update.

    An update is 4 batches of 4 records, each with 32 to 96 real tokens. Each round has a new seed.
    """
    records = jobs.random_records(setup, real=jobs.half_padded(jobs.LENGTH))
    config = BertConfig.read(str(jobs.config_file(setup)))
    layout = schema(config, jobs.LENGTH, jobs.PREDICTIONS[jobs.LENGTH])

    def excess(feature: str | None, seed: int) -> float:
        """Returns that excess in percent, over whole updates, since ranks meet once in each."""
        wanted = Input(FilePatterns("the records", str(records)), layout, _BATCH)
        source = open_source(wanted, CorruptRecordLimit(0))
        source = BalancedSource(source, feature) if feature else source
        streams = [source.training_batches(Position(seed), _BATCH, Share(n, 2)) for n in (0, 1)]
        updates = [[_tokens_of_update(stream) for stream in streams] for _ in range(_UPDATES)]
        return 100 * (2 * sum(map(max, updates)) / sum(map(sum, updates)) - 1)

    for flag, feature in (("Default", None), ("--balance_tokens", "input_mask")):
        found = [excess(feature, seed) for seed in range(setup.rounds())]
        yield Figure(f"{flag}: over the mean, %", found)


def _tokens_of_update(stream: Batches) -> int:
    records = (r for batch in itertools.islice(stream, _ACCUMULATION) for r in batch.records)
    return sum(sum(example.decode(record.payload)["input_mask"][1]) for record in records)


def _require_ranks() -> None:
    if hardware.usable_cores() < 2 or not launchers.has_horovod():
        raise Skipped("it needs 2 cores and Horovod ('python -m harness.install_horovod')")


def _bare_exchange(size: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.contestants.bare_exchange", str(size)]


@contextlib.contextmanager
def _unrelated(setup: Bench, records: Path, batch: int) -> Iterator[list[Contestant]]:
    """Yields two warmed-up jobs of one rank, each on a core of its own."""
    _require_ranks()
    flags = jobs.flags(setup, records, batch=batch)
    commands = {str(n): jobs.ours(setup.directory(), *flags, first_core=n) for n in (0, 1)}
    with contest.entered(commands) as both:
        _step(list(both.values()), _WARM_UP_STEPS)
        yield list(both.values())


@contextlib.contextmanager
def _pair(setup: Bench, records: Path, batch: int, launcher: Command) -> Iterator[Contestant]:
    """Yields a warmed-up job of two ranks, each on a core of its own and with `batch` records."""
    flags = jobs.flags(setup, records, batch=2 * batch)
    with Contestant([*launcher, *jobs.ours(setup.directory(), *flags, first_core=0)], 2) as pair:
        pair.steps(_WARM_UP_STEPS)
        yield pair


def _alternate(groups: dict[str, list[Contestant]], rounds: int) -> dict[str, list[float]]:
    """Returns the seconds of a step of each group of jobs, by round."""
    return contest.alternate({x: functools.partial(_step, groups[x]) for x in groups}, rounds)


def _step(group: Sequence[Contestant], count: int = 1) -> float:
    """Steps all the jobs at the same time, and returns the slowest one's mean seconds a step."""
    with ThreadPoolExecutor() as pool:
        return max(pool.map(lambda job: statistics.fmean(job.steps(count)), group))
