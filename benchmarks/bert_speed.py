"""BERT-Base pretraining in float32: against its peers, and against a bare session loop."""

from benchmarks import bench, contest, turns
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import HARNESS, HERE, PEAK, Bench
from benchmarks.figures import Figure, ratios

ORIGINAL, TORCH = "Google's original", "PyTorch transformers"
# At 8, the original alone needs most of a 16 GB machine.
_LONG_BATCH = 4


def full_length(setup: Bench) -> list[Figure]:
    """BERT-Base pretraining: batch 8, 128 real tokens, float32"""
    flags, run = jobs.flags(setup, jobs.random_records(setup)), setup.directory()
    torch: bench.Command = [HERE / "torch_bert.py", "pretrain", setup.bert_file, str(jobs.BATCH)]
    commands = {
        ORIGINAL: setup.google("run_pretraining", *flags),
        HARNESS: jobs.ours(run, *flags),
        PEAK: bench.PEAK_COMMAND,
        TORCH: [setup.torch_python, *torch],
    }
    with contest.entered(commands) as contestants:
        rates = bench.race(contestants, jobs.BATCH, setup.rounds(5), {HARNESS: (2, 1)})
        memory = _memory(contestants)
        contestants[HARNESS].finish()
    speeds = bench.rate_figures(rates, "sequences", {ORIGINAL: 1.7, TORCH: 1.5})
    return [*speeds, *bench.peak_figures(rates, run, 85), *memory]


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
    """The cost of hooks, logs and checks: one BERT-Base session, with and without them"""
    flags = jobs.flags(setup, jobs.random_records(setup))
    with contest.Contestant(jobs.ours(setup.directory(), *flags)) as job:

        def step(order: str) -> float:
            return job.steps(1, order)[0]

        kinds = {"whole": lambda: step(turns.STEP), "bare": lambda: step(turns.BARE_STEP)}
        contest.alternate(kinds, 1)  # The session prepares each set of fetches once.
        seconds = contest.alternate(kinds, setup.rounds(9))
    costs = [ratio - 100 for ratio in ratios(seconds["whole"], seconds["bare"], 100)]
    return [
        Figure("A step of the harness, s", seconds["whole"], digits=3),
        Figure("A bare session.run of its train op, s", seconds["bare"], digits=3),
        Figure("Cost of the harness, %", costs, under=2, digits=1),
    ]


def _memory(contestants: dict[str, contest.Contestant]) -> list[Figure]:
    return [
        Figure(f"{name}, peak GB", [contestants[name].peak_gigabytes()], digits=1)
        for name in (HARNESS, ORIGINAL)
    ]
