"""What must not grow: memory with the step, and start-up with the step or the shards.

python -m benchmarks.growth [--steps=20000] [--shards=1000] [--rounds=3]
"""

import argparse
import collections
import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

import harness
from benchmarks import common
from harness.host import process

_RECORDS_PER_SHARD = 2000


def memory_by_step(job: list[str], steps: int) -> dict[int, float]:
    """Resident MB after each tenth of a run that logs, evaluates and saves as it goes."""
    process.prepare()
    from harness.compat import tf

    memory = {}

    class Probe(tf.train.SessionRunHook):
        step = 0

        def after_run(self, context: Any, values: Any) -> None:
            self.step += 1
            if self.step % (steps // 10) == 0:
                memory[self.step] = psutil.Process().memory_info().rss / 1e6

    flags = [f"--num_train_steps={steps}", "--eval_every_steps=1000", "--max_eval_steps=5"]
    with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):
        harness.run("bert_pretrain", [*job, *flags], hooks=[Probe()])
    return memory


def first_step(job: list[str], output_dir: Path, step: int) -> tuple[float, float]:
    """Seconds from launch until `step` is logged, and peak MB."""
    began = time.time()
    flags = [f"--output_dir={output_dir}", f"--num_train_steps={step}"]
    _, memory = common.run([*common.PRETRAIN, *job, *flags])
    return float(common.logged_steps(output_dir)[-1]["timestamp"]) - began, memory


def make_shards(directory: Path, count: int) -> str:
    directory.mkdir()
    (directory / "part-0").write_bytes(common.small_records(_RECORDS_PER_SHARD))
    for number in range(1, count):
        os.link(directory / "part-0", directory / f"part-{number}")
    return f"--input_file={directory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--shards", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(common.machine())
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        few, many = (
            [*common.small_job(root), make_shards(root / f"data-{count}", count)]
            for count in (arguments.shards, 10 * arguments.shards)
        )
        ratios = collections.defaultdict(list)
        restarts = []
        for number in range(arguments.rounds):
            for what, step in (("first start", 1), ("restart", 2)):
                base = first_step(few, root / f"few-{number}", step)
                tenfold = first_step(many, root / f"many-{number}", step)
                ratios[f"ten times the shards, {what}: time"].append(tenfold[0] / base[0])
                ratios[f"ten times the shards, {what}: memory"].append(tenfold[1] / base[1])
            restarts.append(base[0])

        memory = memory_by_step([*few, f"--output_dir={root / 'long'}"], arguments.steps)
        for number in range(arguments.rounds):
            late, _ = first_step(few, root / "long", arguments.steps + number + 1)
            early, _ = first_step(few, root / f"few-{number}", 3)
            ratios[f"restart at step {arguments.steps} against step 2: time"].append(late / early)

    print("MB by step:", ", ".join(f"{step}: {size:.0f}" for step, size in memory.items()))
    print(f"{'seconds from restart to the first step':<52}{common.spread(restarts)}")
    for name, values in ratios.items():
        print(f"{name:<52}{common.spread(values)}")


if __name__ == "__main__":
    main()
