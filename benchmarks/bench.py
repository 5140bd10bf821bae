"""What the runner gives each section: the flags, scratch space and the peers' interpreters."""

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Command, run

ROOT = Path(__file__).parents[1]
FLAGFILES, PEERS = ROOT / "flags", ROOT / "benchmarks/peers"
# The GPU sections run where harness is not installed, so this module cannot ask it for its cache.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness"
ORIGINAL_PYTHON = CACHE / "tensorflow-1.15/bin/python"
MIN_ROUNDS = 3

# The flags that name something that must exist, and what each takes.
INPUTS = {
    "text": "a text file with one sentence a line and a blank line between documents",
    "mrpc": "the directory of MRPC's train.tsv and dev.tsv",
    "conll_train": "a training file of tagged words in the CoNLL format",
    "conll_dev": "a development file of tagged words in the CoNLL format",
    "photos": "a directory of JPEG images",
    "calibration_photos": "a directory of images to calibrate int8 on, other than --photos",
    "coco": "TFRecord files of COCO",
    "detector_run": "the directory of a trained detector",
    "detector_records": "TFRecord files to score the detector of --detector_run on",
    "detector_calibration": "TFRecord files to calibrate int8 on, other than --detector_records",
    "onnx_dir": "a directory of ONNX files that harness.freeze wrote",
    "repositories": "a directory with the TF1 programs' Git directories, as OWNER/NAME "
    "(default: they are cloned once)",
    "original_python": "a Python 3.7 with TensorFlow 1.15 and Google's BERT "
    "(default: one is installed once)",
    "torch_python": "a Python with PyTorch and transformers (default: one is installed once)",
}
_TORCH_PACKAGES = ("torch==2.13.0", "transformers", "sentence-transformers", "seqeval")


class Skipped(Exception):
    """This machine or command line cannot run the section. The message says why."""


@dataclass(frozen=True)
class Bench:
    """The argument of every section: a directory that is deleted afterwards, and the flags."""

    scratch: Path
    flags: argparse.Namespace

    @property
    def quick(self) -> bool:
        """Whether to use tiny sizes and one round, only to check that the section runs."""
        return bool(self.flags.quick)

    def rounds(self, usual: int = MIN_ROUNDS) -> int:
        """Returns the number of rounds: `--rounds` if given, 1 with `--quick`, or else `usual`."""
        return self.flags.rounds or (1 if self.quick else usual)

    def data(self, flag: str) -> Path:
        """Returns the path that a flag names. Without that flag, the section is skipped."""
        if path := getattr(self.flags, flag):
            return Path(path)
        raise Skipped(f"it needs --{flag}, {INPUTS.get(flag, 'a directory for the stored steps')}")

    def chosen(self, names: Collection[str]) -> list[str]:
        """Returns those of a section's cases that `--only` names, or all of them without it."""
        if unknown := set(self.flags.only or ()) - set(names):
            raise Skipped(f"--only names {min(unknown)}, but its cases are {', '.join(names)}")
        return list(self.flags.only or names)

    def directory(self) -> Path:
        """Returns a new, empty directory in the scratch space."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @functools.cached_property
    def original_python(self) -> Path:
        """The interpreter that has TensorFlow 1.15. It is installed on first use."""
        return self.flags.original_python or install_original()

    @functools.cached_property
    def torch_python(self) -> Path:
        """The interpreter that has PyTorch and `transformers`. It is installed on first use."""
        if self.flags.torch_python:
            return Path(self.flags.torch_python)
        if not (python := CACHE / "pytorch/bin/python").exists():
            run([sys.executable, "-m", "venv", python.parents[1]])
        run([python, "-m", "pip", "install", *_TORCH_PACKAGES])
        return python

    def original(self, script: str, *arguments: str | Path) -> Command:
        """Returns the command that runs a script of `peers/` on TensorFlow 1.15."""
        return [self.original_python, PEERS / script, *arguments]

    def torch(self, script: str, *arguments: str | Path) -> Command:
        """Returns the command that runs a script of `peers/` on PyTorch.

        Its allocator keeps freed memory, in huge pages, as ours does, which saves it page faults.
        """
        keep = ("MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 40}")
        huge_pages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"
        return ["env", *keep, huge_pages, self.torch_python, PEERS / script, *arguments]


def install_original() -> Path:
    """Installs TensorFlow 1.15 and Google's BERT, and returns the Python that has them."""
    from harness.errors import InputError
    from harness.verify import environment

    try:
        python = environment.provide("1.15")
    except InputError as error:
        raise Skipped(f"it needs TensorFlow 1.15, or else --original_python: {error}") from None
    run([python, "-m", "pip", "install", "bert-tensorflow==1.0.1"])
    return python
