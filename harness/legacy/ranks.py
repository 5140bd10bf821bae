"""Joins the ranks of a Horovod script under any launcher, and checks their first all-reduce."""

import functools
import weakref
from typing import Any

from harness.cluster import allreduce_check, horovod_backend
from harness.cluster.rendezvous import joining
from harness.compat import Session, _tf1_sessions, tf
from harness.errors import InputError
from harness.host import launchers, process
from harness.legacy.refusals import ending_script

_JOIN_TIMEOUT_SECONDS = 600


def prepare(hvd: Any) -> None:
    """Call it once the script has imported `horovod.tensorflow`."""
    hvd.init = _joining(hvd, hvd.init)
    check = _FirstAllreduce(hvd)
    for name in ("_allreduce", "_grouped_allreduce"):
        setattr(hvd, name, check.watching(getattr(hvd, name)))
    _tf1_sessions.before_running(check.before_running)


def _joining(hvd: Any, init: Any) -> Any:
    @functools.wraps(init)
    def init_as_one_job(comm: Any = None, *arguments: Any, **keywords: Any) -> None:
        if comm is not None:  # The script chooses its ranks itself, through MPI.
            init(comm, *arguments, **keywords)
            return
        with ending_script():
            # A script's TF_CONFIG is its own business.
            launch = launchers.detect(reads_tf_config=False)
            launchers.require_whole_job(launch, reads_tf_config=False)
            horovod_backend.warn_of_unpatched_launcher(launch)
            joining.prepare_gloo(launch, _JOIN_TIMEOUT_SECONDS)
            init(comm, *arguments, **keywords)
            if hvd.size() == 1 < launch.size:
                raise InputError(
                    f"{launch.launcher} started {launch.size} ranks, but only 1 joined, so they "
                    f"would train as separate jobs. {horovod_backend.JOIN_REMEDY}"
                )

    return init_as_one_job


class _FirstAllreduce:
    """Runs the check once, before the script's first all-reduce and on the same device.

    It cannot run at `hvd.init`, because only the script's session says which GPU is this rank's.
    """

    def __init__(self, hvd: Any) -> None:
        self._hvd, self._is_done = hvd, False
        self._devices: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def watching(self, allreduce: Any) -> Any:
        @tf.autograph.experimental.do_not_convert
        @functools.wraps(allreduce)
        def watched(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
            result = allreduce(tensors, *arguments, **keywords)
            everyone = self._hvd.global_process_set
            is_global = keywords.get("process_set", everyone) is everyone
            if not self._is_done and is_global and self._has_ranks():
                self._note(tf.nest.flatten(result)[0].device)
            return result

        return watched

    def before_running(self, session: Session, config: Any) -> None:
        if not self._is_done and session.graph in self._devices:
            self._is_done = True
            with ending_script():
                allreduce_check.in_session(self._hvd, config, self._devices[session.graph])

    def _has_ranks(self) -> bool:
        return bool(self._hvd.is_initialized() and self._hvd.size() > 1)

    def _note(self, device: str) -> None:
        process.keep_ranks_alike()
        if "CPU" in device.upper():  # As an eager call is. Only a GPU has kernels to doubt.
            return
        with tf.init_scope():
            if not tf.executing_eagerly():
                self._devices.setdefault(tf.get_default_graph(), device)
                return
            self._is_done = True
            with ending_script():
                allreduce_check.in_function(self._hvd, device)
