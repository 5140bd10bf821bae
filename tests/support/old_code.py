"""Runs old scripts under `harness.legacy`."""

import json
import os
import re
import sys
import textwrap

from tests.support.processes import ROOT, Command

SCRIPTS = ROOT / "tests/support/old_scripts"


def start(*arguments, cwd, packages=None, launcher=(), env=None):
    path = os.pathsep.join(map(str, filter(None, [packages, ROOT])))
    command = (*launcher, sys.executable, "-m", "harness.legacy", *arguments)
    return Command(*command, cwd=cwd, env={"PYTHONPATH": path, **(env or {})})


def legacy(*arguments, **options):
    return start(*arguments, **options).result()


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def printed(result, label):
    """The JSON values that a script printed after this word."""
    return list(map(json.loads, re.findall(rf"\b{label} (.*)", result.output)))
