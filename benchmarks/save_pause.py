"""How long a BERT-Base save holds up training, beside Estimator's own saver in the same run.

python -m benchmarks.save_pause [--rounds=5]
"""

import argparse
import contextlib
import io
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
from benchmarks import common
from harness.host import process

# Our saves fall on multiples of the period, and Estimator's halfway between.
PERIOD = 24
_SETTLING_STEPS = 8


def timing_hooks(directory: Path, starts: list[float], ends: list[float]) -> list[Any]:
    from harness.compat import tf

    class Timer(tf.train.SessionRunHook):
        def before_run(self, context: Any) -> None:
            starts.append(time.perf_counter())

        def after_run(self, context: Any, values: Any) -> None:
            ends.append(time.perf_counter())

    class PlainSaver(tf.train.SessionRunHook):
        """Calls the Saver that Estimator makes, as its CheckpointSaverHook does."""

        def after_run(self, context: Any, values: Any) -> None:
            if len(ends) % PERIOD == PERIOD // 2:
                (saver,) = tf.get_collection(tf.GraphKeys.SAVERS)
                saver.save(context.session, str(directory / "plain.ckpt"), len(ends))

    return [Timer(), PlainSaver()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    process.prepare()
    starts: list[float] = []
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        directory = Path(scratch)
        (directory / "data").write_bytes(common.records([16] * 64, 16, 2, vocabulary=30522))
        # Short steps, so that their own variation does not hide the cost of a save.
        flags = [
            f"--bert_config_file={common.BASE_CONFIG}",
            f"--input_file={directory / 'data'}",
            f"--output_dir={directory / 'run'}",
            *("--do_train", "--force_xla", "--train_batch_size=2", "--keep_checkpoint_max=1"),
            *("--max_seq_length=16", "--max_predictions_per_seq=2"),
            f"--save_checkpoints_steps={PERIOD}",
            f"--num_train_steps={rounds * PERIOD + _SETTLING_STEPS + 2}",
        ]
        harness.run("bert_pretrain", flags, hooks=timing_hooks(directory, starts, ends))

    laps = [later - earlier for earlier, later in itertools.pairwise(ends)]
    usual = statistics.median(laps)
    ours = range(PERIOD, rounds * PERIOD + 1, PERIOD)
    plain = [starts[step - PERIOD // 2] - ends[step - PERIOD // 2 - 1] for step in ours]
    figures = {
        "Estimator's save": plain,
        "ours: pause between two steps": [starts[step] - ends[step - 1] for step in ours],
        "ours: that, and the next step's delay": [laps[step - 1] - usual for step in ours],
        f"ours: all delay over {_SETTLING_STEPS} steps": [
            sum(laps[step - 1 :][:_SETTLING_STEPS]) - usual * _SETTLING_STEPS for step in ours
        ],
    }
    print(f"{common.machine()}; a usual step takes {usual:.2f} s")
    for name, seconds in figures.items():
        ratios = [own / theirs for own, theirs in zip(seconds, plain, strict=True)]
        print(f"{name:<40}{common.spread(seconds, 3)} s; ratio {common.spread(ratios, 3)}")


if __name__ == "__main__":
    main()
