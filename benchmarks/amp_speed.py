"""`--amp` against float32: the speed, and the losses of the same steps."""

import statistics
import sys
from pathlib import Path

from benchmarks import bench, common, contest
from benchmarks import pretraining_jobs as jobs
from benchmarks.bench import Bench, Skipped
from benchmarks.figures import Figure, ratios
from harness.host import hardware

_MODES = {"float32": "--noamp", "--amp": "--amp"}
_TINY_STEPS = 300
_SMOOTHED_STEPS = 10


def amp(setup: Bench) -> list[Figure]:
    """--amp against float32: BERT-Base at batch 8 on text, from the same seed"""
    if not hardware.has_bfloat16():
        raise Skipped("this processor has no bfloat16 instructions, so --amp stays in float32")
    records = _text_records(setup)
    flags = [*jobs.flags(setup, records), "--learning_rate=1e-4", "--num_warmup_steps=4"]
    runs = {mode: setup.directory() for mode in _MODES}
    commands = {mode: jobs.ours(runs[mode], *flags, flag) for mode, flag in _MODES.items()}
    with contest.entered(commands) as contestants:
        rates = bench.race(contestants, jobs.BATCH, setup.rounds(5), dict.fromkeys(_MODES, (2, 2)))
    tiny_runs = {mode: _train_tiny(setup, records, flag) for mode, flag in _MODES.items()}
    return [
        *(Figure(f"{mode}, sequences/s", rates[mode]) for mode in _MODES),
        Figure("Speed against float32", ratios(rates["--amp"], rates["float32"]), 1.5),
        *_curves("BERT-Base", runs, 1),
        *_curves("Tiny BERT", tiny_runs, _SMOOTHED_STEPS),
    ]


def _text_records(setup: Bench) -> Path:
    records = setup.directory() / "records"
    files = (f"--input_file={setup.data('text')}", f"--vocab_file={setup.vocabulary}")
    flags = (f"--output_file={records}", "--dupe_factor=1", "--short_seq_prob=0")
    common.run([sys.executable, "-m", "harness.bert_data", *files, *flags])
    return records


def _train_tiny(setup: Bench, records: Path, mode: str) -> Path:
    """It is fast enough for a curve that falls a long way."""
    run, steps = setup.directory(), 2 * _SMOOTHED_STEPS if setup.quick else _TINY_STEPS
    flags = (f"--bert_config_file={common.TINY_CONFIG}", f"--output_dir={run}", "--benchmark")
    schedule = (f"--num_train_steps={steps}", f"--num_warmup_steps={steps // 10}")
    own = ("--learning_rate=1e-3", "--seed=1", "--force_xla", mode)
    common.run([*common.PRETRAIN, *jobs.flags(setup, records), *flags, *schedule, *own])
    return run


def _curves(model: str, runs: dict[str, Path], last_steps: int) -> list[Figure]:
    losses = {
        mode: [record["data"]["total_loss"] for record in common.logged_steps(run)]
        for mode, run in runs.items()
    }
    exact = losses["float32"]
    gap = max(abs(ratio - 100) for ratio in ratios(losses["--amp"], exact, 100))
    ends = {mode: statistics.mean(curve[-last_steps:]) for mode, curve in losses.items()}
    return [
        Figure(f"{model}: first loss", [exact[0]], digits=3),
        *(Figure(f"{model}: last loss, {mode}", [ends[mode]], digits=3) for mode in _MODES),
        Figure(f"{model}: largest gap in the losses of {len(exact)} steps, %", [gap], under=1),
    ]
