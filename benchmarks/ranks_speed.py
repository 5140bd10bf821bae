"""Two ranks on a core each, against two unrelated jobs on the same cores."""

import contextlib
import functools
import itertools
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import bench, contest, scaling
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import Bench, Skipped
from benchmarks.contest import Contestant
from benchmarks.figures import Figure, ratios
from harness.data.balancing import BalancedSource
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example
from harness.data.input import Input
from harness.data.sources import open_source
from harness.data.streams import Batches, Position, Share
from harness.host import hardware, launchers
from harness.models.bert.pretrain.spec import schema
from tools import two_hosts

ACCUMULATION, BATCH = 4, 4
_UPDATES = 200
# The heap grows over the first steps.
_WARM_UP_STEPS = 4
_BERT_BASE_BYTES = 440_425_712
# A rank's. The exchange itself takes some of the core, which no overlap can hide.
_OVERLAP_BATCH = 16
_LAUNCHER = (sys.executable, "-m", "harness.launch", "-np", "2")


def ranks(setup: Bench) -> list[Figure]:
    """2 ranks on a core each, as horovodrun starts them: BERT-Base, batch 8 a rank"""
    records = jobs.random_records(setup)
    with (
        _unrelated(setup, records, jobs.BATCH) as unrelated,
        _pair(setup, records, jobs.BATCH, _LAUNCHER) as pair,
    ):
        # Cores that share a cache or their arithmetic units slow even unrelated jobs down.
        groups = {"pair": [pair], "unrelated": unrelated, "single": unrelated[:1]}
        measures = {name: functools.partial(_step, group) for name, group in groups.items()}
        seconds = contest.alternate(measures, setup.rounds(9))
    of_unrelated = ratios(seconds["unrelated"], seconds["pair"], 100)
    of_single = ratios(seconds["single"], seconds["pair"], 100)
    return [
        Figure("A step of 1 rank, s", seconds["single"]),
        Figure("A step of 2 unrelated jobs side by side, s", seconds["unrelated"]),
        Figure("A step of 2 ranks, s", seconds["pair"]),
        Figure("Share of the unrelated jobs' speed, %", of_unrelated, 95, digits=0),
        Figure("Share of twice 1 rank's speed, %", of_single, 90, digits=0),
    ]


def exchange(setup: Bench) -> list[Figure]:
    """The all-reduce of BERT-Base's gradients alone, between 2 ranks of one host"""
    _require_ranks()
    from harness.cluster.horovod_backend import import_horovod

    size, figures = _BERT_BASE_BYTES // (100 if setup.quick else 1), []
    for transport in ("mpi", "gloo") if import_horovod().mpi_built() else ("gloo",):
        command = [*_LAUNCHER, f"--{transport}", *_bare_exchange(size)]
        with Contestant(command, 2) as whole, Contestant([*command, "--fp16_allreduce"], 2) as half:
            rates = bench.race(
                {"whole": whole, "half": half}, size, setup.rounds(5), {"whole": (2, 1)}
            )
        figures += [
            Figure(f"{transport}, MB/s", [rate / 1e6 for rate in rates["whole"]], digits=0),
            Figure("Speed of --fp16_allreduce against that", ratios(rates["half"], rates["whole"])),
        ]
    return figures


def overlap(setup: Bench) -> list[Figure]:
    """2 hosts, whose link makes the exchange half as long as the backward pass: BERT-Base, Gloo"""
    if not two_hosts.are_possible():
        raise Skipped(two_hosts.NEEDS)
    records = jobs.random_records(setup)
    size = _BERT_BASE_BYTES // (100 if setup.quick else 1)
    with (
        two_hosts.TwoHosts(setup.directory()) as hosts,
        _unrelated(setup, records, _OVERLAP_BATCH) as unrelated,
        _pair(setup, records, _OVERLAP_BATCH, hosts.on_both()) as pair,
        Contestant([*hosts.on_both(), *_bare_exchange(size)], 2) as bare,
    ):
        backward = scaling.BACKWARD_SHARE * statistics.median(_step(unrelated) for _ in range(3))
        bare.steps(1)
        hosts.limit(size / (backward / 2))
        measures = {
            "slow": functools.partial(_step, [pair]),
            "alone": functools.partial(_step, [bare]),
            "unrelated": functools.partial(_step, unrelated),
        }
        seconds = contest.alternate(measures, setup.rounds(7))
    added = [a - b for a, b in zip(seconds["slow"], seconds["unrelated"], strict=True)]
    hidden = [100 - share for share in ratios(added, seconds["alone"], 100)]
    return [
        Figure("A step of 2 unrelated jobs side by side, s", seconds["unrelated"]),
        Figure("The exchange alone, s", seconds["alone"]),
        Figure("A step of 2 ranks, s", seconds["slow"]),
        Figure("Share of the exchange that is hidden, %", hidden, 70, digits=0),
        *scaling.estimates(max(0, min(1, statistics.median(hidden) / 100))),
    ]


def balance(setup: Bench) -> list[Figure]:
    """The busier of 2 ranks' real tokens in 4 batches of 4 records of 32 to 96; a seed a round"""
    records = jobs.random_records(setup, real=jobs.half_padded(jobs.LENGTH))
    layout = schema(setup.bert, jobs.LENGTH, jobs.PREDICTIONS[jobs.LENGTH])

    def excess(feature: str | None, seed: int) -> float:
        """Ranks meet once an update, so that is where a rank waits."""
        wanted = Input(FilePatterns("the records", str(records)), layout, BATCH)
        source = open_source(wanted, CorruptRecordLimit(0))
        source = BalancedSource(source, feature) if feature else source
        streams = [source.training_batches(Position(seed), BATCH, Share(n, 2)) for n in (0, 1)]
        updates = [[_tokens_of_update(stream) for stream in streams] for _ in range(_UPDATES)]
        return 100 * (2 * sum(map(max, updates)) / sum(map(sum, updates)) - 1)

    return [
        Figure(f"{flag}: over the mean, %", [excess(feature, n) for n in range(setup.rounds())])
        for flag, feature in (("Default", None), ("--balance_tokens", "input_mask"))
    ]


def _tokens_of_update(stream: Batches) -> int:
    records = (r for batch in itertools.islice(stream, ACCUMULATION) for r in batch.records)
    return sum(sum(example.decode(record.payload)["input_mask"][1]) for record in records)


def _require_ranks() -> None:
    if hardware.usable_cores() < 2 or not launchers.has_horovod():
        raise Skipped("it needs 2 cores and Horovod ('python -m harness.install_horovod')")


def _bare_exchange(size: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.bare_exchange", str(size)]


@contextlib.contextmanager
def _unrelated(setup: Bench, records: Path, batch: int) -> Iterator[list[Contestant]]:
    _require_ranks()
    flags = jobs.flags(setup, records, batch=batch)
    commands = {str(n): jobs.ours(setup.directory(), *flags, first_core=n) for n in (0, 1)}
    with contest.entered(commands) as both:
        _step(list(both.values()), _WARM_UP_STEPS)
        yield list(both.values())


@contextlib.contextmanager
def _pair(setup: Bench, records: Path, batch: int, launcher: Sequence[str]) -> Iterator[Contestant]:
    flags = jobs.flags(setup, records, batch=2 * batch)
    with Contestant([*launcher, *jobs.ours(setup.directory(), *flags, first_core=0)], 2) as pair:
        pair.steps(_WARM_UP_STEPS)
        yield pair


def _step(group: Sequence[Contestant], count: int = 1) -> float:
    """The seconds of the slowest of jobs that run at the same time."""
    with ThreadPoolExecutor() as pool:
        return max(pool.map(lambda job: statistics.fmean(job.steps(count)), group))
