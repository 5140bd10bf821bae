"""Builds Horovod for the installed TensorFlow, and installs it into this environment.

It always has Gloo, and MPI and NCCL when they are found. The wheel is cached.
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
    flags.text("cache_dir", None, "Where wheels are kept. Default: ~/.cache/harness.")
    flags.switch("rebuild", False, "Build even if a wheel is cached.")


def main(flags: Flags) -> None:
    cache_dir = Path(flags.cache_dir or files.cache_directory()).expanduser().absolute()
    found = toolchain.detect()
    if found.nccl is None and hardware.count_gpus() > 1:
        log.warning(
            "building without NCCL, so this machine's GPUs will communicate through the CPU. %s",
            toolchain.NCCL_REMEDY,
        )
    installer.install(found, cache_dir, flags.rebuild)
    loaded = subprocess.run([sys.executable, "-c", _LOAD], capture_output=True, text=True)
    if loaded.returncode:
        cause = (loaded.stderr.splitlines() or ["it crashed"])[-1]
        raise HarnessError(f"Horovod is installed but does not load ({cause}). Try --rebuild.")
    log.info("Horovod %s is installed.", installer.VERSION)


if __name__ == "__main__":
    app.run(main, define_flags)
