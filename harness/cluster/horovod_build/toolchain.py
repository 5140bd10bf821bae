"""Finds the TensorFlow, C++ compiler, MPI, CUDA toolkit and NCCL to build Horovod with."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from harness.errors import InputError

COMPILER_REMEDY = (
    "Install a C++ compiler: 'apt-get install g++' (Debian, Ubuntu), 'dnf install gcc-c++' "
    "(Fedora, RHEL) or 'xcode-select --install' (macOS)."
)
NCCL_REMEDY = (
    "To get NCCL, run \"pip install '/path/to/checkout[gpu]'\" and install the CUDA toolkit (for "
    "nvcc). Then run 'python -m harness.install_horovod'."
)
_ARCHITECTURES_VARIABLE = "HOROVOD_BUILD_CUDA_CC_LIST"


@dataclass(frozen=True)
class Nccl:
    """An installed NCCL library, and the CUDA toolkit that compiles Horovod's kernels for it."""

    version: str
    include_dir: Path
    cuda_home: Path
    cuda_version: str
    # The compute capabilities that Horovod's kernels are compiled for, such as 80 and 90.
    architectures: tuple[int, ...]

    @property
    def cache_key(self) -> str:
        """The NCCL version, CUDA version and GPU architectures, as part of a directory name."""
        architectures = "_".join(map(str, self.architectures))
        return f"nccl_{self.version}-cuda_{self.cuda_version}-sm_{architectures}"


@dataclass(frozen=True)
class Toolchain:
    """The versions of TensorFlow, MPI and NCCL that a Horovod wheel is built against.

    `mpi` and `nccl` are None for a build without them.
    """

    tensorflow: str
    mpi: str | None
    nccl: Nccl | None

    @property
    def cache_key(self) -> str:
        """A name that is the same for two toolchains only if they can share a Horovod wheel."""
        return "-".join(
            [
                f"py{sys.version_info.major}.{sys.version_info.minor}",
                platform.machine(),
                self.tensorflow,
                f"mpi_{self.mpi or 'none'}",
                self.nccl.cache_key if self.nccl else "nccl_none",
            ]
        )


def detect() -> Toolchain:
    """Returns the installed TensorFlow, MPI and NCCL. Raises `InputError` without TensorFlow."""
    for name in ("tensorflow", "tensorflow-cpu"):
        for tensorflow in metadata.distributions(name=name):
            return Toolchain(f"{tensorflow.name}_{tensorflow.version}", find_mpi(), find_nccl())
    raise InputError("TensorFlow is not installed. Run 'pip install tensorflow' first.")


def find_compiler() -> str | None:
    """Returns the path of the C++ compiler ($CXX, or else one on PATH), or None without one."""
    names = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
    return next(filter(None, map(shutil.which, names)), None)


def find_mpi() -> str | None:
    """Returns the MPI implementation and its version, such as "openmpi4.1.4".

    Returns None if `mpirun` or `mpicxx` is missing, or if HOROVOD_WITHOUT_MPI=1.
    """
    launcher = shutil.which("mpirun")
    if os.environ.get("HOROVOD_WITHOUT_MPI") == "1" or not (launcher and shutil.which("mpicxx")):
        return None
    banner = subprocess.run([launcher, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"\d+(\.\d+)+", banner)
    is_open_mpi = "Open MPI" in banner or "OpenRTE" in banner
    return ("openmpi" if is_open_mpi else "mpich") + version.group() if version else None


def find_nccl() -> Nccl | None:
    """Returns the NCCL to build Horovod with, or None if NCCL or nvcc is missing.

    It also returns None if HOROVOD_GPU_OPERATIONS names something other than NCCL.
    """
    if os.environ.get("HOROVOD_GPU_OPERATIONS", "NCCL") != "NCCL":
        return None
    if (cuda_home := find_cuda_home()) is None:
        return None
    # Prefer NCCL from pip to the system's, because that is the one that TensorFlow loads.
    from_pip = [Path(folder, "nvidia/nccl") for folder in sys.path]
    homes = (os.environ.get("HOROVOD_NCCL_HOME"), *from_pip, cuda_home, "/usr", "/usr/local")
    for home in filter(None, homes):
        header = Path(home, "include/nccl.h").absolute()
        if header.is_file():
            parts = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) +(\d+)", header.read_text())
            compiler = (_cuda_version(cuda_home), _architectures(cuda_home))
            return Nccl(".".join(parts), header.parent, cuda_home, *compiler)
    return None


def _cuda_version(cuda_home: Path) -> str:
    found = re.search(r"release (\d+\.\d+)", _ask_nvcc(cuda_home, "--version"))
    return found[1] if found else "unknown"


def _architectures(cuda_home: Path) -> tuple[int, ...]:
    """Returns the compute capabilities in HOROVOD_BUILD_CUDA_CC_LIST, or else all that nvcc has."""
    known = set(map(int, re.findall(r"sm_(\d+)", _ask_nvcc(cuda_home, "--list-gpu-code"))))
    if not (given := os.environ.get(_ARCHITECTURES_VARIABLE)):
        return tuple(sorted(known))
    wanted = {int(word) if word.strip().isdecimal() else 0 for word in given.split(",")}
    if not wanted <= known:
        raise InputError(
            f"{_ARCHITECTURES_VARIABLE}={given} names a GPU that the nvcc in {cuda_home} cannot "
            f"compile for. Choose from {','.join(map(str, sorted(known)))}, or set "
            "HOROVOD_CUDA_HOME to another CUDA toolkit."
        )
    return tuple(sorted(wanted))


def _ask_nvcc(cuda_home: Path, option: str) -> str:
    return subprocess.run([cuda_home / "bin/nvcc", option], capture_output=True, text=True).stdout


def find_cuda_home() -> Path | None:
    """Returns the CUDA toolkit's directory, or None if there is no nvcc.

    HOROVOD_CUDA_HOME is used if it is set. Otherwise nvcc is asked where it is installed, since the
    one on PATH may be a wrapper script.
    """
    if stated := os.environ.get("HOROVOD_CUDA_HOME"):
        return Path(stated) if Path(stated, "bin/nvcc").exists() else None
    if (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")) is None:
        return None
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    plan = subprocess.run(command, capture_output=True, text=True).stderr
    told = re.search(r"^#\$ _HERE_=(.+)", plan, re.MULTILINE)
    return Path(told[1]).parent if told else Path(nvcc).resolve().parents[1]
