"""`Bench`: fetches the programs, and runs each on one side or the other."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.common import Failure
from benchmarks.tf1_programs import inputs
from benchmarks.tf1_programs.program import Program
from benchmarks.tf1_programs.programs import DLLOGGER, PROGRAMS

_TIMEOUT_SECONDS = 900
_PROBE, _KEEPER = (Path(__file__).with_name(name) for name in ("probe.py", "keeper.py"))
_SHARED_PACKAGES = (
    "matplotlib",
    "networkx",
    "pandas",
    "pycocotools",
    "pyzmq",
    "scikit-learn",
    "tqdm",
)
_OLD_PACKAGES = ("keras==2.2.4", "numpy==1.18.5", "pillow<10", "psutil", "scipy==1.2.3")


class Bench:
    """The two installations, and the place where programs run."""

    def __init__(self, work: Path, repositories: Path | None) -> None:
        (work := work.absolute()).mkdir(parents=True, exist_ok=True)
        self.work, self._repositories = work, repositories or work / "repositories"
        self.old_python = common.CACHE / "tensorflow-1.15/bin/python"
        prefix = work / "packages"
        self._packages = sysconfig.get_path("purelib", vars={"base": prefix})
        if not prefix.exists():
            install = ("-m", "pip", "install", *_SHARED_PACKAGES)
            common.run([common.original_environment(), *install, *_OLD_PACKAGES])
            common.run([sys.executable, *install, f"numpy=={np.__version__}", "--prefix", prefix])

    def checkout(self, source: str) -> Path:
        pinned, *paths = source.split()
        name, _, commit = pinned.partition("@")
        target = (
            self.work / "sources" / "-".join([*name.split("/"), *"".join(paths).split("/")[1:2]])
        )
        if not target.exists():
            if not (git := self._repositories / name).exists():
                url = f"https://github.com/{name}"
                common.run(["git", "clone", "--bare", "--filter=blob:none", url, git])
            archive = self.work / "archive.tar"
            common.run(
                ["git", "--git-dir", git, "archive", "-o", archive, commit, *(paths or ["*.py"])]
            )
            shutil.unpack_archive(archive, target)
        return target

    def run(self, name: str, side: str) -> list[list[float]]:
        """Returns the losses of each update."""
        found: list[list[float]] = json.loads(self._run(name, side, "json", "update").read_text())
        return found

    def checkpoints(self, name: str) -> list[str]:
        """The prefixes that the program saves on TensorFlow 1.15, in order."""
        return self._run(name, "kept", "txt", "checkpoint").read_text().splitlines()

    def _run(self, name: str, side: str, suffix: str, what: str) -> Path:
        results, scratch = self.work / "results" / name, self.work / "runs" / name / side
        notes, done = results / f"{side}.{suffix}", results / f"{side}.done"
        if side == "ours" or not done.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            results.mkdir(parents=True, exist_ok=True)
            notes.unlink(missing_ok=True)
            self._run_commands(PROGRAMS[name], side, scratch, notes)
            done.touch()
        if not notes.exists():
            raise Failure(f"it made no {what}")
        return notes

    def lay_out(
        self, program: Program, is_ours: bool, scratch: Path
    ) -> tuple[Path, dict[str, str]]:
        """Copies the program and makes its data. Returns its folder and its environment."""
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
        probe = [_KEEPER if side == "kept" else _PROBE, side, log.parent]
        with log.open("w") as file:
            for command in program.commands:
                words = [x.replace("{data}", str(scratch / "data")) for x in shlex.split(command)]
                whole = [*python, *probe, "stop" if stops else "finish", *words]
                streams = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL}
                try:
                    subprocess.run(
                        whole, cwd=folder, env=env, timeout=_TIMEOUT_SECONDS, check=True, **streams
                    )  # type: ignore[call-overload]
                except subprocess.SubprocessError:
                    raise Failure(f"{words[0]} failed; see {log}") from None
                if stops and notes.exists():
                    return
