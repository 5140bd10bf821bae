"""Checks this installation: versions, devices, Horovod's build and harness's patches.

It prints a remedy for each fault, and exits with status 1 if there is any.
"""

import importlib.util
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from harness import app, patching
from harness.cli.flagset import Flags
from harness.cluster.horovod_build import patches, toolchain
from harness.errors import HarnessError
from harness.host import gpu_faults, hardware, load, process
from harness.legacy import old_keras
from harness.version import __version__

_BUILD = "Run 'python -m harness.install_horovod'."
_LOAD_SECONDS = 0.5


class Finding(NamedTuple):
    """The result of one check of the installation, which `harness doctor` prints as one line.

    `subject` is what was checked, such as "Horovod", and `state` is what was found. `remedy` says
    how to fix a fault, and is None if the check passed.
    """

    subject: str
    state: str
    remedy: str | None = None
    # A temporary fault is printed as a note, and does not change the exit status.
    is_temporary: bool = False


def main(flags: Flags) -> None:
    """Checks the installation and prints each result. Raises `HarnessError` if any is a fault."""
    process.prepare()
    faults = 0
    for subject, state, remedy, is_temporary in _findings():
        verdict = "ok" if not remedy else "note" if is_temporary else "FAULT"
        print(f"{verdict:<7}{subject:<12}{state}", flush=True)
        if remedy:
            print(f"{'':<19}{remedy}")
            faults += not is_temporary
    if faults:
        raise HarnessError(f"{faults} fault(s) found. A remedy is printed under each.")


def _findings() -> Iterator[Finding]:
    yield Finding("harness", __version__)
    yield Finding("Python", f"{platform.python_version()} ({sys.executable})")
    bfloat16 = "with" if hardware.has_bfloat16() else "without"
    onednn = "on" if process.uses_onednn() else "off"
    yield Finding("CPU", f"{hardware.usable_cores()} cores, {bfloat16} bfloat16, oneDNN {onednn}")
    yield _load_finding()
    try:
        os.environ.update(old_keras.environment())
        has_keras_2 = True
    except HarnessError:
        has_keras_2 = False
    try:
        from harness.compat import tf
    except Exception as error:  # A broken installation fails in every way there is.
        remedy = "Run 'pip install --force-reinstall tensorflow tensorflow-estimator==2.15.0'."
        yield Finding("TensorFlow", f"does not load with Estimator: {error}", remedy)
        return
    yield Finding("TensorFlow", tf.__version__)
    yield Finding("Estimator", metadata.version("tensorflow-estimator"))
    gpus = len(tf.config.experimental.list_physical_devices("GPU"))
    if fault := gpu_faults.find(tensorflow_has_gpus=gpus > 0):
        yield Finding("GPUs", *fault)
    else:
        yield Finding("GPUs", str(gpus or "none"))
    if fault := gpu_faults.find_hidden_peers():
        yield Finding("Slurm", *fault)
    yield from _horovod_findings(gpus)
    yield from patch_findings(has_keras_2)


def patch_findings(has_keras_2: bool) -> Iterator[Finding]:
    """Checks that everything which harness monkey-patches in other packages still exists.

    It yields a `Finding`, a line for `harness doctor`, for each patch whose target is gone, and
    then one that counts the patches. Patches of packages that are not installed are skipped.

    Args:
        has_keras_2: Whether Keras 2 is available. If not, the patches that only the emulated TF1
            API needs are skipped too.
    """
    try:
        from harness.legacy.tf1 import tpu

        tpu.load_estimator_api(1)  # TPUEstimator can be imported only after this.
        declared = patching.declared()
    except Exception as error:
        yield Finding("Patches", f"cannot be loaded: {error}", patching.REMEDY)
        return
    found = skipped = 0
    for patch in declared:
        is_installed = importlib.util.find_spec(patch.targets[0].partition(".")[0])
        if not is_installed or (patch.when is patching.When.TF1 and not has_keras_2):
            skipped += 1
        elif fault := patch.fault():
            yield Finding("Patches", fault, patching.REMEDY)
        else:
            found += 1
    unchecked = f"; {skipped} are for packages that are not installed" * bool(skipped)
    yield Finding("Patches", f"{found} of {len(declared)} have their targets{unchecked}")


def _load_finding() -> Finding:
    start = load.Usage.now()
    time.sleep(_LOAD_SECONDS)
    share = load.share_of_others([load.Usage.now().since(start)])
    remedy = (
        "Training would be slow now, with uneven timings. 'top' shows which programs are running."
    )
    state = f"other programs take {share:.0%} of the cores"
    return Finding("Load", state, remedy if share >= load.BUSY else None, is_temporary=True)


def _horovod_findings(gpus: int) -> Iterator[Finding]:
    from harness.cluster.horovod_backend import import_horovod

    try:
        version = metadata.version("horovod")
        hvd = import_horovod()
    except (metadata.PackageNotFoundError, HarnessError) as error:
        broken = isinstance(error, HarnessError)
        state = str(error) if broken else "not installed, so only one process can train"
        yield Finding("Horovod", state, _BUILD)
        if toolchain.find_compiler() is None:
            yield Finding(
                "Compiler",
                "no C++ compiler was found to build Horovod with",
                toolchain.COMPILER_REMEDY,
            )
        return
    built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    parts = ", ".join(f"{name} {'yes' if has else 'no'}" for name, has in built.items())
    yield Finding("Horovod", f"{version}; {parts}", None if built["Gloo"] else _BUILD)
    if (mpi := toolchain.find_mpi()) and not built["MPI"]:
        yield Finding("MPI", f"{mpi} is installed, but Horovod was built without it", _BUILD)
    if gpus > 1 and not built["NCCL"]:
        yield Finding(
            "NCCL",
            "Horovod was built without it, so GPUs will communicate through the CPU",
            toolchain.NCCL_REMEDY,
        )
    if fault := patches.find_launcher_fault():
        yield Finding("horovodrun", *fault)
    launcher, folder = shutil.which("horovodrun"), Path(sys.executable).parent
    remedy = f"Activate this environment, or put {folder} on PATH."
    yield Finding("horovodrun", launcher or "not on PATH", None if launcher else remedy)


if __name__ == "__main__":
    app.run(main, lambda flags: None)
