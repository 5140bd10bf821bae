"""Runs a distributed script as one rank, also where Horovod or `smdistributed` is not installed.

The stand-ins compute what Horovod 0.28 computes on one rank.
"""

import importlib
import importlib.machinery
import json
import re
import sys
import types
from typing import Any, Dict, Mapping

# The function in `modules.py` that gives the contents of each stand-in.
_CONTENTS = {
    "horovod": None,
    "horovod.keras": "for_keras",
    "horovod.keras.callbacks": "callbacks_for_keras",
    "horovod.tensorflow": "for_tensorflow",
    "horovod.tensorflow.compression": "compression",
    "horovod.tensorflow.functions": "for_tensorflow",
    "horovod.tensorflow.mpi_ops": "for_tensorflow",
    "horovod.tensorflow.sync_batch_norm": "for_tensorflow",
    "horovod.tensorflow.keras": "for_tf_keras",
    "horovod.tensorflow.keras.callbacks": "callbacks_for_tf_keras",
    "smdistributed": None,
    "smdistributed.dataparallel": None,
    "smdistributed.dataparallel.tensorflow": "for_smdistributed",
    "smdistributed.dataparallel.tensorflow.keras": "for_tf_keras",
    "smdistributed.dataparallel.tensorflow.keras.callbacks": "callbacks_for_tf_keras",
}

_OF_A_LAUNCHER = re.compile(
    r"HOROVOD_(RANK|SIZE|HOSTNAME|CONTROLLER|CPU_OPERATIONS|ELASTIC|(LOCAL|CROSS|GLOO)_.*)"
    r"|OMPI_(?!ALLOW_RUN_AS_ROOT).*|(PMI|PMIX|PRTE|HYDRA|HYDI|MV2_COMM_WORLD)_.*|MPI_LOCAL.*"
    r"|SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NNODES|NODELIST|JOB_NODELIST|JOB_NUM_NODES)"
    r"|SLURM_(STEP|NTASKS|TASKS_PER_NODE|SRUN_|PMI).*"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|JOB_COMPLETION_INDEX|TF_CONFIG"
    r"|SMDATAPARALLEL_.*"
)


def install() -> None:
    """Makes Horovod and `smdistributed.dataparallel` importable. Installed ones are left alone."""
    if not any(isinstance(x, _Finder) for x in sys.meta_path):
        finder: Any = _Finder()
        sys.meta_path.insert(0, finder)


def environment(environ: Mapping[str, str]) -> Dict[str, str]:
    """Returns environment variables without those that would make a process one of many ranks."""
    kept = {name: x for name, x in environ.items() if not _OF_A_LAUNCHER.fullmatch(name)}
    # SageMaker's scripts fail without their lists of hosts, so those keep only this host.
    host = kept.get("SM_CURRENT_HOST")
    for name in ("SM_HOSTS", "SM_RESOURCE_CONFIG", "SM_TRAINING_ENV"):
        if host and name in kept:
            try:
                value = json.loads(kept[name])
            except ValueError:
                continue
            kept[name] = json.dumps([host] if name == "SM_HOSTS" else _on_one_host(value, host))
    return kept


def _on_one_host(settings: Any, host: str) -> Any:
    if not isinstance(settings, dict):
        return settings
    alone = {"hosts": [host], "master_hostname": host, "is_master": True}
    return {key: alone.get(key) or _on_one_host(value, host) for key, value in settings.items()}


class _StandIn(types.ModuleType):
    """A module that explains why it lacks a name."""

    def __getattr__(self, name: str) -> Any:
        full_name = f"{self.__name__}.{name}"
        if full_name in _CONTENTS:
            return importlib.import_module(full_name)
        raise AttributeError(_lacks(full_name))


def _lacks(name: str) -> str:
    return (
        f"{name} is not part of the one-rank stand-in that harness.verify uses where "
        f"{name.partition('.')[0]} is not installed. Install the real package for {sys.executable}."
    )


class _Finder:
    """An import hook that supplies a stand-in if no other hook finds the package."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        package = name.partition(".")[0]
        if name != package:
            if not isinstance(sys.modules.get(package), _StandIn):
                return None
            if name not in _CONTENTS:
                raise ModuleNotFoundError(_lacks(name))
        elif name not in _CONTENTS or self._is_asking or self._is_installed(name):
            return None
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=True)

    def _is_installed(self, name: str) -> bool:
        self._is_asking = True
        try:
            specs = [x.find_spec(name, None) for x in sys.meta_path if hasattr(x, "find_spec")]
        finally:
            self._is_asking = False
        # Any folder of that name is found as a namespace package, which has no loader.
        return any(x and (x.loader or _has_subpackage(x)) for x in specs)

    def create_module(self, spec: Any) -> Any:
        return _StandIn(spec.name)

    def exec_module(self, module: Any) -> None:
        function = _CONTENTS[module.__name__]
        if function:
            from . import modules

            vars(module).update(getattr(modules, function)())


def _has_subpackage(spec: Any) -> bool:
    """Returns whether a namespace package holds the real library, as SageMaker's does."""
    places = list(spec.submodule_search_locations or ())
    return bool(importlib.machinery.PathFinder.find_spec("dataparallel", places))
