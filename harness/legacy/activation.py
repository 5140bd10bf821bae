"""Installs the import hooks that give a process the TF1 API."""

import functools
import importlib
import logging
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from harness.host import heap
from harness.legacy import (
    advice,
    importing,
    old_keras,
    old_numpy,
    old_protos,
    old_python,
    old_scipy,
    tuning,
)
from harness.legacy.options import Options

_RESTORERS = {
    "PIL.Image": old_python.restore_pillow,
    "PIL.ImageFont": old_python.restore_pillow_fonts,
    "fractions": old_python.restore_fractions,
    "numpy": old_numpy.restore,
    "random": old_python.restore_random,
    "scipy": old_scipy.restore_top_level,
    "scipy.integrate": old_scipy.restore_names,
    "scipy.ndimage": old_scipy.restore_names,
    "scipy.signal": old_scipy.restore_names,
    "scipy.sparse": old_scipy.restore_sparse,
    "yaml": old_python.restore_yaml,
}


def activate_for_script() -> None:
    """Each bridge is built when the script first imports what it concerns.

    Until then the script can set variables, such as CUDA_VISIBLE_DEVICES, that libraries read once.
    """
    _bridge_python(options := Options.from_environment())
    if options.tune:  # The script may run `from numpy import *` before it imports TensorFlow.
        sys.meta_path.insert(0, importing.AfterImport({"numpy": lambda _: heap.keep_zeros_lazy()}))
    sys.meta_path.insert(0, importing.AfterImport({"horovod.tensorflow": _prepare_horovod}))
    sys.meta_path.insert(0, importing.FirstImport("tensorflow", _load_tensorflow_for_script))


@functools.cache
def activate() -> None:
    """Gives this process, for good, what `harness.legacy` gives a script. It imports TensorFlow.

    Call it before the old code is imported, and before any graph is built.
    """
    if "tensorflow.contrib" in sys.modules:  # This process runs under `harness.legacy`.
        return
    os.environ.update(old_keras.environment())
    _bridge_python(Options())
    _bridge_tensorflow(Options())
    _mend_step_races()


def _bridge_python(options: Options) -> None:
    old_python.restore_standard_library()
    keras = functools.partial(old_keras.module, version=2 if options.tf2 else 1)
    sys.meta_path[:0] = [
        old_protos.OldProtos(),
        importing.Renamed(old_keras.is_module, keras),
        importing.Renamed(old_scipy.MODULES.get, old_scipy.moved_module),
        importing.AfterImport(_RESTORERS),
    ]
    sys.meta_path.append(importing.Shims())


def _load_tensorflow_for_script() -> None:
    if "harness.compat" in sys.modules:
        # One of our own programs, which the script started.
        importlib.import_module("tensorflow")
        return
    options = Options.from_environment()
    _bridge_tensorflow(options)
    _guard_training(options)
    if options.tune:
        tuning.apply()
    _mend_step_races()
    _avoid_onednns_faults()
    # The script decides what is logged.
    logging.getLogger("tensorflow").setLevel(logging.NOTSET)


def _bridge_tensorflow(options: Options) -> None:
    from harness.compat import _tf1, _tf1_sessions, tf
    from harness.legacy import automatic_precision
    from harness.legacy.contrib import tpu

    _tf1.restore_estimator()
    if switch := old_numpy.switch_for_each_thread():
        _tf1_sessions.before_py_funcs(switch)
    sys.meta_path.insert(0, importing.OldModules(with_contrib=not options.tf2))
    sys.meta_path.append(importing.GoneModules())
    _yield_flag_names(tf.flags.FLAGS)
    _explain_missing_estimators()
    if not options.tf2:
        tf.distribute.cluster_resolver.TPUClusterResolver = tpu.TPUClusterResolver
        _tf1.become_tf1()
        automatic_precision.follow_environment()


def _mend_step_races() -> None:
    from harness.compat import _tf1_sessions, change_training_specs, tf
    from harness.graph_edits import rules
    from harness.graph_edits.global_step import GlobalStepOrder

    def mend(owner: Any, inputs: list[Any], spec: Any) -> Any:
        rules.apply(tf.get_default_graph(), [GlobalStepOrder(spec)])
        return spec

    change_training_specs(mend)
    _tf1_sessions.before_extending(
        lambda graph, is_new: rules.apply(graph, [GlobalStepOrder()], is_new)
    )


def _avoid_onednns_faults() -> None:
    """Also under --notune, since TensorFlow turns oneDNN on by itself on many processors."""
    from harness.compat import _tf1_sessions, onednn_is_on
    from harness.graph_edits import strided_gradients
    from harness.legacy import empty_batches

    strided_gradients.mend(also_in_plain_graphs=True)
    if onednn_is_on():
        _tf1_sessions.on_empty_feeds(empty_batches.bypass_kernels)


def _guard_training(options: Options) -> None:
    """What only a script gets. For a model under `harness.train`, the runner does all this."""
    from harness.legacy import gpus, hooks, stopping

    gpus.prepare()
    if options.throughput_log:
        hooks.log_throughput(Path(options.throughput_log), options.throughput_every_steps)
    if options.checkpoint_on_sigterm:
        stopping.add_to_estimators()


def _prepare_horovod(hvd: Any) -> None:
    # Importing it has imported TensorFlow. One of our own programs joins its ranks itself.
    if "harness.legacy.gpus" in sys.modules:
        from harness.legacy import ranks

        ranks.prepare(hvd)


def _explain_missing_estimators() -> None:
    for version in (1, 2):
        api: Any = sys.modules[f"tensorflow.compat.v{version}.estimator"]
        api.__getattr__ = _refuse_estimator


def _refuse_estimator(name: str) -> NoReturn:
    remedy = advice.NAMES.get(f"tensorflow.estimator.{name}", "")
    raise AttributeError(f"tf.estimator.{name} is not available. {remedy}".strip())


def _yield_flag_names(flags: Any) -> None:
    """A script may define a flag, such as --log_dir, that absl or TensorFlow has since taken."""
    for module, defined in flags.flags_by_module_dict().items():
        if module.partition(".")[0] in ("absl", "tensorflow"):
            for flag in defined:
                flag.allow_override = True
