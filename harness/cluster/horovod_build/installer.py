"""Builds Horovod's last release against the installed TensorFlow."""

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

from harness.cluster.horovod_build.toolchain import COMPILER_REMEDY, Toolchain, find_compiler
from harness.errors import HarnessError, InputError
from harness.logs.progress import Progress

log = logging.getLogger(__name__)

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
# Part of the cache key: raise it when a change here makes cached wheels stale.
RECIPE = 4

# Gloo's CMake files are too old for CMake 4. Ninja spares users a system 'make'.
_BUILD_TOOLS = ("cmake>=3.25,<4", "ninja", "setuptools>=70.1,<80", "packaging")
_MEMORY_PER_JOB = 2 << 30

# (file, old text, new text)
_PATCHES = (
    # The opt-in XLA all-reduce includes headers that TensorFlow has since moved.
    (
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # The GPU path uses a stream header that moved and an accessor that was replaced.
    (
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"',
    ),
    (
        "horovod/tensorflow/mpi_ops.cc",
        "GpuStreamHandle AsGpuStreamValue(Stream* stream);",
        "template <typename S> GpuStreamHandle AsGpuStreamValue(S* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n}",
    ),
    # The op only queues a request. TensorFlow may put an expensive one off until the step's end.
    (
        "horovod/tensorflow/mpi_ops.cc",
        "class HorovodAllreduceOp : public AsyncOpKernel {\npublic:",
        "class HorovodAllreduceOp : public AsyncOpKernel {\npublic:\n"
        "  bool IsExpensive() override { return false; }",
    ),
    # pip's NCCL has only this name. A cached wheel must find it in any environment.
    (
        "cmake/Modules/FindNCCL.cmake",
        'set(NCCL_LIBNAME "nccl")',
        'set(NCCL_LIBNAME libnccl.so.2)\nset(CMAKE_BUILD_RPATH "$ORIGIN/../../nvidia/nccl/lib")',
    ),
    # Gloo forgets the chosen network interface here, and binds the host name's address instead.
    (
        "horovod/common/gloo/gloo_context.cc",
        "gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
        "  auto dev = CreateDevice(device_attr);\n\n  global_ctx",
        "global_context.gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
        "  auto dev = CreateDevice(device_attr);\n\n  global_ctx",
    ),
    # Python 3.12 has no distutils.
    (
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Debug symbols slow the build and swell the wheel.
    ("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    # Ninja rejects this argument of make.
    ("setup.py", "make_args.append('VERBOSE=1')", "pass"),
    # These are run-time needs; the build would fetch them behind pip's back.
    ("setup.py", "setup_requires=require_list if is_build_action() else [],", ""),
)


def install(toolchain: Toolchain, cache_dir: Path, rebuild: bool) -> Path:
    """Installs Horovod into this interpreter, and returns the cached wheel it came from."""
    folder = cache_dir / f"horovod-{VERSION}-r{RECIPE}-{toolchain.cache_key}"
    wheel = next(folder.glob("horovod-*.whl"), None)
    if wheel is None or rebuild:
        try:
            wheel = _build(toolchain, folder)
        except HarnessError as error:
            if toolchain.nccl is None or os.environ.get("HOROVOD_GPU_OPERATIONS"):
                raise
            log.warning("%s\nTrying without NCCL; GPUs will then communicate via the CPU.", error)
            return install(dataclasses.replace(toolchain, nccl=None), cache_dir, rebuild)
    else:
        log.info("Using the cached wheel %s", wheel)
    # Every build has one version number, so pip has to be told to replace the installed one.
    log_path = folder / "install.log"
    log_path.unlink(missing_ok=True)
    _pip("Installing Horovod", ["install", "--force-reinstall", "--no-deps", wheel], log_path)
    _pip("Installing its dependencies", ["install", wheel], log_path)
    return wheel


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
        _patch(source, toolchain)
        command = [sys.executable, "setup.py", "bdist_wheel"]
        _run("Compiling Horovod", command, log_path, environ, cwd=source)
        built = next((source / "dist").glob("*.whl"))
        # Renamed last, so that an interrupted copy is never taken for a wheel.
        partial = Path(shutil.copy(built, folder / f"partial-{os.getpid()}"))
        return partial.replace(folder / built.name)


def _link_tensorflow(tools: Path) -> None:
    """Horovod splits TensorFlow's linker flags at spaces, so give it a path without any."""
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
        environ["HOROVOD_NCCL_INCLUDE"] = str(toolchain.nccl.include_dir)
        environ.setdefault("HOROVOD_NCCL_LIB", str(toolchain.nccl.include_dir.with_name("lib")))
        environ.setdefault("HOROVOD_NCCL_LINK", "SHARED")
    return environ


def _fetch_source(scratch: Path, log_path: Path, environ: Mapping[str, str]) -> Path:
    """pip honours the user's index settings, and checks the hash before it runs any code."""
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-build-isolation", "--no-binary=horovod", "--require-hashes"]
    arguments = ["download", *options, "-r", str(requirements), "-d", str(scratch)]
    _pip("Fetching Horovod's source", arguments, log_path, environ)
    with tarfile.open(scratch / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _patch(source: Path, toolchain: Toolchain) -> None:
    # horovodrun would import TensorFlow twice at every launch to learn what is known here.
    answers = [
        ("horovod/common/util.py", definition, f"{definition}\n    return {built}")
        for backend, built in (("gloo", True), ("mpi", toolchain.mpi is not None))
        for definition in [f"def {backend}_built(verbose=False):"]
    ]
    for name, old, new in (*_PATCHES, *answers):
        text = (source / name).read_text(encoding="utf-8")
        assert old in text, f"{name} lacks {old!r}"
        (source / name).write_text(text.replace(old, new), encoding="utf-8")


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
    """Runs one stage with its output in the log, showing Ninja's count as progress."""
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
