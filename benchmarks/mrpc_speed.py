"""Fine-tuning BERT-Base on MRPC (batch 32, length 128, float32), in alternation with two peers.

python -m benchmarks.mrpc_speed MRPC_DIRECTORY [--rounds=3]
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from harness.checkpoints import hub, hub_cache

MODEL, BATCH = "hf://google-bert/bert-base-uncased", 32
# (warm-up steps, timed steps). Every step of the original has the same shape.
STEPS = {"original": (1, 2), "transformers": (1, 6), "harness": (6, 10)}
TARGETS = {"original": 3, "transformers": 1}


def measure(name: str, python: Path, data: Path) -> float:
    """Pairs a second, in the median timed step."""
    warm_up, steps = STEPS[name][0], sum(STEPS[name])
    weights, here = Path(hub_cache.resolve(MODEL, "the model")), Path(__file__).parent
    with tempfile.TemporaryDirectory() as output_dir:
        examples = len((data / "train.tsv").read_bytes().splitlines()) - 1
        flags = [
            *("--task_name=mrpc", f"--data_dir={data}", f"--output_dir={output_dir}", "--do_train"),
            f"--bert_config_file={common.BASE_CONFIG}",
            f"--vocab_file={weights / 'assets/vocab.txt'}",
            f"--init_checkpoint={weights / 'model.ckpt-0'}",
            *("--learning_rate=2e-5", f"--num_train_epochs={(steps + 0.5) * BATCH / examples}"),
        ]
        if name == "harness":
            own = ("--benchmark", "--force_xla", "--seed=1", "--display_loss_steps=1")
            common.run([python, "-m", "harness.bert_classify", *flags, *own])
            records = common.logged_steps(Path(output_dir))
            seconds = [BATCH / record["data"]["throughput_train"] for record in records]
        elif name == "original":
            script: list[str | Path] = [here / "original_bert.py", "run_classifier"]
            seconds = common.step_seconds(common.run([python, *script, *flags])[0])
        else:
            script = [
                here / "torch_bert.py",
                "time",
                hub.locate(MODEL),
                data / "train.tsv",
                str(steps),
            ]
            seconds = common.step_seconds(common.run([python, *script])[0])
    return float(BATCH / statistics.median(seconds[warm_up:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--original_python", type=Path)
    parser.add_argument("--torch_python", type=Path)
    arguments = parser.parse_args()
    pythons = {
        "original": arguments.original_python or common.original_environment(),
        "harness": Path(sys.executable),
        "transformers": arguments.torch_python or common.torch_environment(),
    }

    def one_round(number: int) -> dict[str, float]:
        order = list(pythons)[:: -1 if number % 2 else 1]
        rates = {name: measure(name, pythons[name], arguments.data) for name in order}
        found = {f"{name}, pairs/s": rates[name] for name in pythons}
        for peer, target in TARGETS.items():
            found[f"speed ratio to {peer} (target {target})"] = rates["harness"] / rates[peer]
        return found

    common.report_rounds(one_round, arguments.rounds)


if __name__ == "__main__":
    main()
