"""Controls which GPUs TensorFlow's eager context opens.

Tracing any function starts that context, by default on every GPU and with all their memory. A
session's `visible_device_list` and `allow_growth` then come too late.
"""

import functools
import re
from typing import Any

_opened_no_gpu = False


@functools.cache
def keep_eager_context_off_gpus() -> None:
    """Leaves the GPUs to sessions, as TF1 did. Code that runs eagerly still gets them."""
    from tensorflow.python.eager import context
    from tensorflow.python.framework import ops

    start = context.Context.ensure_initialized

    def ensure_initialized(self: Any) -> None:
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

    context.Context.ensure_initialized = ensure_initialized


def use_only_gpu(index: int | None) -> bool:
    """Makes this the process's one GPU, with growing memory. None opens no GPU.

    Returns False if the eager context has already taken another as its first.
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
    """TensorFlow decided when it was imported, perhaps before we set its variable."""
    from tensorflow.python.util import _pywrap_util_port

    return bool(_pywrap_util_port.IsMklEnabled())


def pci_bus_id(session_config: Any) -> str:
    """Of the first GPU that a session with this config gets."""
    from tensorflow.python.client import device_lib

    devices = device_lib.list_local_devices(session_config)
    described = next(x.physical_device_desc for x in devices if x.device_type == "GPU")
    found = re.search(r"pci bus id: ([^,]+)", described)
    return found[1] if found else described


def _report_session_gpus(eager: Any) -> None:
    """Code that asks the context for GPUs wants those that its sessions will have."""
    from tensorflow.python.eager import context

    eager._num_gpus = sum(x.device_type == "GPU" for x in eager._visible_device_list)
    eager._logical_devices = [x for x in eager._logical_devices if x.device_type != "GPU"] + [
        context.LogicalDevice(f"/device:GPU:{number}", "GPU") for number in range(eager._num_gpus)
    ]
