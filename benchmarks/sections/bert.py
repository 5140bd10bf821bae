"""The speed of BERT: pretraining, fine-tuning, mixed precision and the creation of records."""

import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import contest, processes
from benchmarks.bench import Bench, Skipped
from benchmarks.contest import FASTER_TORCH, HARNESS, ORIGINAL, PEAK, TORCH, Contestant
from benchmarks.figures import Figure, ratios, single
from benchmarks.peers import turns
from benchmarks.processes import as_flags, run_program
from benchmarks.sections import bert_jobs as jobs
from harness.checkpoints import hub
from harness.data import records as record_files
from harness.host import hardware

# At batch 8 and length 512, the original alone needs most of a 16 GB machine.
_LONG_BATCH = 4
_MRPC_BATCH = 32
_PRECISIONS = {"float32": "--noamp", "--amp": "--amp"}
# The number of last steps over which a tiny BERT's loss is averaged.
_SMOOTHED_STEPS = 10
# Ours gets enough text to fill its workers. Google's, which is no faster on more, gets less.
_OUR_TEXT_BYTES, _THEIR_TEXT_BYTES = 10_000_000, 1_000_000


def bert(setup: Bench) -> list[Figure]:
    """Times pretraining without padding against Google's original, PyTorch and the matmul peak."""
    flags, run = jobs.flags(setup, jobs.random_records(setup)), setup.directory()
    commands = {
        ORIGINAL: jobs.google(setup, "run_pretraining", *flags),
        HARNESS: jobs.ours(run, *flags),
        PEAK: contest.PEAK_COMMAND,
        TORCH: setup.torch("torch_bert.py", "pretrain", jobs.config_file(setup), str(jobs.BATCH)),
    }
    with contest.entered(commands) as contestants:
        rates = contest.race(contestants, jobs.BATCH, setup.rounds(5))
        memory = _memory(contestants)
        contestants[HARNESS].finish()
    speeds = contest.rate_figures(rates, "sequences", {ORIGINAL: 1.8, FASTER_TORCH: 1.7})
    return [*speeds, *contest.peak_figures(rates, run, 90), *memory]


def bert_512(setup: Bench) -> list[Figure]:
    """Times pretraining at length 512, with 128 to 384 real tokens, against Google's original."""
    records = jobs.random_records(setup, 512, jobs.half_padded(512))
    flags = jobs.flags(setup, records, 512, _LONG_BATCH)
    commands = {
        ORIGINAL: jobs.google(setup, "run_pretraining", *flags),
        HARNESS: jobs.ours(setup.directory(), *flags),
    }
    with contest.entered(commands) as contestants:
        # Our steps differ in shape and length, and each new shape is compiled.
        rates = contest.race(contestants, _LONG_BATCH, setup.rounds(), {HARNESS: (6, 3)})
        return [*contest.rate_figures(rates, "sequences", {ORIGINAL: 3}), *_memory(contestants)]


def _memory(contestants: Mapping[str, Contestant]) -> list[Figure]:
    return [single(f"{x}, peak GB", contestants[x].peak_gigabytes()) for x in (HARNESS, ORIGINAL)]


def _vocabulary() -> Path:
    return hub.locate(jobs.PUBLISHED) / "vocab.txt"


def mrpc(setup: Bench) -> list[Figure]:
    """Times fine-tuning on MRPC against Google's original, and PyTorch padded batch by batch.

    All start from random weights, since the speed does not depend on them.
    """
    data, config, vocabulary = setup.data("mrpc"), jobs.config_file(setup), _vocabulary()
    flags = as_flags(data_dir=data, bert_config_file=config, vocab_file=vocabulary)
    flags += ["--task_name=mrpc", "--do_train", "--learning_rate=2e-5"]
    own = (f"--output_dir={setup.directory()}", "--benchmark", "--seed=1")
    inputs = (vocabulary.parent, data / "train.tsv")
    commands = {
        ORIGINAL: jobs.google(setup, "run_classifier", *flags),
        HARNESS: contest.ours("bert_classify", *flags, *own),
        TORCH: setup.torch("torch_bert.py", "classify", config, str(_MRPC_BATCH), *inputs),
    }
    with contest.entered(commands) as contestants:
        steps = {HARNESS: (3, 2), ORIGINAL: (1, 1)}
        rates = contest.race(contestants, _MRPC_BATCH, setup.rounds(), steps)
    return contest.rate_figures(rates, "pairs", {ORIGINAL: 3.8, FASTER_TORCH: None})


def amp(setup: Bench) -> Iterator[Figure]:
    """Compares the speed and the losses of `--amp` with float32, on real text and one seed."""
    if not hardware.has_bfloat16():
        raise Skipped("this processor has no bfloat16 instructions, so --amp stays in float32")
    records = setup.scratch / "records"
    files = as_flags(input_file=setup.data("text"), vocab_file=_vocabulary(), output_file=records)
    run_program("bert_data", *files, dupe_factor=1, short_seq_prob=0)
    flags, runs = jobs.flags(setup, records), {mode: setup.directory() for mode in _PRECISIONS}
    schedule = ("--learning_rate=1e-4", "--num_warmup_steps=4")
    commands = {x: jobs.ours(runs[x], *flags, *schedule, flag) for x, flag in _PRECISIONS.items()}
    with contest.entered(commands) as contestants:
        rates = contest.race(contestants, jobs.BATCH, setup.rounds(5), dict.fromkeys(runs, (2, 2)))
    yield from contest.rate_figures(rates, "sequences", {})
    yield Figure("Speed against float32", ratios(rates["--amp"], rates["float32"]), 1.5)
    yield from _loss_figures("BERT-Base", runs, 1)

    # A tiny BERT is fast enough for a loss that falls a long way.
    steps = 2 * _SMOOTHED_STEPS if setup.quick else 300
    flags += as_flags(num_train_steps=steps, num_warmup_steps=steps // 10, learning_rate="1e-3")
    flags += [jobs.TINY, "--benchmark", "--seed=1", "--force_xla"]
    runs = {mode: setup.directory() for mode in _PRECISIONS}
    for mode, flag in _PRECISIONS.items():
        run_program("bert_pretrain", *flags, flag, output_dir=runs[mode])
    yield from _loss_figures("Tiny BERT", runs, _SMOOTHED_STEPS)


def _loss_figures(model: str, runs: Mapping[str, Path], last_steps: int) -> Iterator[Figure]:
    losses = {x: [r["data"]["total_loss"] for r in processes.logged_steps(runs[x])] for x in runs}
    exact = losses["float32"]
    yield single(f"{model}: first loss", exact[0], form=".3f")
    for mode, curve in losses.items():
        last = statistics.mean(curve[-last_steps:])
        yield single(f"{model}: last loss, {mode}", last, form=".3f")
    gap = max(abs(ratio - 100) for ratio in ratios(losses["--amp"], exact, 100))
    yield single(f"{model}: largest gap in the losses of {len(exact)} steps, %", gap, under=1)


def overhead(setup: Bench) -> Iterator[Figure]:
    """Times a step with its hooks, logs and checks against a bare run of the same session."""
    flags = jobs.flags(setup, jobs.random_records(setup))
    whole, bare = _whole_and_bare(setup, flags, steps=1)
    # The hooks do the same work for any size of model, and a short step has less noise to hide it.
    pairs = zip(*_whole_and_bare(setup, [*flags, jobs.TINY], steps=50), strict=True)
    added = [with_hooks - without for with_hooks, without in pairs]
    direct = [ratio - 100 for ratio in ratios(whole, bare, 100)]
    yield Figure("A BERT-Base step of the harness, s", whole, form=".3f")
    yield Figure("A bare session.run of its train op, s", bare, form=".3f")
    yield Figure("Their difference, %", direct, under=2, form=".1f")
    yield Figure("Added to a step of a tiny BERT, ms", [1000 * seconds for seconds in added])
    yield Figure("That over BERT-Base's bare step, %", ratios(added, bare, 100), under=2)


def _whole_and_bare(setup: Bench, flags: list[str], steps: int) -> tuple[list[float], list[float]]:
    """Returns the mean seconds of a step in each round, with the hooks and without them."""
    with Contestant(jobs.ours(setup.directory(), *flags)) as job:
        kinds = {
            order: lambda order=order: statistics.mean(job.steps(steps, order))
            for order in (turns.STEP, turns.BARE_STEP)
        }
        contest.alternate(kinds, 1)  # The session prepares each set of fetches once.
        seconds = contest.alternate(kinds, setup.rounds(9))
    return seconds[turns.STEP], seconds[turns.BARE_STEP]


def bert_data(setup: Bench) -> list[Figure]:
    """Times `bert_data --large_corpus` against Google's `create_pretraining_data.py`.

    Ours gets 10 MB of text, and its start-up counts. Google's gets 1 MB, and its start-up does not.
    """
    text, output = setup.data("text").read_bytes() + b"\n", setup.scratch / "records"

    def flags(size: int) -> list[str]:
        corpus, size = setup.scratch / f"{size}.txt", size // 10 if setup.quick else size
        corpus.write_bytes((text * (size // len(text) + 1))[:size].rpartition(b"\n")[0])
        return as_flags(input_file=corpus, output_file=output, vocab_file=_vocabulary())

    def rate(seconds: float) -> float:
        return record_files.count(str(output)) / seconds

    ours = processes.program("bert_data", "--large_corpus", *flags(_OUR_TEXT_BYTES))
    theirs = setup.original("original_bert.py", "create_pretraining_data")
    with Contestant([*theirs, *flags(_THEIR_TEXT_BYTES)]) as google:
        programs = {
            HARNESS: lambda: rate(processes.run(ours).seconds),
            ORIGINAL: lambda: rate(google.steps()[0]),
        }
        rates = contest.alternate(programs, setup.rounds())
    return contest.rate_figures(rates, "records", {ORIGINAL: 10})
