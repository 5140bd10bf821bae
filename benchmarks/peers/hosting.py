"""Runs a public TF1 program inside a script that watches it. It must run on Python 3.7."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import Any


def probe(name: str) -> Any:
    """Returns a module of `harness.verify.probe`. Python 3.7 cannot import the packages above."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "harness/verify"))
    try:
        return importlib.import_module(f"probe.{name}")
    finally:
        del sys.path[0]


def run_program(words: list[str]) -> None:
    """Runs a program as `__main__`. The words are a script or `-m MODULE`, and then its flags."""
    # The real Horovod no longer builds for 1.15.
    probe("one_rank").install()
    # This directory's modules must not hide any of the program's.
    del sys.path[0]
    probe("script").run_as_main(words)
