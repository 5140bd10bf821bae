"""Arranges the bridges, for a script or for one of our programs."""

import functools
import importlib
import logging
import os
import sys
from typing import Any

from harness.legacy import importing, old_keras, old_protos, old_python
from harness.legacy.options import Options


def activate_for_script() -> None:
    """Each bridge is built when the script first imports what it concerns.

    Until then the script can set variables, such as CUDA_VISIBLE_DEVICES, that libraries read once.
    """
    _bridge_python()
    sys.meta_path[:0] = [
        importing.FirstImport("numpy", _bridge_numpy),
        importing.FirstImport("tensorflow", _load_tensorflow_for_script),
    ]


@functools.cache
def activate() -> None:
    """Gives this process, for good, what `harness.legacy` gives a script. It imports TensorFlow.

    Call it before anything else does, because TensorFlow chooses its Keras when it is imported.
    """
    if "tensorflow.contrib" in sys.modules:  # This process runs under `harness.legacy`.
        return
    os.environ.update(old_keras.environment())
    _bridge_python()
    _bridge_numpy()
    _bridge_tensorflow(Options())


def _bridge_python() -> None:
    old_python.restore_standard_library()
    sys.meta_path.insert(0, old_protos.OldProtos())
    sys.meta_path.append(importing.StandIns())


def _bridge_numpy() -> None:
    old_python.restore_numpy(importlib.import_module("numpy"))


def _load_tensorflow_for_script() -> None:
    if "harness.compat" in sys.modules:
        # One of our own programs, which the script started.
        importlib.import_module("tensorflow")
        return
    _bridge_tensorflow(Options.from_environment())
    # The script decides what is logged.
    logging.getLogger("tensorflow").setLevel(logging.NOTSET)


def _bridge_tensorflow(options: Options) -> None:
    from harness.compat import _tf1, tf
    from harness.legacy import hooks
    from harness.legacy.contrib import tpu

    _tf1.restore_estimator()
    sys.meta_path.insert(0, importing.OldModules(with_contrib=not options.tf2))
    _yield_flag_names(tf.flags.FLAGS)
    hooks.add_to_estimators(options)
    if not options.tf2:
        tf.distribute.cluster_resolver.TPUClusterResolver = tpu.TPUClusterResolver
        _tf1.become_tf1()


def _yield_flag_names(flags: Any) -> None:
    """A script may define a flag, such as --log_dir, that absl or TensorFlow has since taken."""
    for module, defined in flags.flags_by_module_dict().items():
        if module.partition(".")[0] in ("absl", "tensorflow"):
            for flag in defined:
                flag.allow_override = True
