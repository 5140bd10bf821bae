"""Times `harness.freeze` beside a process that only loads the checkpoint and runs one batch.

python -m benchmarks.freeze_time [CHECKPOINT...] [--rounds=3]
"""

import argparse
import tempfile

from benchmarks import common

_TARGET = 4
_USUAL = ("hf://microsoft/resnet-50", "hf://google-bert/bert-base-uncased")
_LOAD_AND_RUN = """
import sys
from harness.host import process
process.prepare()
import numpy as np
from harness import registry
from harness.checkpoints import hub_cache, loading
from harness.export import inference
checkpoint = loading.locate(hub_cache.resolve(sys.argv[1], ""), "")
stated = checkpoint.describe()
serving = registry.models(stated.model)[0].serving(stated.config, stated.serving)
with inference.restored(serving, checkpoint, "") as model:
    model.run(serving.sample(1, np.random.default_rng(0)))
"""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.freeze_time", description=__doc__)
    parser.add_argument("checkpoints", nargs="*", default=_USUAL)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"| Checkpoint | Loading, s | Freezing, s | Ratio (target under {_TARGET}) |")
    print("|---|---|---|---|")
    for checkpoint in given.checkpoints:
        with tempfile.TemporaryDirectory() as scratch:
            load = ("-c", _LOAD_AND_RUN, checkpoint)
            freeze = (
                "-m",
                "harness.freeze",
                f"--checkpoint={checkpoint}",
                f"--output_file={scratch}/m.pb",
            )
            common.python_seconds(*load)  # It fetches and converts a published model.
            rounds = [
                (common.python_seconds(*load), common.python_seconds(*freeze))
                for _ in range(given.rounds)
            ]
        columns = (*zip(*rounds, strict=True), [b / a for a, b in rounds])
        print(f"| {checkpoint} | {' | '.join(common.spread(x, 1) for x in columns)} |", flush=True)
    print(f"\n{common.machine()}.")


if __name__ == "__main__":
    main()
