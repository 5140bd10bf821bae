"""Builds Horovod for the installed TensorFlow, and installs it into this Python environment.

The build always includes Gloo. It includes MPI and NCCL if they are installed. The built wheel is
cached, so installing it again is quick.
"""

import logging
import subprocess
import sys
from pathlib import Path

from harness import app
from harness.cli.flagset import Flags, FlagSet
from harness.cluster.horovod_build import installer, toolchain
from harness.errors import HarnessError
from harness.host import hardware
from harness.storage import files

log = logging.getLogger("harness")

_LOAD = "from harness.cluster.horovod_backend import import_horovod; import_horovod()"


def define_flags(flags: FlagSet) -> None:
    """Defines the flags that control the cache of built wheels."""
    flags.text("cache_dir", None, "Directory of built wheels. Default: ~/.cache/harness.")
    flags.switch("rebuild", False, "Build Horovod again even if the cache has a matching wheel.")


def main(flags: Flags) -> None:
    """Builds and installs Horovod, and then checks in a new process that it can be imported."""
    cache_dir = Path(flags.cache_dir or files.cache_directory()).expanduser().absolute()
    found = toolchain.detect()
    if found.nccl is None and hardware.count_gpus() > 1:
        log.warning(
            "building Horovod without NCCL, so this machine's GPUs will communicate through the "
            "CPU, which is slow. %s",
            toolchain.NCCL_REMEDY,
        )
    installer.install(found, cache_dir, flags.rebuild)
    loaded = subprocess.run([sys.executable, "-c", _LOAD], capture_output=True, text=True)
    if loaded.returncode:
        cause = (loaded.stderr.splitlines() or ["it crashed"])[-1]
        raise HarnessError(
            f"Horovod is installed but does not load ({cause}). Run 'python -m "
            "harness.install_horovod --rebuild' to build it again."
        )
    log.info("Horovod %s is installed.", installer.VERSION)


if __name__ == "__main__":
    app.run(main, define_flags)
