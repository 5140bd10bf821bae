"""Freezes the training checkpoints of seeded networks, and checks each export's values.

python -m tests.generators.graphs --seeds=0:300
python -m tests.generators.graphs --seeds=17 --keep=/tmp/seed17

Each network is built for training and for inference. The judge is the second graph, restored by a
plain Saver. A refusal is counted. A wrong value or a crash makes the exit status 1.
"""

import argparse
import collections
import os
import sys
import tempfile
import time
from pathlib import Path

from harness.host import process


def seeds(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=seeds, nargs="+", default=[range(300)], help="N, or A:B")
    parser.add_argument("--keep", type=Path, help="A directory in which the files of each stay.")
    parser.add_argument(
        "--sabotage",
        choices=["batch_norm", "dropout", "switch", "averages"],
        help="Break that rewrite and turn off freeze's own checks, to see that this one fails.",
    )
    arguments = parser.parse_args()
    # `tf.layers` and slim need Keras 2, which is chosen when TensorFlow is imported.
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    process.prepare()
    process.hide_gpus()
    from tests.generators.graphs import sabotage, trial

    sabotage.install(arguments.sabotage)
    results, began = [], time.process_time()
    for seed in (seed for each in arguments.seeds for seed in each):
        with tempfile.TemporaryDirectory() as scratch:
            results.append(result := trial.run(seed, (arguments.keep or Path(scratch)) / str(seed)))
        print(f"{seed:>6} {result.verdict:<8} {result.detail} | {result.recipe}", flush=True)
    verdicts = collections.Counter(result.verdict for result in results)
    print(
        f"\n{len(results)} seeds: {verdicts['match']} match, {verdicts['refused']} refused "
        f"({verdicts['refused'] / len(results):.1%}), {verdicts['WRONG']} wrong, "
        f"{verdicts['CRASH']} crashed. "
        f"{(time.process_time() - began) / len(results):.2f} CPU seconds a seed."
    )
    for title, counted in (
        ("Refused", (result.cause for result in results if result.verdict == "refused")),
        ("Given", (flag.partition("=")[0] for result in results for flag in result.flags)),
    ):
        for what, count in collections.Counter(counted).most_common():
            print(f"{title} {count:>4}: {what}")
    sys.exit(bool(verdicts["WRONG"] or verdicts["CRASH"]))


if __name__ == "__main__":
    main()
