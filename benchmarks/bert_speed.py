"""BERT-Base pretraining in float32: against its peers, and against a bare session loop."""

import statistics

from benchmarks import bench, common, contest, turns
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import FASTER_TORCH, HARNESS, PEAK, TORCH, Bench
from benchmarks.figures import Figure, ratios

ORIGINAL = "Google's original"
# At 8, the original alone needs most of a 16 GB machine.
_LONG_BATCH = 4
_TINY_STEPS = 50


def full_length(setup: Bench) -> list[Figure]:
    """BERT-Base pretraining: batch 8, 128 real tokens, float32"""
    flags, run = jobs.flags(setup, jobs.random_records(setup)), setup.directory()
    commands = {
        ORIGINAL: setup.google("run_pretraining", *flags),
        HARNESS: jobs.ours(run, *flags),
        PEAK: bench.PEAK_COMMAND,
        TORCH: setup.torch("torch_bert.py", "pretrain", setup.bert_file, str(jobs.BATCH)),
    }
    with contest.entered(commands) as contestants:
        rates = bench.race(contestants, jobs.BATCH, setup.rounds(5))
        memory = _memory(contestants)
        contestants[HARNESS].finish()
    speeds = bench.rate_figures(rates, "sequences", {ORIGINAL: 1.8, FASTER_TORCH: 1.7})
    return [*speeds, *bench.peak_figures(rates, run, 90), *memory]


def half_padded(setup: Bench) -> list[Figure]:
    """BERT-Base pretraining: batch 4, length 512 with 128 to 384 real tokens, float32"""
    records = jobs.random_records(setup, 512, jobs.half_padded(512))
    flags = jobs.flags(setup, records, 512, _LONG_BATCH)
    commands = {
        ORIGINAL: setup.google("run_pretraining", *flags),
        HARNESS: jobs.ours(setup.directory(), *flags),
    }
    with contest.entered(commands) as contestants:
        # Our steps differ in shape and length, and each new shape is compiled.
        rates = bench.race(contestants, _LONG_BATCH, setup.rounds(), {HARNESS: (6, 3)})
        return [*bench.rate_figures(rates, "sequences", {ORIGINAL: 3}), *_memory(contestants)]


def overhead(setup: Bench) -> list[Figure]:
    """The cost of hooks, logs and checks: one session, with and without them"""
    flags = jobs.flags(setup, jobs.random_records(setup))
    whole, bare = _whole_and_bare(setup, flags, steps=1)
    # Their work is the same for any size of model, and a short step has less noise to hide it.
    tiny = [*flags, f"--bert_config_file={common.TINY_CONFIG}"]
    pairs = zip(*_whole_and_bare(setup, tiny, _TINY_STEPS), strict=True)
    added = [with_hooks - without for with_hooks, without in pairs]
    direct = [ratio - 100 for ratio in ratios(whole, bare, 100)]
    return [
        Figure("A BERT-Base step of the harness, s", whole, digits=3),
        Figure("A bare session.run of its train op, s", bare, digits=3),
        Figure("Their difference, %", direct, under=2, digits=1),
        Figure("Added to a step of a tiny BERT, ms", [1000 * seconds for seconds in added]),
        Figure("That over BERT-Base's bare step, %", ratios(added, bare, 100), under=2),
    ]


def _whole_and_bare(setup: Bench, flags: list[str], steps: int) -> tuple[list[float], list[float]]:
    """The seconds of a round's mean step, with the hooks and without."""
    with contest.Contestant(jobs.ours(setup.directory(), *flags)) as job:
        kinds = {
            order: lambda order=order: statistics.mean(job.steps(steps, order))
            for order in (turns.STEP, turns.BARE_STEP)
        }
        contest.alternate(kinds, 1)  # The session prepares each set of fetches once.
        seconds = contest.alternate(kinds, setup.rounds(9))
    return seconds[turns.STEP], seconds[turns.BARE_STEP]


def _memory(contestants: dict[str, contest.Contestant]) -> list[Figure]:
    return [
        Figure(f"{name}, peak GB", [contestants[name].peak_gigabytes()], digits=1)
        for name in (HARNESS, ORIGINAL)
    ]
