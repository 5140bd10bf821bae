"""Compares harness.train with a plain Estimator on generated models.

python -m tests.generators.models --seeds=0:300
python -m tests.generators.models --seeds=17 --keep=/tmp/kept --parts norm=none accumulation=1

It prints a line for each seed, and then a summary. It fails on a wrong value or a crash, and only
counts a refusal. To find the cause of a failure, replace that seed's parts until it matches.
"""

import argparse
import collections
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from harness.host import process
from harness.legacy import old_keras
from tests.generators.models import check, recipe


def main():
    options = _parse_arguments()
    process.prepare()
    process.hide_gpus()
    os.environ.update(old_keras.environment())
    multiprocessing.set_forkserver_preload([f"{__package__}.preload"])
    counts, refusals = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory(prefix="generated-models-") as scratch:
        root = Path(options.keep or scratch).resolve()
        check.write_data(root / "data")
        began = _cpu_seconds()
        for seed in options.seeds:
            verdict = _check(seed, options, root)
            counts[verdict.kind] += 1
            refusals.update({re.sub(r"\d+", "N", cause) for cause in verdict.refused})
    kinds = ("match", "refused", "wrong", "crashed")
    print(f"{len(options.seeds)} seeds:", ", ".join(f"{counts[x]} {x}" for x in kinds))
    print(f"{(_cpu_seconds() - began) / len(options.seeds):.1f} CPU-seconds a seed")
    for cause, count in refusals.most_common():
        print(f"{count} refused: {cause}")
    return int(bool(counts["wrong"] or counts["crashed"]))


def _check(seed, options, root):
    simplest = recipe.simplest()
    fixed = {**(simplest if options.simplest else {}), **dict(options.parts)}
    drawn, directory = recipe.draw(seed, **fixed), root / str(seed)
    shutil.rmtree(directory, ignore_errors=True)
    verdict = check.check(drawn, root / "data", directory, options.train_flag)
    parts = [f"{x}={getattr(drawn, x)}" for x in simplest if getattr(drawn, x) != simplest[x]]
    causes = [*verdict.wrong[:3], *verdict.crashed, *verdict.refused]
    print(f"seed {seed}: {verdict.kind}", *causes, " ".join(parts), sep=" | ", flush=True)
    if verdict.kind == "match" and len(options.seeds) > 1:
        shutil.rmtree(directory)
    return verdict


def _parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=_seeds, required=True, help="such as 0:300, or 3,8,20:25")
    parser.add_argument("--keep", help="a directory for the runs and logs of seeds that fail")
    parser.add_argument(
        "--parts", type=_part, nargs="+", default=[], help="PART=CHOICE, in place of the drawn one"
    )
    parser.add_argument(
        "--simplest", action="store_true", help="take the first choice for every other part"
    )
    parser.add_argument(
        "--train_flag", action="append", default=[], help="a further flag for harness.train"
    )
    return parser.parse_args()


def _seeds(text):
    spans = [[int(end) for end in span.split(":")] for span in text.split(",")]
    return [seed for span in spans for seed in (range(*span) if len(span) > 1 else span)]


def _part(text):
    part, _, choice = text.partition("=")
    if choice not in [each.partition(":")[0] for each in recipe.PARTS.get(part, "").split()]:
        raise argparse.ArgumentTypeError(f"{text} is not among the PARTS of recipe.py")
    return part, choice


def _cpu_seconds():
    """The time that the fork server's finished children have used."""
    times = [child.cpu_times() for child in psutil.Process().children()]
    return sum(each.children_user + each.children_system for each in times)


if __name__ == "__main__":
    sys.exit(main())
