"""What matters in a long run: the pause for a save, and growth with the steps or the shards."""

import itertools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

import harness
from benchmarks import processes, synthetic
from benchmarks.bench import Bench
from benchmarks.figures import Figure, by_name, ratios, single
from benchmarks.sections import bert_jobs as jobs
from harness.host import process

# Our saves fall on multiples of this number of steps, and Estimator's halfway between.
_PERIOD = 24
# The number of steps after a save over which its delay is added up.
_SETTLING_STEPS = 8
_RECORDS_PER_SHARD = 2000


def save_pause(setup: Bench) -> Iterator[Figure]:
    """Times the delay that our save of BERT-Base causes, against Estimator's in the same run."""
    process.prepare()
    from harness.compat import tf

    starts, ends = list[float](), list[float]()

    class Timer(tf.train.SessionRunHook):
        """Notes when each step starts and ends, and saves as `CheckpointSaverHook` does."""

        def before_run(self, context: Any) -> None:
            starts.append(time.perf_counter())

        def after_run(self, context: Any, values: Any) -> None:
            ends.append(time.perf_counter())
            if len(ends) % _PERIOD == _PERIOD // 2:
                (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
                saver.save(context.session, str(setup.scratch / "plain.ckpt"), len(ends))

    data, last = setup.scratch / "data", setup.rounds(5) * _PERIOD
    data.write_bytes(synthetic.records([16] * 64, 16, 2, vocabulary=30522))
    # The steps are short, so that their own variation does not hide the cost of a save.
    flags = [
        *(f"--bert_config_file={jobs.config_file(setup)}", f"--input_file={data}", "--do_train"),
        *(f"--output_dir={setup.directory()}", "--force_xla", "--keep_checkpoint_max=1"),
        *("--train_batch_size=2", "--max_seq_length=16", "--max_predictions_per_seq=2"),
        *(f"--save_checkpoints_steps={_PERIOD}", f"--num_train_steps={last + _SETTLING_STEPS + 2}"),
    ]
    harness.run("bert_pretrain", flags, hooks=[Timer()])

    laps = [later - earlier for earlier, later in itertools.pairwise(ends)]
    usual, saves = statistics.median(laps), range(_PERIOD, last + 1, _PERIOD)
    plain = [starts[step - _PERIOD // 2] - ends[step - _PERIOD // 2 - 1] for step in saves]
    yield single("A usual step, s", usual)
    yield Figure("Estimator's save, s", plain, form=".3f")
    pauses = [starts[step] - ends[step - 1] for step in saves]
    first = [laps[step - 1] - usual for step in saves]
    total = [sum(laps[step - 1 :][:_SETTLING_STEPS]) - usual * _SETTLING_STEPS for step in saves]
    for name, seconds, target in (
        ("Our pause between two steps", pauses, None),
        ("That pause and the next step's delay", first, 0.2),
        (f"All delay over {_SETTLING_STEPS} steps", total, None),
    ):
        yield Figure(f"{name}, s", seconds, form=".3f")
        yield Figure("The same over Estimator's save", ratios(seconds, plain), None, target, ".3f")


def growth(setup: Bench) -> Iterator[Figure]:
    """Measures memory against the step, and start-up against the step and the number of shards."""
    steps, shards = (20, 10) if setup.quick else (20_000, 1000)
    few, many = (_job_on_shards(setup.directory(), count) for count in (shards, 10 * shards))
    runs, long_run = [setup.directory() for _ in range(setup.rounds())], setup.directory()
    rounds = []
    for run in runs:
        found, other_run = {}, setup.directory()
        for what, step in (("first launch", 1), ("restart", 2)):
            base, tenfold = _launch(few, run, step), _launch(many, other_run, step)
            found[f"Ten times the shards, {what}: time"] = tenfold[0] / base[0]
            found[f"Ten times the shards, {what}: memory"] = tenfold[1] / base[1]
        rounds.append({"From a restart to the first step, s": base[0], **found})
    yield from _memory_by_step([*few, f"--output_dir={long_run}"], steps)
    for number, run in enumerate(runs):
        late, early = _launch(few, long_run, steps + number + 1), _launch(few, run, 3)
        rounds[number][f"A restart at step {steps} over one at step 2: time"] = late[0] / early[0]
    yield from itertools.starmap(Figure, by_name(rounds).items())


def _job_on_shards(directory: Path, count: int) -> list[str]:
    """Writes `count` equal shards, and returns the flags that train a small BERT on them."""
    (data := directory / "data").mkdir()
    (data / "part-0").write_bytes(synthetic.small_records(_RECORDS_PER_SHARD))
    for number in range(1, count):
        os.link(data / "part-0", data / f"part-{number}")
    return [*synthetic.small_job(directory), f"--input_file={data}"]


def _launch(job: list[str], run: Path, step: int) -> tuple[float, float]:
    """Trains up to `step`, and returns the seconds until that was logged, and the peak MB."""
    began = time.time()
    done = processes.run_program("bert_pretrain", *job, output_dir=run, num_train_steps=step)
    return float(processes.logged_steps(run)[-1]["timestamp"]) - began, done.megabytes


def _memory_by_step(job: list[str], steps: int) -> list[Figure]:
    """Returns the resident memory after each tenth of a run that logs, evaluates and saves."""
    process.prepare()
    from harness.compat import tf

    figures, counter = [], itertools.count(1)

    class Probe(tf.train.SessionRunHook):
        """Notes this process's resident memory ten times in the run."""

        def after_run(self, context: Any, values: Any) -> None:
            if (step := next(counter)) % (steps // 10) == 0:
                megabytes = psutil.Process().memory_info().rss / 1e6
                figures.append(single(f"Memory at step {step}, MB", megabytes, form=".0f"))

    flags = [f"--num_train_steps={steps}", "--eval_every_steps=1000", "--max_eval_steps=5"]
    harness.run("bert_pretrain", [*job, *flags], hooks=[Probe()])
    return figures
