"""Prints the benchmark's results as a table or JSON, and chooses the settings to recommend."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from harness import masking
from harness.benchmark.grid import Settings
from harness.benchmark.sweep import Outcome, Sweep, describe
from harness.logs.text import plain
from harness.report import bottleneck, documents, formatting, terminal
from harness.report.summary import Summary

# Trials within this fraction of the fastest count as tied, since repeated timings vary as much.
TOLERANCE = 0.03

_HEADINGS = (
    *("Batch", "Precision", "XLA", "Ranks", "Global batch", "Throughput", "p10 to p90"),
    *("Update p50, ms", "Of peak", "Input wait", "All-reduce"),
)


def recommend(outcomes: Sequence[Outcome]) -> tuple[Settings, Summary]:
    """Returns the settings and results of the simplest trial that is within 3% of the fastest.

    It prefers float32, then fewer ranks, then a smaller batch, and then no XLA. `outcomes` has the
    result of each benchmark trial. Failed trials are ignored, and at least one must have succeeded.
    """
    timed = [(x.settings, x.summary) for x in outcomes if x.summary]
    enough = (1 - TOLERANCE) * max(run.train.throughput or 0 for _, run in timed)
    return min(
        ((tried, run) for tried, run in timed if (run.train.throughput or 0) >= enough),
        key=lambda x: (x[0].precision != "float32", x[0].ranks, x[0].batch_size, x[0].xla),
    )


def as_json(sweep: Sweep, outcomes: Sequence[Outcome]) -> str:
    """Returns the results of all trials, and the recommended settings, as a JSON document.

    `sweep` is the training command that was timed, and `outcomes` has the result of each trial.
    """
    best, run = recommend(outcomes)
    recommended = {**best._asdict(), "flags": _flags(best, run)}
    trials = [{**x.settings._asdict(), "failure": x.failure, **_figures(x)} for x in outcomes]
    return documents.versioned_json(
        {"program": sweep.program, "trials": trials, "recommended": recommended}
    )


def _figures(outcome: Outcome) -> dict[str, Any]:
    whole = dataclasses.asdict(outcome.summary) if outcome.summary else {}
    kept = ("unit", "global_batch", "train", "time_shares", "flops_per_second", "share_of_peak")
    return {key: whole.get(key) for key in kept}


def show(sweep: Sweep, outcomes: Sequence[Outcome]) -> None:
    """Prints a table of the trials, any failures, the recommended command and its bottleneck.

    `sweep` is the training command that was timed, and `outcomes` has the result of each trial.
    """
    best, run = recommend(outcomes)
    table, out = terminal.table(_HEADINGS), terminal.console()
    for outcome in outcomes:
        table.add_row(*_cells(outcome), style="bold" if outcome.settings == best else None)
    out.print(table, "")
    launcher = ["horovodrun", "-np", str(best.ranks)] if best.ranks > 1 else []
    masking.remember(shlex.join(sweep.arguments))
    given = map(masking.masked, sweep.arguments)
    program = ["python", "-m", f"harness.{sweep.program}", *given, *_flags(best, run)]
    lines = [
        *(f"Failed with {describe(x.settings)}: {x.failure}" for x in outcomes if x.failure),
        f"Recommended: {describe(best)}, at {formatting.rate(run.train.throughput, run.unit)}.",
        f"  {plain(shlex.join([*launcher, *program]))}",
        bottleneck.sentence(run),
    ]
    if len({x.summary.global_batch for x in outcomes if x.summary}) > 1:
        lines.append(
            f"The recommended global batch size is {run.global_batch}. Changing the global batch "
            "size changes what the model learns, unless --num_accumulation_steps makes up for it."
        )
    out.print(*lines, sep="\n", soft_wrap=True)


def _flags(settings: Settings, run: Summary) -> list[str]:
    return [f"--{run.parameters['batch_flag']}={settings.batch_size}", *settings.flags()]


def _cells(outcome: Outcome) -> list[str]:
    (batch, precision, xla, ranks), run = outcome.settings, outcome.summary
    tried = [str(batch), precision, "on" if xla else "off", str(ranks)]
    if run is None:
        return [*tried, formatting.ABSENT, "failed"]
    shares = (run.share_of_peak, run.time_shares.input_wait, run.time_shares.all_reduce)
    return [
        *tried,
        str(run.global_batch),
        formatting.rate(run.train.throughput, run.unit),
        formatting.spread(run.train),
        formatting.figure(run.train.latency_ms.get("p50")),
        *map(formatting.percent, shares),
    ]
