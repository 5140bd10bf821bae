"""Applies, in the right order, the patches that let a process run TF1 code."""

import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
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
from harness.legacy.tf1 import modules, sessions
from harness.patching import Patch, When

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

_LIBRARY_HOOKS = Patch(
    When.LEGACY,
    "sys.meta_path",
    "Adds import hooks that load `_pb2` files from an old `protoc`, offer Keras 2 as `keras`, find "
    "the moved modules of SciPy and scikit-learn, and patch each library once it is imported.",
)
_KERAS_HOOK = Patch(
    When.TF1, "sys.meta_path", "Adds an import hook that makes `keras` stand-alone Keras 2.2."
)
_SHIM_HOOK = Patch(
    When.LEGACY,
    "sys.meta_path",
    "Adds an import hook that supplies `dllogger`, `sagemaker_tensorflow` and `smdistributed` if "
    "the real packages are not installed.",
)
_OLD_MODULE_HOOK = Patch(
    When.LEGACY, "sys.meta_path", "Adds an import hook for TensorFlow's modules that have moved."
)
_CONTRIB_HOOK = Patch(When.TF1, "sys.meta_path", "Adds an import hook for `tensorflow.contrib`.")
_GONE_MODULE_HOOK = Patch(
    When.LEGACY,
    "sys.meta_path",
    "Adds an import hook that lets TensorFlow's removed modules and `nvidia.dali` be imported but "
    "not used. It reads the importing line, so that a `try` with a fallback still takes that.",
)
_SCRIPT_HOOKS = Patch(
    When.SCRIPT,
    "sys.meta_path",
    "Adds import hooks that patch TensorFlow, Horovod and `numpy.zeros` only when the script "
    "imports them, so that it can first set variables such as `CUDA_VISIBLE_DEVICES`.",
)
_PY_FUNC_PROMOTION = Patch(
    When.LEGACY,
    "tensorflow.python.ops.script_ops.FuncRegistry.__call__",
    "With NumPy 2.1, turns on NumPy 1's type promotion in the thread that runs a `tf.py_func`.",
)
_FLAG_NAMES = Patch(
    When.LEGACY,
    "absl.flags.FLAGS[*].allow_override",
    "Lets a script define a flag, such as `--log_dir`, that absl or TensorFlow now defines too.",
)
_MISSING_ESTIMATORS = Patch(
    When.LEGACY,
    (f"{api['tensorflow.estimator']}.__getattr__" for api in modules.API.values()),
    "Says what to use instead of a removed name of `tf.estimator`, such as the boosted trees.",
    is_new=True,
)
_TPU_RESOLVER = Patch(
    When.TF1,
    "tensorflow.compat.v1.distribute.cluster_resolver.TPUClusterResolver",
    "Resolves any TPU's name to this machine, without asking a cloud service.",
)
_STEP_ORDER_IN_ESTIMATORS = Patch(
    When.LEGACY,
    sessions.CALL_MODEL_FN,
    "Orders the reads of `global_step` in a train op against its increment, which would race.",
)
_STEP_ORDER_IN_SESSIONS = Patch(
    When.LEGACY,
    sessions.EXTEND_GRAPH,
    "Orders the reads of `global_step` against its increment in a script that has no Estimator.",
)
_EMPTY_BATCHES = Patch(
    When.SCRIPT,
    sessions.RUN,
    "With oneDNN, bypasses convolutions and pooling when an empty batch is fed, because oneDNN "
    "returns a wrong shape or aborts.",
)


def activate_for_script() -> None:
    """Installs the import hooks that patch each library for TF1 code when a script imports it.

    `sitecustomize` calls it as the script's Python starts. It does not import TensorFlow, so the
    script can still set variables, such as CUDA_VISIBLE_DEVICES, that libraries read only once.
    """
    _patch_python(options := Options.from_environment())
    changes: dict[str, Callable[[Any], None]] = {"horovod.tensorflow": _prepare_horovod}
    if options.tune:  # The script may run `from numpy import *` before it imports TensorFlow.
        changes["numpy"] = lambda numpy: heap.keep_zeros_lazy()
    _SCRIPT_HOOKS.add_import_hooks(
        importing.FirstImport("tensorflow", _load_tensorflow_for_script),
        importing.AfterImport(changes),
    )


def activate() -> None:
    """Imports TensorFlow, and permanently patches it and libraries such as NumPy for TF1 code.

    harness's own programs call this when given --tf1. Call it before the old code is imported, and
    before any graph is built. A second call does nothing.
    """
    if "tensorflow.contrib" in sys.modules:  # This function or `harness.legacy` has done it.
        return
    os.environ.update(old_keras.environment())
    _patch_python(Options())
    _patch_tensorflow(Options())
    _order_global_step()


def _patch_python(options: Options) -> None:
    old_python.restore_standard_library()
    keras_1, keras_2 = (functools.partial(old_keras.module, version=x) for x in (1, 2))
    _LIBRARY_HOOKS.add_import_hooks(
        old_protos.OldProtos(),
        importing.Renamed(old_keras.is_module, keras_2),
        importing.Renamed(old_scipy.MODULES.get, old_scipy.moved_module),
        importing.AfterImport(_RESTORERS),
    )
    if not options.tf2:
        _KERAS_HOOK.add_import_hooks(importing.Renamed(old_keras.is_module, keras_1))
    _SHIM_HOOK.add_import_hooks(importing.Shims(), last=True)


def _load_tensorflow_for_script() -> None:
    if "harness.compat" in sys.modules:
        # This is one of our own programs, which the script has started.
        importlib.import_module("tensorflow")
    else:
        patch_tensorflow_for_script(Options.from_environment())


def patch_tensorflow_for_script(options: Options) -> None:
    """Imports TensorFlow, and applies all its patches for a script that `harness.legacy` runs.

    They restore Estimator and the TF1 API, check the GPUs, and work around oneDNN's faults.
    `options`, the flags of `harness.legacy`, can leave out the TF1 API, and choose whether to tune
    for CPUs, log the throughput, and save a checkpoint on a stop signal.
    """
    _patch_tensorflow(options)
    from harness.compat import onednn_is_on
    from harness.graph_edits import strided_gradients
    from harness.legacy import empty_batches, gpus, hooks, stopping

    gpus.prepare()
    if options.throughput_log:
        hooks.log_throughput(Path(options.throughput_log), options.throughput_every_steps)
    if options.checkpoint_on_sigterm:
        stopping.add_to_estimators()
    if options.tune:
        tuning.apply()
    _order_global_step()
    # These are needed under --notune too, since TensorFlow turns oneDNN on for many processors.
    strided_gradients.mend(also_in_plain_graphs=True)
    if onednn_is_on():
        sessions.on_empty_feeds(_EMPTY_BATCHES, empty_batches.bypass_kernels)
    # The script decides what is logged.
    logging.getLogger("tensorflow").setLevel(logging.NOTSET)


def _patch_tensorflow(options: Options) -> None:
    """Imports TensorFlow, and restores Estimator, its old modules and the TF1 API.

    These are the patches that both `harness.legacy` and the flag --tf1 of harness's own programs
    need. If `options.tf2` is set, TF2's API and behavior are kept, and there is no `tf.contrib`.
    """
    from harness.compat import tf
    from harness.legacy import automatic_precision
    from harness.legacy.contrib import tpu
    from harness.legacy.tf1 import api, names

    api.restore_estimator()
    names.restore_smallest_epsilon()
    if switch := old_numpy.switch_for_each_thread():
        _PY_FUNC_PROMOTION.wrap(switch)
    _OLD_MODULE_HOOK.add_import_hooks(importing.OldModules())
    _GONE_MODULE_HOOK.add_import_hooks(importing.GoneModules(), last=True)
    for module, flags in tf.flags.FLAGS.flags_by_module_dict().items():
        for flag in flags if module.partition(".")[0] in ("absl", "tensorflow") else ():
            _FLAG_NAMES.assign(flag, "allow_override", True)
    _MISSING_ESTIMATORS.set(_refuse_estimator)
    if not options.tf2:
        _CONTRIB_HOOK.add_import_hooks(importing.Contrib())
        _TPU_RESOLVER.set(tpu.TPUClusterResolver)
        api.become_tf1()
        automatic_precision.follow_environment()


def _order_global_step() -> None:
    from harness.compat import tf
    from harness.graph_edits import rules
    from harness.graph_edits.global_step import GlobalStepOrder

    def edit(owner: Any, inputs: list[Any], spec: Any) -> Any:
        rules.apply(tf.get_default_graph(), [GlobalStepOrder(spec)])
        return spec

    sessions.change_training_specs(_STEP_ORDER_IN_ESTIMATORS, edit)
    sessions.before_extending(
        _STEP_ORDER_IN_SESSIONS,
        lambda graph, is_new: rules.apply(graph, [GlobalStepOrder()], is_new),
    )


def _prepare_horovod(hvd: Any) -> None:
    # Horovod has imported TensorFlow. In an old script, that ran `patch_tensorflow_for_script`,
    # which imports `gpus`. Otherwise this is one of harness's programs, which joins its own ranks.
    if "harness.legacy.gpus" in sys.modules:
        from harness.legacy import ranks

        ranks.prepare(hvd)


def _refuse_estimator(name: str) -> NoReturn:
    remedy = advice.NAMES.get(f"tensorflow.estimator.{name}", "")
    raise AttributeError(f"tf.estimator.{name} is not available. {remedy}".strip())
