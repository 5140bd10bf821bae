"""Describes in one sentence what limits a run's speed, and what to try."""

from harness.host import load
from harness.logs.text import plain
from harness.report.history import whole_number
from harness.report.summary import Summary

# A cost below this fraction of the time is not reported as the bottleneck.
_WORTH_NAMING = 0.1
_GOOD_SHARE_OF_PEAK = _MOST_OF_A_STEP = 0.5


def sentence(run: Summary) -> str:
    """Returns a sentence that names what limits a training run's speed, and suggests a remedy.

    `run` holds the figures from the run's log. If they are too few, the sentence says how to get
    more.
    """
    if (run.other_work or 0) >= load.BUSY and run.parameters.get("device") != "gpu":
        return (
            f"The machine was busy: other programs took {run.other_work:.0%} of the job's cores. "
            "Stop those programs or use another machine, and time the job again."
        )
    share, advice = max(_overheads(run), key=lambda pair: pair[0])
    if share >= _WORTH_NAMING:
        return advice.format(share=f"{share:.0%} of the time")
    if run.time_shares.compute is not None:
        return _computing(run, run.time_shares.compute)
    if run.train.throughput is None and run.eval.throughput is None:
        return (
            "Nothing has been timed beyond the warm-up; train for more steps (--num_train_steps)."
        )
    known = "" if run.time_shares.input_wait is None else "Input is not the bottleneck. "
    return (
        f"{known}This log does not say where the time goes; run the job with "
        "--profile_steps=10:12 to find out."
    )


def _overheads(run: Summary) -> list[tuple[float, str]]:
    """Returns a (fraction of training time, advice) pair for each possible bottleneck of a run.

    These are waiting for input, the all-reduce, one slow rank, saving and evaluation. `run` holds
    the figures from the run's log. Each advice has a `{share}` field, for the caller to format.
    """
    shares, slowest = run.time_shares, run.slowest_rank
    waiting, reducing, lagging, whose = shares.input_wait or 0, shares.all_reduce or 0, 0.0, ""
    if slowest and run.ranks:
        # All but the slowest rank spend a part of their all-reduce waiting for it.
        reducing -= slowest.delay * (run.ranks - 1) / run.ranks
        lagging = slowest.delay - slowest.input_wait
        if slowest.input_wait > waiting + _WORTH_NAMING / 4:
            waiting, whose = slowest.input_wait, f" on rank {slowest.rank}"
    return [
        (
            waiting,
            f"Input is the bottleneck: waiting for data takes {{share}}{whose}; raise "
            "--intra_op_threads, which also sets the decoding threads, or read from a faster disk.",
        ),
        (
            reducing,
            f"The all-reduce is the bottleneck: it takes {{share}}; try {_fewer_bytes(run)}.",
        ),
        (
            lagging,
            f"Rank {slowest and slowest.rank} is the bottleneck: the others wait for it {{share}}; "
            "look for other work on its device, or lower --intra_op_threads if ranks share cores.",
        ),
        (
            shares.saving or 0,
            "Saving is the bottleneck: it takes {share}; raise --save_checkpoints_steps.",
        ),
        (
            shares.evaluation or 0,
            "Evaluation is the bottleneck: it takes {share}; raise --eval_every_steps, or lower "
            "--max_eval_steps.",
        ),
    ]


def _fewer_bytes(run: Summary) -> str:
    """Returns a phrase that suggests flags to reduce the all-reduce traffic of a training run.

    It goes after "try" in the report's advice, and depends on the flags that `run` already used.
    """
    given = run.parameters
    is_once = given.get("allreduce_post_accumulation") or given.get("clip_after_accumulation")
    if (whole_number(given.get("num_accumulation_steps")) or 1) > 1 and not is_once:
        return "--allreduce_post_accumulation"
    more = "a larger --num_accumulation_steps"
    more += "" if is_once else " with --allreduce_post_accumulation"
    return more if given.get("fp16_allreduce") else f"{more}, or --fp16_allreduce"


def _computing(run: Summary, share: float) -> str:
    """Returns a sentence of advice for a training run whose bottleneck is computation.

    `run` holds the figures from the run's log, and `share` is the fraction of its time spent
    computing.
    """
    given, reached = run.parameters, run.share_of_peak
    found = f"Computing is the bottleneck: it takes {share:.0%} of the time"
    found += f", at {reached:.0%} of the device's peak" if reached else ""
    slowest = list(run.slowest_ops.items())[:3]
    if (taken := min(sum(x for _, x in slowest), 1)) >= _MOST_OF_A_STEP:
        names = ", ".join(plain(name) for name, _ in slowest)
        return f"{found}, and {len(slowest)} ops take {taken:.0%} of a step; look at {names}."
    if given.get("device") == "gpu" and given.get("precision") == "float32":
        return f"{found}; try --amp."
    if reached is None or reached < _GOOD_SHARE_OF_PEAK:
        if slowest:
            return f"{found}, spread over many ops; try a larger batch."
        return f"{found}; try --profile_steps=10:12 for the costliest ops, or a larger batch."
    if given.get("precision") == "float32" and not given.get("amp"):
        return f"{found}; try --amp if the processor has bfloat16, or add devices."
    return f"{found}; add devices, with a larger -np for horovodrun."
