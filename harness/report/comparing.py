"""Compares runs: which flags differ, how throughput scales with ranks, and which got slower."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.report.summary import Summary

# These entries of a PARAMETER record describe the attempt, and are not flags.
_NOT_FLAGS = {"attempt", "start_step", "log_version"}
# Output paths differ between any two runs, so they are not listed as differences.
_OUTPUTS = re.compile(
    r"(output|model|results|tensorboard|export|model_output|cached|log)_dir"
    r"|(dllog|log)_(path|filename)|raport_file"
)
# Flags that may differ between two runs that still count as the same job for scaling efficiency:
# those that follow from the number of ranks, the length, the learning rate, and logging.
_BESIDE_THE_JOB = re.compile(
    r"ranks|horovod|herring|seed|threads|batch|accumulation|learning_rate|^lr_|steps|_iter$|epochs"
    r"|log_|wandb|^do_|^keep_|^save_|step_offset"
)


@dataclass(frozen=True)
class Scaling:
    """A run's scaling efficiency: its throughput per rank, divided by that of a reference run.

    `reference` names the run of the same job on fewer ranks, and `reference_ranks` is their number.
    """

    efficiency: float
    reference: str
    reference_ranks: int


@dataclass(frozen=True)
class Change:
    """A run's throughput compared with that of the --baseline run.

    Attributes:
        run: The run's name.
        stage: "training" or "evaluation".
        baseline: The baseline's throughput, in examples per second.
        throughput: The run's throughput.
        slowdown: 1 - throughput / baseline, which is negative if the run is faster.
        is_regression: Whether `slowdown` exceeds --max_slowdown.
    """

    run: str
    stage: str
    baseline: float
    throughput: float
    slowdown: float
    is_regression: bool


def differing_flags(runs: Sequence[Summary]) -> list[str]:
    """Returns the sorted names of the flags whose values differ between the runs.

    Output paths are left out. A flag that is missing from a run's log is not a difference.
    """
    values: dict[str, set[str]] = {}
    for run in runs:
        for name, value in run.parameters.items():
            values.setdefault(name, set()).add(_comparable(value))
    chosen = (name for name in values if not (name in _NOT_FLAGS or _OUTPUTS.fullmatch(name)))
    return sorted(name for name in chosen if len(values[name]) > 1)


def _comparable(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, sort_keys=True)


def scaling(runs: Sequence[Summary]) -> Mapping[str, Scaling]:
    """Returns how well each run's throughput scales with its number of ranks, by run name.

    A run's efficiency is its throughput per rank, divided by that of a reference among `runs`. The
    reference is the same job on the fewest ranks, with the same batch size per rank (weak scaling),
    or else with the same global batch size (strong scaling). A run is left out if there is no such
    reference on fewer ranks.
    """
    rates = {x.name: x.train.throughput / x.ranks for x in runs if x.ranks and x.train.throughput}
    timed = sorted((x for x in runs if x.name in rates), key=lambda x: x.ranks or 0)
    found = {}
    for run in timed:
        fewer = [x for x in timed if (x.ranks or 0) < (run.ranks or 0) and _is_same_job(x, run)]
        weak = [x for x in fewer if _batch_of_a_rank(x) == _batch_of_a_rank(run)]
        strong = [x for x in fewer if x.global_batch == run.global_batch]
        for base in (weak or strong)[:1]:
            efficiency = rates[run.name] / rates[base.name]
            found[run.name] = Scaling(efficiency, base.name, base.ranks or 0)
    return found


def _is_same_job(one: Summary, other: Summary) -> bool:
    changed = differing_flags([one, other])
    return one.unit == other.unit and all(map(_BESIDE_THE_JOB.search, changed))


def _batch_of_a_rank(run: Summary) -> float | None:
    return run.global_batch / run.ranks if run.global_batch and run.ranks else None


def read_limit(text: str) -> float:
    """Parses the value of --max_slowdown, such as "5%", and returns it as a fraction.

    The percent sign is required, since a bare 0.5 could mean 50% or 0.5%.
    """
    given = re.fullmatch(r"\s*(?:([0-9]*\.?[0-9]+)\s*%|0)\s*", text)
    if not given or float(given[1] or 0) >= 100:
        raise InputError(
            f"--max_slowdown={text} is not valid. Pass a percentage below 100, with the percent "
            "sign, such as 5%."
        )
    return float(given[1] or 0) / 100


def changes(baseline: Summary, run: Summary, limit: float) -> list[Change]:
    """Returns a run's slowdown from the baseline, in training and evaluation if both have them.

    Args:
        baseline: The run to compare with.
        run: The run to check.
        limit: The largest slowdown, as a fraction, that is not a regression.

    Raises:
        InputError: If the runs use different units, or one lacks the throughput to compare, so that
            a missing figure never passes the check.
    """
    if baseline.unit and run.unit and baseline.unit != run.unit:
        raise InputError(
            f"--baseline: the throughputs cannot be compared, because {baseline.log} counts "
            f"{baseline.unit}, but {run.log} counts {run.unit}. Compare runs of the same job."
        )
    stages = {
        "training": (baseline.train.throughput, run.train.throughput),
        "evaluation": (baseline.eval.throughput, run.eval.throughput),
    }
    main = "training" if any(stages["training"]) or not any(stages["evaluation"]) else "evaluation"
    for summary, rate in zip((baseline, run), stages[main], strict=True):
        if not rate:
            raise InputError(
                f"--baseline: {summary.log} holds no {main} throughput to compare. Run that job "
                "again with more steps than its warm-up."
            )
    return [
        # Rounded, so that exactly the limit passes.
        Change(run.name, stage, old, new, 1 - new / old, round(1 - new / old, 12) > limit)
        for stage, (old, new) in stages.items()
        if old and new
    ]
