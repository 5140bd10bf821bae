"""The private parts of TensorFlow that `tf.contrib` and NVIDIA's containers were built on."""

from collections.abc import Callable
from typing import Any

from tensorflow.python.training import moving_averages
from tensorflow.python.training.experimental import mixed_precision_global_state
from tensorflow.python.training.saving import saveable_object

SaveableObject: Any = saveable_object.SaveableObject
SaveSpec: Any = saveable_object.SaveSpec
assign_moving_average: Any = moving_averages.assign_moving_average


def rewrite_to_float16_when(is_wanted: Callable[[], bool]) -> None:
    """Each new session asks whether to turn on Grappler's automatic mixed precision."""
    state = mixed_precision_global_state
    is_enabled = state.is_mixed_precision_graph_rewrite_enabled
    state.is_mixed_precision_graph_rewrite_enabled = lambda: is_enabled() or is_wanted()
