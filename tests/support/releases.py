"""The code of an earlier release, taken from the project's history."""

import io
import subprocess
import tarfile

import pytest

from tests.support.processes import ROOT


def check_out(commit, directory, *paths):
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project lacks the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as content:
        content.extractall(directory)
    return directory
