"""Builds Horovod's last release from source, against the installed TensorFlow."""

import dataclasses
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from harness.cluster.horovod_build import patches
from harness.cluster.horovod_build.toolchain import COMPILER_REMEDY, Toolchain, find_compiler
from harness.errors import HarnessError, InputError
from harness.logs.progress import Progress

log = logging.getLogger(__name__)

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# Part of the cache key, along with a hash of the patches. Increase it when the build steps change.
RECIPE = 5

# Gloo's CMake files are too old for CMake 4. Ninja spares users a system 'make'.
_BUILD_TOOLS = ("cmake>=3.25,<4", "ninja", "setuptools>=70.1,<80", "packaging")
_MEMORY_PER_JOB = 2 << 30


def install(toolchain: Toolchain, cache_dir: Path, rebuild: bool) -> Path:
    """Installs Horovod into this Python environment, and returns the path of the cached wheel.

    If a build with NCCL fails, it is repeated without NCCL, unless HOROVOD_GPU_OPERATIONS is set.

    Args:
        toolchain: The TensorFlow, MPI and NCCL to build against.
        cache_dir: The directory in which built wheels are kept.
        rebuild: Whether to build even if the cache has a matching wheel.
    """
    try:
        wheel = cached_wheel(toolchain, cache_dir, rebuild)
    except HarnessError as error:
        if toolchain.nccl is None or os.environ.get("HOROVOD_GPU_OPERATIONS"):
            raise
        log.warning("%s\nRebuilding Horovod without NCCL, so GPUs will communicate by CPU.", error)
        wheel = cached_wheel(dataclasses.replace(toolchain, nccl=None), cache_dir, rebuild)
    # All builds have the same version number, so pip must be forced to reinstall.
    log_path = wheel.with_name("install.log")
    log_path.unlink(missing_ok=True)
    _pip("Installing Horovod", ["install", "--force-reinstall", "--no-deps", wheel], log_path)
    _pip("Installing Horovod's dependencies", ["install", wheel], log_path)
    return wheel


def cached_wheel(toolchain: Toolchain, cache_dir: Path, rebuild: bool = False) -> Path:
    """Returns the path of the Horovod wheel for this toolchain, and builds it if necessary.

    It is built if `cache_dir` has no matching wheel, or if `rebuild` is set.
    """
    folder = cache_dir / f"horovod-{VERSION}-r{RECIPE}.{patches.digest()}-{toolchain.cache_key}"
    if not rebuild and (wheel := next(folder.glob("horovod-*.whl"), None)):
        log.info("Using the cached wheel %s", wheel)
        return wheel
    return _build(toolchain, folder)


def _build(toolchain: Toolchain, folder: Path) -> Path:
    compiler = find_compiler()
    if compiler is None:
        raise InputError(f"Horovod needs a C++ compiler, and none was found. {COMPILER_REMEDY}")
    folder.mkdir(parents=True, exist_ok=True)
    log_path = folder / "build.log"
    log_path.unlink(missing_ok=True)
    log.info("Building Horovod %s for %s. This takes a few minutes.", VERSION, toolchain.cache_key)
    with tempfile.TemporaryDirectory(prefix="horovod-build-") as scratch_name:
        scratch = Path(scratch_name)
        tools = scratch / "tools"
        _pip("Fetching build tools", ["install", "--target", tools, *_BUILD_TOOLS], log_path)
        _link_tensorflow(tools)
        environ = _build_environment(toolchain, tools, compiler)
        source = _fetch_source(scratch, log_path, environ)
        patches.apply(source, with_mpi=toolchain.mpi is not None)
        command = [sys.executable, "setup.py", "bdist_wheel"]
        _run("Compiling Horovod", command, log_path, environ, cwd=source)
        built = next((source / "dist").glob("*.whl"))
        # Renamed last, so that an interrupted copy is never taken for a wheel.
        partial = Path(shutil.copy(built, folder / f"partial-{os.getpid()}"))
        return partial.replace(folder / built.name)


def _link_tensorflow(tools: Path) -> None:
    """Symlinks the TensorFlow package into `tools`, to give the build a path without spaces.

    Horovod's build splits TensorFlow's linker flags at spaces.
    """
    spec = importlib.util.find_spec("tensorflow")
    assert spec is not None and spec.origin is not None
    (tools / "tensorflow").symlink_to(Path(spec.origin).parent)


def _build_environment(toolchain: Toolchain, tools: Path, compiler: str) -> dict[str, str]:
    jobs = max(1, min(os.cpu_count() or 1, psutil.virtual_memory().available // _MEMORY_PER_JOB))
    environ = {"CXX": compiler, "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), **os.environ}
    environ.update(
        PATH=os.pathsep.join([str(tools / "bin"), environ.get("PATH", os.defpath)]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(tools), environ.get("PYTHONPATH")])),
        HOROVOD_CMAKE=str(tools / "bin/cmake"),
        CMAKE_GENERATOR="Ninja",
        MAKEFLAGS=f"-j{jobs}",  # Any value stops Horovod from asking for 8 jobs.
        # GCC 13 and later no longer include <cstdint> on the sources' behalf.
        CXXFLAGS=f"{environ.get('CXXFLAGS', '')} -include cstdint -w",
        HOROVOD_WITH_TENSORFLOW="1",
        HOROVOD_WITH_GLOO="1",
        HOROVOD_WITHOUT_PYTORCH="1",
        HOROVOD_WITHOUT_MXNET="1",
    )
    environ["HOROVOD_WITH_MPI" if toolchain.mpi else "HOROVOD_WITHOUT_MPI"] = "1"
    if toolchain.nccl:
        environ["HOROVOD_GPU_OPERATIONS"] = "NCCL"
        environ["HOROVOD_CUDA_HOME"] = str(toolchain.nccl.cuda_home)
        environ["HOROVOD_BUILD_CUDA_CC_LIST"] = ",".join(map(str, toolchain.nccl.architectures))
        environ["HOROVOD_NCCL_INCLUDE"] = str(toolchain.nccl.include_dir)
        environ.setdefault("HOROVOD_NCCL_LIB", str(toolchain.nccl.include_dir.with_name("lib")))
        environ.setdefault("HOROVOD_NCCL_LINK", "SHARED")
    return environ


def _fetch_source(scratch: Path, log_path: Path, environ: Mapping[str, str]) -> Path:
    """Downloads and unpacks Horovod's source, and returns its directory.

    pip does the download, because it honours the user's index settings, and checks the hash before
    it runs any code.
    """
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-build-isolation", "--no-binary=horovod", "--require-hashes"]
    arguments = ["download", *options, "-r", str(requirements), "-d", str(scratch)]
    _pip("Fetching Horovod's source", arguments, log_path, environ)
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _pip(
    title: str,
    arguments: Sequence[str | Path],
    log_path: Path,
    environ: Mapping[str, str] | None = None,
) -> None:
    _run(title, [sys.executable, "-m", "pip", *arguments], log_path, environ)


def _run(
    title: str,
    command: Sequence[str | Path],
    log_path: Path,
    environ: Mapping[str, str] | None,
    cwd: Path | None = None,
) -> None:
    """Runs one command of the build, appends its output to the log, and shows Ninja's progress."""
    log.info("%s", title)
    with (
        log_path.open("ab") as log_file,
        Progress(title, unit="files") as progress,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environ, cwd=cwd
        ) as process,
    ):
        assert process.stdout is not None
        for line in process.stdout:
            log_file.write(line)
            if count := re.match(rb"\[(\d+)/(\d+)\]", line):
                progress.update(int(count[1]), total=int(count[2]))
    if process.returncode:
        lines = log_path.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower()][:8] or lines[-8:]
        excerpt = "\n".join(f"  {line[:300]}" for line in errors)
        raise HarnessError(f"{title} failed:\n{excerpt}\nThe whole output is in {log_path}.")
