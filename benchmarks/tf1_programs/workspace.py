"""Fetches the public TF1 programs, and runs each on TensorFlow 1.15 or under `harness.legacy`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import ORIGINAL_PYTHON, PEERS, Skipped, install_original
from benchmarks.processes import Failure, run
from benchmarks.tf1_programs import inputs
from benchmarks.tf1_programs.program import Program
from benchmarks.tf1_programs.programs import DLLOGGER, PROGRAMS

_TIMEOUT_SECONDS = 900
# What the programs import on either TensorFlow, and what they need on 1.15 only.
_PACKAGES = ("matplotlib", "networkx", "pandas", "pycocotools", "pyzmq", "scikit-learn", "tqdm")
_OLD_PACKAGES = ("keras==2.2.4", "numpy==1.18.5", "pillow<10", "psutil", "scipy==1.2.3")


def arguments(command: str, scratch: Path) -> list[str]:
    """Splits one of `Program.commands` into words, for a program laid out in `scratch`."""
    return [word.replace("{data}", str(scratch / "data")) for word in shlex.split(command)]


class Workspace:
    """A directory that keeps the programs' code, the packages that they import, and their results.

    Creating the first one in a directory installs those packages, and TensorFlow 1.15. Results from
    TensorFlow 1.15 are kept and used again.

    Args:
        work: The directory.
        repositories: A directory with the programs' Git directories, as OWNER/NAME. By default
            they are cloned under `work`.
    """

    def __init__(self, work: Path, repositories: Path | None) -> None:
        (work := work.absolute()).mkdir(parents=True, exist_ok=True)
        self.work, self._repositories = work, repositories or work / "repositories"
        self.old_python = ORIGINAL_PYTHON
        prefix = work / "packages"
        self._packages = sysconfig.get_path("purelib", vars={"base": prefix})
        if not prefix.exists():
            install = ("-m", "pip", "install", *_PACKAGES)
            run([install_original(), *install, *_OLD_PACKAGES])
            run([sys.executable, *install, f"numpy=={np.__version__}", "--prefix", prefix])

    def checkout(self, source: str) -> Path:
        """Returns the directory with the files of a `Program.source`, cloning it on first use."""
        pinned, *paths = source.split()
        name, _, commit = pinned.partition("@")
        folder = "-".join([*name.split("/"), *"".join(paths).split("/")[1:2]])
        if not (target := self.work / "sources" / folder).exists():
            if not (git := self._repositories / name).exists():
                url = f"https://github.com/{name}"
                clone = ["git", "clone", "--bare", "--filter=blob:none", url, str(git)]
                if subprocess.run(clone).returncode:
                    raise Skipped(f"cannot clone {url}. Pass --repositories with a copy of it")
            archive = self.work / "archive.tar"
            run(["git", "--git-dir", git, "archive", "-o", archive, commit, *(paths or ["*.py"])])
            shutil.unpack_archive(archive, target)
        return target

    def losses(self, name: str, side: str) -> list[list[float]]:
        """Runs a program, and returns the losses of each of its first updates.

        `side` is "theirs", "ours" or "nudged", as `peers/probe.py` describes. Run "theirs" first.
        """
        found: list[list[float]] = json.loads(self._run(name, side, "json", "update").read_text())
        return found

    def checkpoints(self, name: str) -> list[str]:
        """Runs a program on TensorFlow 1.15, and returns the checkpoints it saved, in order."""
        return self._run(name, "kept", "txt", "checkpoint").read_text().splitlines()

    def _run(self, name: str, side: str, suffix: str, what: str) -> Path:
        """Runs a program unless its results are kept, and returns the file that holds them."""
        results, scratch = self.work / "results" / name, self.work / "runs" / name / side
        notes, done = results / f"{side}.{suffix}", results / f"{side}.done"
        if side == "ours" or not done.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            results.mkdir(parents=True, exist_ok=True)
            notes.unlink(missing_ok=True)
            self._run_commands(PROGRAMS[name], side, scratch, notes)
            done.touch()
        if not notes.exists():
            raise Failure(f"{name} ended without any {what}; see {notes.with_suffix('.log')}")
        return notes

    def lay_out(
        self, program: Program, is_ours: bool, scratch: Path
    ) -> tuple[Path, dict[str, str]]:
        """Copies a program and its made-up data into `scratch`, ready to run.

        `is_ours` says whether it will run under `harness.legacy`, and not on TensorFlow 1.15.

        Returns:
            The directory in which to run it, and its environment variables.
        """
        shutil.copytree(self.checkout(program.source), scratch / "code")
        folder, data = scratch / "code" / program.folder, scratch / "data"
        inputs.make(data)
        for place, part in program.places.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            (folder / place).unlink(missing_ok=True)
            (folder / place).symlink_to(data / part)
        if program.prepare:
            program.prepare(folder, data)
        path = [*(folder / x for x in program.path), *map(self.checkout, program.imports)]
        path.append(Path(self._packages) if is_ours else self.checkout(DLLOGGER))
        env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "HOME": str(data / "home")}
        return folder, {**os.environ, **env, "MPLBACKEND": "Agg", "PYTHONHASHSEED": "0"}

    def _run_commands(self, program: Program, side: str, scratch: Path, notes: Path) -> None:
        log = notes.with_suffix(".log")
        is_ours, stops = side == "ours", program.stops or side == "nudged"
        folder, env = self.lay_out(program, is_ours, scratch)
        python = [sys.executable, "-m", "harness.legacy"] if is_ours else [self.old_python]
        probe = [PEERS / ("keeper.py" if side == "kept" else "probe.py"), side, log.parent]
        with log.open("w") as file:
            options: dict[str, Any] = {"cwd": folder, "env": env, "timeout": _TIMEOUT_SECONDS}
            options |= {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL}
            for words in (arguments(command, scratch) for command in program.commands):
                whole = [*python, *probe, "stop" if stops else "finish", *words]
                try:
                    subprocess.run(list(map(str, whole)), check=True, **options)
                except subprocess.SubprocessError:
                    raise Failure(f"{words[0]} failed or timed out; see {log}") from None
                if stops and notes.exists():
                    return
