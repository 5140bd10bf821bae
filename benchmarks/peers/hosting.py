"""Runs a public TF1 program inside a script that watches it. It must run on Python 3.7."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from pathlib import Path


def run_program(words: list[str]) -> None:
    """Runs a program as `__main__`. The words are a script or `-m MODULE`, and then its flags."""
    _supply_horovod()
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], os.getcwd()
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, os.path.abspath(os.path.dirname(words[0]))
        runpy.run_path(words[0], run_name="__main__")


def _supply_horovod() -> None:
    """Installs the one-rank Horovod of `harness.verify`. The real one no longer builds for 1.15."""
    # Python 3.7 can import the probe, but not the packages around it.
    sys.path.insert(0, str(Path(__file__).parents[2] / "harness/verify"))
    importlib.import_module("probe.one_rank").install()
    del sys.path[0]
