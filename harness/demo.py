"""Runs the main job from end to end: records, a tiny BERT on 2 ranks, freezing and a report."""

import datetime
import shlex
import subprocess
import sys
from pathlib import Path

from harness import files
from harness.cli import program
from harness.cli.flagset import Flags, FlagSet
from harness.cluster import launchers
from harness.errors import HarnessError
from harness.models.bert import demo_text

_FLAGFILE = Path(__file__).parent / "recipes/bert_tiny.flags"


def define_flags(flags: FlagSet) -> None:
    flags.text("output_dir", None, "Directory for all results. Default: runs/demo-<time>.")
    flags.integer("num_train_steps", 100, "Updates to train for.", low=10)


def main(flags: Flags) -> None:
    root = Path(flags.output_dir or f"runs/demo-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    text, records, run, frozen = (root / name for name in ("text", "records", "run", "model.pb"))
    files.make_directory(text, "--output_dir")
    demo_text.write(text)
    for split in ("train", "eval"):
        _step(
            "-m",
            "harness.bert_data",
            f"--input_file={text / split}.txt",
            f"--vocab_file={text / 'vocab.txt'}",
            f"--output_file={records / split / 'part'}",
            "--num_shards=2",
        )
    launcher = ["-m", "harness.launch", "-np", "2", sys.executable]
    if not launchers.has_horovod():
        print("\nOne process will train: run 'python -m harness.install_horovod' for more.")
        launcher = []
    _step(
        *launcher,
        "-m",
        "harness.bert_pretrain",
        f"--flagfile={_FLAGFILE}",
        f"--input_files_dir={records / 'train'}",
        f"--eval_files_dir={records / 'eval'}",
        f"--output_dir={run}",
        f"--num_train_steps={flags.num_train_steps}",
        f"--num_warmup_steps={flags.num_train_steps // 10}",
        "--learning_rate=2e-2",
        "--max_eval_steps=20",
        f"--display_loss_steps={max(1, flags.num_train_steps // 20)}",
    )
    _step("-m", "harness.freeze", f"--checkpoint={run}", f"--output_file={frozen}")
    vocabulary = f"--vocab_file={text / 'vocab.txt'}"
    _step("-m", "harness.predict", f"--model={frozen}", vocabulary, demo_text.text_with_gap())
    _step("-m", "harness.report", str(run), f"--html={root / 'report.html'}")
    print(f"\nResults are in {root.absolute()}:")
    print("  report.html            curves, speed and where the time went")
    print("  run/eval_results.txt   held-out scores")
    print("  run/dllog.json         the DLLogger log")
    print("  run/                   checkpoints and TensorBoard events")
    print("  model.pb               the frozen graph")


def _step(*arguments: str) -> None:
    print(f"\n$ python {shlex.join(arguments)}", flush=True)
    if subprocess.run([sys.executable, *arguments]).returncode:
        raise HarnessError("that step failed. 'python -m harness.doctor' checks the installation.")


if __name__ == "__main__":
    program.run(main, define_flags)
