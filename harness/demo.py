"""Pretrains a tiny BERT on Python's own documentation, then freezes it and runs the export."""

import datetime
import shlex
import subprocess
import sys
from pathlib import Path

from harness import app
from harness.cli.flagset import Flags, FlagSet
from harness.errors import HarnessError
from harness.host import hardware, launchers
from harness.storage import atomic, files

_FLAGFILE = Path(__file__).parent / "recipes/bert_demo.flags"
_RECORD_FLAGS = ("--vocab_size=1024", "--max_seq_length=32", "--max_predictions_per_seq=5")
_GAPS = (
    "The function is called with two positional [MASK].",
    "If the name is not found, an exception is [MASK].",
    "Return [MASK] if all characters in the string are digits.",
    "The method is defined in the base [MASK].",
)


def define_flags(flags: FlagSet) -> None:
    flags.text("output_dir", None, "Directory for all results. Default: runs/demo-<time>.")
    flags.integer(
        "num_train_steps", 100, "Steps to train for. Sensible guesses take about 1500.", low=10
    )


def main(flags: Flags) -> None:
    root = Path(flags.output_dir or f"runs/demo-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    records, run, frozen = (root / name for name in ("records", "run", "model.pb"))
    vocabulary, steps = f"--vocab_file={root / 'vocab.txt'}", flags.num_train_steps
    files.make_directory(root, "--output_dir")
    for split, paragraphs in _paragraphs().items():
        atomic.write_text(text := root / f"{split}.txt", "\n\n".join(paragraphs))
        paths = (f"--input_file={text}", f"--output_file={records / split / 'part'}")
        _step("-m", "harness.bert_data", *paths, vocabulary, *_RECORD_FLAGS, "--dupe_factor=40")
    _step(
        *(*_launcher(), "-m", "harness.bert_pretrain", f"--flagfile={_FLAGFILE}"),
        *(f"--input_files_dir={records / 'train'}", f"--eval_files_dir={records / 'eval'}"),
        *(f"--output_dir={run}", f"--num_train_steps={steps}"),
    )
    _step("-m", "harness.freeze", f"--checkpoint={run}", f"--output_file={frozen}", vocabulary)
    _step("-m", "harness.report", str(run), f"--html={root / 'report.html'}")
    _step("-m", "harness.predict", f"--model={frozen}", *_GAPS)
    print(f"\nThose are the model's guesses for each [MASK]. The results are in {root.absolute()}:")
    print("  report.html   curves, speed and where the time went")
    print("  run/          checkpoints, held-out scores, the DLLogger log and TensorBoard events")
    print("  model.pb      the frozen graph")


def count_ranks() -> int:
    """Returns how many Horovod ranks the demo trains on: 1 with exactly one GPU, or else 2."""
    return 1 if hardware.count_gpus() == 1 else 2


def _paragraphs() -> dict[str, list[str]]:
    """Returns the demo's text corpus, the paragraphs of Python's `help()` topics, by split.

    Every twentieth paragraph is under the key "eval", and the others are under "train".
    """
    from pydoc_data.topics import topics

    prose = (part.strip() for topic in topics.values() for part in topic.split("\n\n"))
    distinct = list(dict.fromkeys(part for part in prose if part.endswith(".")))
    return {"train": [x for n, x in enumerate(distinct) if n % 20], "eval": distinct[::20]}


def _launcher() -> list[str]:
    if not launchers.has_horovod():
        print("\nOne process will train. To train on several, run 'harness install_horovod'.")
    elif (ranks := count_ranks()) > 1:
        return ["-m", "harness.launch", "-np", str(ranks), sys.executable]
    return []


def _step(*arguments: str) -> None:
    print(f"\n$ python {shlex.join(arguments)}", flush=True)
    if subprocess.run([sys.executable, *arguments]).returncode:
        raise HarnessError(
            f"the demo stopped because {arguments[1]} failed; its error is printed above. Run "
            "'python -m harness.doctor' to check the installation."
        )


if __name__ == "__main__":
    app.run(main, define_flags)
