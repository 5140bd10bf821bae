"""Two ranks on a core each, against one rank on one core."""

import functools
import itertools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import bench, contest
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import Bench, Skipped
from benchmarks.figures import Figure, ratios
from benchmarks.scaling import Ring
from harness.bundle import Input
from harness.cluster import launchers
from harness.data import example
from harness.data.damage import DamageBudget
from harness.data.discovery import FilePatterns
from harness.data.sources import open_source
from harness.data.streams import Batches, Position, Share
from harness.models.bert.pretrain import schema
from harness.training import host

ACCUMULATION, BATCH = 4, 4
_UPDATES = 200
_ESTIMATED_RANKS = (8, 64, 512)


def ranks(setup: Bench) -> list[Figure]:
    """2 ranks against 1, on a core each: BERT-Base, batch 4 a rank, accumulation 4, Gloo"""
    records, run = jobs.random_records(setup), setup.directory()
    with (
        _job(setup, records, run, 2) as pair,
        _job(setup, records, setup.directory(), 1) as single,
        _job(setup, records, setup.directory(), 1, core=1) as neighbour,
    ):
        # Cores that share a cache or their arithmetic units slow even unrelated jobs down.
        groups = {"pair": [pair], "single": [single], "unrelated": [single, neighbour]}
        seconds = _updates(groups, setup.rounds())
        pair.finish()
    timing = bench.last_timing(run)
    # The slower rank's wait is the exchange alone. Two ranks each send one gradient's bytes.
    exchange = min(timing["all_reduce"]) / timing["updates"]
    size = timing["gradient_bytes"]
    ring = Ring(statistics.median(seconds["single"]) / ACCUMULATION, size, size / exchange)
    efficiency = ratios(seconds["single"], seconds["pair"], 100)
    ceiling = ratios(seconds["single"], seconds["unrelated"], 100)
    of_ceiling = ratios(seconds["unrelated"], seconds["pair"], 100)
    return [
        Figure("An update of 1 rank, s", seconds["single"]),
        Figure("An update of 2 ranks, s", seconds["pair"]),
        Figure("Share of twice 1 rank's speed, %", efficiency, 90, digits=0),
        Figure("An update of 2 unrelated jobs side by side, s", seconds["unrelated"]),
        Figure("Their share of twice 1 rank's speed, %", ceiling, digits=0),
        Figure("2 ranks' share of their speed, %", of_ceiling, digits=0),
        Figure("Gradient, MB", [size / 1e6], digits=0),
        Figure("All-reduce rate on this machine, MB/s", [ring.bytes_per_second / 1e6], digits=0),
        *(figure for count in _ESTIMATED_RANKS for figure in _estimates(ring, count)),
    ]


def balance(setup: Bench) -> list[Figure]:
    """The busier rank's real tokens in such updates, on records of 32 to 96; a seed a round"""
    records = jobs.random_records(setup, real=jobs.half_padded(jobs.LENGTH))
    layout = schema(setup.bert, jobs.LENGTH, jobs.PREDICTIONS[jobs.LENGTH])

    def excess(feature: str | None, seed: int) -> float:
        """Ranks meet once an update, so that is where a rank waits."""
        wanted = Input(
            FilePatterns("the records", str(records)), layout, BATCH, balanced_by=feature
        )
        source = open_source(wanted, DamageBudget(0))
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


def _estimates(ring: Ring, count: int) -> list[Figure]:
    label = f"ESTIMATE for a ring of {count} such ranks and links:"
    efficiency, needed = ring.efficiency(count, 1), ring.accumulation_above(0.9, count)
    return [
        Figure(f"{label} efficiency without accumulation, %", [100 * efficiency], digits=0),
        Figure(f"{label} accumulation that keeps it above 90%", [needed], digits=0),
    ]


def _job(setup: Bench, records: Path, run: Path, count: int, core: int = 0) -> contest.Contestant:
    if host.usable_cores() < 2 or not launchers.has_horovod():
        raise Skipped("it needs 2 cores and Horovod ('python -m harness.install_horovod')")
    flags = [
        *jobs.flags(setup, records, batch=count * BATCH),
        *(f"--num_accumulation_steps={ACCUMULATION}", "--allreduce_post_accumulation"),
    ]
    launcher = [sys.executable, "-m", "harness.launch", "--gloo", "-np", str(count)]
    command = jobs.ours(run, *flags, first_core=core)
    return contest.Contestant([*launcher, *command] if count > 1 else command, count)


def _updates(groups: dict[str, list[contest.Contestant]], rounds: int) -> dict[str, list[float]]:
    """The seconds of each group's update, by round. A group's jobs run at the same time."""

    def update(group: list[contest.Contestant]) -> float:
        with ThreadPoolExecutor() as pool:
            return max(pool.map(lambda job: sum(job.steps(ACCUMULATION)), group))

    updates = {name: functools.partial(update, group) for name, group in groups.items()}
    contest.alternate(updates, 1)
    return contest.alternate(updates, rounds)
