"""BERT-Base pretraining (batch 8, length 128, float32), in alternation with Google's original.

python -m benchmarks.bert_speed [--rounds=3] [--original_python=PYTHON]
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain import training_flops

BATCH, LENGTH, PREDICTIONS = 8, 128, 20
WARM_UP_STEPS, TIMED_STEPS = 2, 5
# name: (range of real tokens in a sequence, target ratio)
CASES = {"full-length": ((128, 128), 1.5), "half-padded": ((32, 96), 2.5)}


def measure(data: Path, original_python: Path | None) -> tuple[float, float]:
    """Sequences a second in the median timed step, and peak memory in MB."""
    with tempfile.TemporaryDirectory() as output_dir:
        flags = [
            f"--bert_config_file={common.BASE_CONFIG}",
            f"--input_file={data}",
            f"--output_dir={output_dir}",
            "--do_train",
            f"--train_batch_size={BATCH}",
            f"--num_train_steps={WARM_UP_STEPS + TIMED_STEPS}",
            "--num_warmup_steps=2",
        ]
        if original_python:
            script = Path(__file__).with_name("original_bert.py")
            output, memory = common.run([original_python, script, "run_pretraining", *flags])
            rates = [BATCH / step for step in common.step_seconds(output)]
        else:
            # A run of real length turns XLA on by itself.
            _, memory = common.run([*common.PRETRAIN, *flags, "--force_xla", "--seed=1"])
            rates = [r["data"]["throughput_train"] for r in common.logged_steps(Path(output_dir))]
    return statistics.median(rates[WARM_UP_STEPS:]), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--original_python", type=Path)
    arguments = parser.parse_args()
    original_python = arguments.original_python or common.original_environment()
    config = BertConfig.read(str(common.BASE_CONFIG))
    gigaflops = training_flops(config, LENGTH, PREDICTIONS) / 1e9

    def one_round(number: int) -> dict[str, float]:
        peak = float(common.run([sys.executable, "-m", "benchmarks.matmul_peak"])[0])
        found = {"matrix-multiply peak, GFLOP/s": peak}
        for case, ((fewest, most), target) in CASES.items():
            data = Path(scratch) / case
            lengths = random.Random(0).choices(range(fewest, most + 1), k=512)
            data.write_bytes(common.records(lengths, LENGTH, PREDICTIONS, config.vocab_size))
            order = (None, original_python) if number % 2 else (original_python, None)
            results = {python: measure(data, python) for python in order}
            (rate, memory), (their_rate, their_memory) = results[None], results[original_python]
            found[f"{case}: original, sequences/s"] = their_rate
            found[f"{case}: harness, sequences/s"] = rate
            found[f"{case}: speed ratio (target {target})"] = rate / their_rate
            found[f"{case}: original, peak GB"] = their_memory / 1000
            found[f"{case}: harness, peak GB"] = memory / 1000
            found[f"{case}: memory ratio (target at most 1)"] = memory / their_memory
            if fewest == LENGTH:
                share = rate * gigaflops / peak
                found[f"{case}: share of peak, at {gigaflops:.0f} GFLOP a sequence"] = share
        return found

    with tempfile.TemporaryDirectory() as scratch:
        common.report_rounds(one_round, arguments.rounds)


if __name__ == "__main__":
    main()
