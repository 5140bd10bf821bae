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

from benchmarks import processes
from benchmarks.bench import ORIGINAL_PYTHON, PEERS, ROOT, Bench, Skipped, install_original
from benchmarks.processes import Command, Failure, run
from benchmarks.tf1_programs import inputs
from benchmarks.tf1_programs.program import Program
from benchmarks.tf1_programs.programs import DLLOGGER, PROGRAMS
from harness.verify import output

TIMEOUT_SECONDS = 1800
# What the programs import on either TensorFlow, and what they need on 1.15 only.
_PACKAGES = ("matplotlib", "networkx", "pandas", "pycocotools", "pyzmq", "scikit-learn", "tqdm")
_OLD_PACKAGES = ("keras==2.2.4", "numpy==1.18.5", "pillow<10", "psutil", "scipy==1.2.3")


def arguments(command: str, scratch: Path) -> list[str]:
    """Splits a command of a `Program` into words, for a program laid out in `scratch`."""
    return [word.replace("{data}", str(scratch / "data")) for word in shlex.split(command)]


class Workspace:
    """A directory that keeps the programs' code, the packages that they import, and their results.

    Creating the first one in a directory installs those packages, and TensorFlow 1.15.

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
        self._packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
        if not prefix.exists():
            install = ("-m", "pip", "install", *_PACKAGES)
            run([install_original(), *install, *_OLD_PACKAGES])
            run([sys.executable, *install, f"numpy=={np.__version__}", "--prefix", prefix])

    @classmethod
    def of(cls, setup: Bench) -> "Workspace":
        """Returns the workspace that `--work_dir` and `--repositories` name."""
        return cls(setup.flags.work_dir, setup.flags.repositories)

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

    def verify(self, name: str) -> dict[str, Any]:
        """Runs `harness.verify` on a program, and returns its JSON file.

        That file, the page and the recorded runs stay in runs/NAME/verified/result.
        """
        program, (scratch, log) = PROGRAMS[name], self._begin(name, "verified")
        folder, old_env = self.lay_out(program, False, scratch)
        for command in program.before:
            _run([self.old_python, *arguments(command, scratch)], folder, old_env, log)
        result = scratch / "result" / output.JSON_NAME
        verify = processes.program(
            "verify",
            "--keep_runs",
            *program.verify_flags,
            reference_python=self.old_python,
            reference_pythonpath=old_env["PYTHONPATH"],
            output_dir=result.parent,
        )
        env = self._environment(program, True, scratch)
        try:
            _run([*verify, *arguments(program.command, scratch)], folder, env, log)
        except Failure:
            if not result.exists():  # Only a match exits with 0.
                raise
        found: dict[str, Any] = json.loads(result.read_text())
        return found

    def finish(self, name: str) -> None:
        """Runs each command of a program to its end under `harness.legacy`."""
        program, (scratch, log) = PROGRAMS[name], self._begin(name, "finished")
        folder, env = self.lay_out(program, True, scratch)
        for command in (*program.before, program.command, *program.after):
            _run(processes.program("legacy", *arguments(command, scratch)), folder, env, log)

    def checkpoints(self, name: str) -> list[str]:
        """Runs a program on TensorFlow 1.15, and returns the checkpoints it saved, in order.

        The run is kept, and used again.
        """
        program, results = PROGRAMS[name], self.work / "results" / name
        saved, done = results / "kept.txt", results / "kept.done"
        if not done.exists():
            scratch, log = self._begin(name, "kept")
            saved.unlink(missing_ok=True)
            folder, env = self.lay_out(program, False, scratch)
            keeper = [PEERS / "keeper.py", results, "stop" if program.is_long else "finish"]
            for command in (*program.before, program.command, *program.after):
                _run([self.old_python, *keeper, *arguments(command, scratch)], folder, env, log)
            done.touch()
        if not saved.exists():
            raise Failure(f"{name} ended without any checkpoint; see {results / 'kept.log'}")
        return saved.read_text().splitlines()

    def _begin(self, name: str, kind: str) -> tuple[Path, Path]:
        """Clears the directory and the log of one kind of run of a program, and returns both."""
        shutil.rmtree(scratch := self.work / "runs" / name / kind, ignore_errors=True)
        (log := self.work / "results" / name / f"{kind}.log").unlink(missing_ok=True)
        log.parent.mkdir(parents=True, exist_ok=True)
        return scratch, log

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
        return folder, self._environment(program, is_ours, scratch)

    def _environment(self, program: Program, is_ours: bool, scratch: Path) -> dict[str, str]:
        folder = scratch / "code" / program.folder
        path = [*(folder / x for x in program.path), *map(self.checkout, program.imports)]
        path += [PEERS / "stand_ins"]
        path += [ROOT, self._packages] if is_ours else [self.checkout(DLLOGGER)]
        env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "HOME": str(scratch / "data/home")}
        return {**os.environ, **env, "MPLBACKEND": "Agg", "PYTHONHASHSEED": "0"}


def _run(command: Command, folder: Path, env: dict[str, str], log: Path) -> None:
    """Runs a command in `folder`, and adds the command and its output to `log`."""
    with log.open("a") as file:
        print(shlex.join(words := list(map(str, command))), file=file, flush=True)
        streams: dict[str, Any] = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL}
        try:
            subprocess.run(
                words, cwd=folder, env=env, check=True, timeout=TIMEOUT_SECONDS, **streams
            )
        except subprocess.SubprocessError:
            raise Failure(f"a command failed or timed out; see {log}") from None
