"""Controls which GPUs TensorFlow's eager context opens.

Tracing any function starts that context, by default on every GPU and with all their memory. A
session's `visible_device_list` and `allow_growth` then come too late.
"""

import re
from collections.abc import Callable
from typing import Any

from harness.patching import Patch, When

_EAGER_CONTEXT = Patch(
    When.USER_CODE,
    "tensorflow.python.eager.context.Context.ensure_initialized",
    "Keeps the eager context from opening the GPUs when graph code traces a function. It would "
    "take all their memory before a session's `ConfigProto` is read.",
)
_opened_no_gpu = False


def keep_eager_context_off_gpus() -> None:
    """Patches TensorFlow so that its eager context opens no GPU when it starts in graph mode.

    Tracing a function starts that context, which would take the memory of every GPU before a
    session's `ConfigProto` is read. Code that runs eagerly still gets the GPUs.
    """
    from tensorflow.python.framework import ops

    def ensure_initialized(start: Callable[[Any], None], self: Any) -> None:
        global _opened_no_gpu
        if self._initialized or ops.executing_eagerly_outside_functions():
            start(self)
            return
        self._initialize_physical_devices()
        visible = self._visible_device_list
        self._visible_device_list = [x for x in visible if x.device_type != "GPU"]
        try:
            start(self)
        finally:
            self._visible_device_list = visible
        _opened_no_gpu = True
        _report_session_gpus(self)

    _EAGER_CONTEXT.wrap(ensure_initialized)


def use_only_gpu(index: int | None) -> bool:
    """Hides all GPUs but one from this process, and turns on memory growth for that one.

    Args:
        index: The GPU's position among the physical GPUs, or None to hide them all.

    Returns:
        False if it is too late, because the eager context has already started with another GPU as
        GPU:0. Otherwise True. Once that context has opened GPUs, this function changes nothing.
    """
    import tensorflow as tf
    from tensorflow.python.eager import context

    gpus, eager = tf.config.list_physical_devices("GPU"), context.context()
    own = [] if index is None else [gpus[index]]
    if not eager._initialized:
        tf.config.set_visible_devices(own, "GPU")
        for gpu in own:
            if not tf.config.get_logical_device_configuration(gpu):
                tf.config.experimental.set_memory_growth(gpu, True)
    elif _opened_no_gpu:
        eager._visible_device_list = [x for x in eager._visible_device_list if x not in gpus] + own
        eager._memory_growth_map.update(dict.fromkeys(own, True))
        _report_session_gpus(eager)
    elif own and tf.config.get_visible_devices("GPU")[:1] not in ([], own):
        return False
    return True


def onednn_is_on() -> bool:
    """Returns whether TensorFlow is using oneDNN's kernels.

    TensorFlow decides that when it is imported, so TF_ENABLE_ONEDNN_OPTS may now say otherwise.
    """
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def pci_bus_id(session_config: Any) -> str:
    """Returns the PCI bus id of the first GPU that a session with this `ConfigProto` gets."""
    from tensorflow.python.client import device_lib

    devices = device_lib.list_local_devices(session_config)
    described = next(x.physical_device_desc for x in devices if x.device_type == "GPU")
    found = re.search(r"pci bus id: ([^,]+)", described)
    return found[1] if found else described


def _report_session_gpus(eager: Any) -> None:
    """Makes TensorFlow's eager context, `eager`, list its visible GPUs as logical devices.

    The context was started without opening them, to leave them to sessions. Calls such as
    `tf.config.list_logical_devices` would otherwise tell a script that there is no GPU.
    """
    from tensorflow.python.eager import context

    eager._num_gpus = sum(x.device_type == "GPU" for x in eager._visible_device_list)
    eager._logical_devices = [x for x in eager._logical_devices if x.device_type != "GPU"] + [
        context.LogicalDevice(f"/device:GPU:{number}", "GPU") for number in range(eager._num_gpus)
    ]
