"""Patches Horovod for an old script, so that its ranks form one job under any launcher.

A test all-reduce also checks Horovod's GPU kernels, just before the script's first all-reduce.
"""

import functools
import weakref
from typing import Any

from harness.cluster import allreduce_check, horovod_backend
from harness.cluster.rendezvous import joining
from harness.compat import Session, Tensor, tf
from harness.errors import InputError
from harness.host import launchers, process
from harness.legacy.refusals import ending_script
from harness.legacy.tf1 import sessions
from harness.nn.dependencies import ancestors
from harness.patching import Patch, When, within

_JOIN_TIMEOUT_SECONDS = 600

_INIT = Patch(
    When.SCRIPT,
    "horovod.tensorflow.init",
    "Joins the ranks under launchers other than `horovodrun`, and ends the script with an error if "
    "they would train as separate jobs.",
)
_ALLREDUCES = Patch(
    When.SCRIPT,
    within("horovod.tensorflow", "_allreduce _grouped_allreduce"),
    "Finds the script's first all-reduce on a GPU, so that a test all-reduce can run before it.",
)
_SESSIONS = Patch(
    When.SCRIPT,
    sessions.RUN_OR_MAKE_CALLABLE,
    "Checks that Horovod's GPU kernels sum correctly before a session runs its first all-reduce.",
)


def prepare(hvd: Any) -> None:
    """Patches the module `horovod.tensorflow`, which an old script has just imported, as `hvd`.

    `hvd.init` then connects the ranks under launchers other than `horovodrun` too, and a test
    all-reduce checks the sums before the script's first all-reduce on a GPU. If either fails, the
    script exits with an error.
    """
    _INIT.wrap(functools.partial(_init_as_one_job, hvd))
    check = _FirstAllreduce(hvd)
    _ALLREDUCES.replace(check.watching)
    sessions.before_running(_SESSIONS, check.before_running)


def _init_as_one_job(
    hvd: Any, init: Any, comm: Any = None, *arguments: Any, **keywords: Any
) -> None:
    if comm is not None:  # The script chooses its ranks itself, through MPI.
        init(comm, *arguments, **keywords)
        return
    with ending_script():
        # TF_CONFIG is left for the script to interpret.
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


class _FirstAllreduce:
    """Checks Horovod's GPU kernels with one test all-reduce, just before the script's first one.

    Kernels that were built for another GPU would silently give wrong sums, so the script exits with
    an error if the test fails. The test waits for that moment, and uses the same device, because
    only then is it sure that every rank takes part, and that the script has chosen its GPU.
    """

    def __init__(self, hvd: Any) -> None:
        self._hvd, self._is_done = hvd, False
        # The names of each graph's all-reduces.
        self._built: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()

    def watching(self, allreduce: Any) -> Any:
        """Returns a wrapper of the Horovod function `allreduce` that watches for its use on a GPU.

        In graph mode, the wrapper records each such op, so that `before_running` can test Horovod's
        kernels before the op first runs. Under eager execution it runs that test itself, once.
        """

        @tf.autograph.experimental.do_not_convert
        @functools.wraps(allreduce)
        def watched(tensors: Any, *arguments: Any, **keywords: Any) -> Any:
            result, hvd = allreduce(tensors, *arguments, **keywords), self._hvd
            is_global = keywords.get("process_set", hvd.global_process_set).process_set_id == 0
            if not self._is_done and is_global and hvd.is_initialized() and hvd.size() > 1:
                self._note(tf.nest.flatten(result)[0])
            return result

        return watched

    def before_running(self, session: Session, config: Any, fetched: list[Any]) -> None:
        """Tests Horovod's GPU kernels, once, if a session is about to run a recorded all-reduce.

        If a test all-reduce gives wrong sums, it prints an error and exits.

        Args:
            session: The script's session. The test runs in a separate one.
            config: That session's `ConfigProto`.
            fetched: The ops that the session is about to run.
        """
        if self._is_done or not (names := self._built.get(session.graph)):
            return
        if first := next((op for op in ancestors(fetched) if op.name in names), None):
            self._is_done = True
            with ending_script():
                allreduce_check.in_session(self._hvd, config, first.device)

    def _note(self, result: Tensor) -> None:
        process.keep_ranks_alike()  # The script may have set XLA_FLAGS since it started.
        if "CPU" in result.device.upper():  # Only the GPU kernels need the test.
            return
        if not tf.executing_eagerly_outside_functions():
            self._built.setdefault(result.graph, set()).add(result.op.name)
            return
        self._is_done = True
        with ending_script(), tf.init_scope():
            allreduce_check.in_function(self._hvd, result.device)
