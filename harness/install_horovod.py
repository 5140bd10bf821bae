"""Builds Horovod for the installed TensorFlow, and installs it into this environment.

It always has Gloo, and MPI and NCCL when they are found. The wheel is cached.
"""

import logging
import subprocess
import sys
from pathlib import Path

from harness import files
from harness.cli import program
from harness.cli.flagset import Flags, FlagSet
from harness.cluster import horovod_build, toolchain
from harness.errors import HarnessError

log = logging.getLogger("harness")

_LOAD = "from harness.cluster.horovod_backend import import_horovod; import_horovod()"


def define_flags(flags: FlagSet) -> None:
    flags.text("cache_dir", None, "Where wheels are kept. Default: ~/.cache/harness.")
    flags.switch("rebuild", False, "Build even if a wheel is cached.")


def main(flags: Flags) -> None:
    cache_dir = Path(flags.cache_dir or files.cache_directory()).expanduser().absolute()
    horovod_build.install(toolchain.detect(), cache_dir, flags.rebuild)
    loaded = subprocess.run([sys.executable, "-c", _LOAD], capture_output=True, text=True)
    if loaded.returncode:
        cause = (loaded.stderr.splitlines() or ["it crashed"])[-1]
        raise HarnessError(f"Horovod is installed but does not load ({cause}). Try --rebuild.")
    log.info("Horovod %s is installed.", horovod_build.VERSION)


if __name__ == "__main__":
    program.run(main, define_flags)
