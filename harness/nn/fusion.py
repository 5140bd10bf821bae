"""Compiles small element-wise functions of a model with XLA, so that each runs as one kernel.

The rest of the graph stays outside XLA, so that on a CPU the matmuls still run on oneDNN.
"""

from collections.abc import Callable
from typing import Any

from harness.compat import Tensor, tf

Kernel = Callable[..., Any]


class Fuser:
    """Runs small functions ("kernels") as `tf.function`s, compiled with XLA if `enabled`.

    All calls of a kernel share one compilation. A kernel takes tensors by position, and Python
    settings by keyword.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._compiled: dict[tuple[str, Kernel], Kernel] = {}

    def call(self, kernel: Kernel, *inputs: Tensor, **settings: Any) -> Any:
        """Runs a kernel that needs no gradient as a `tf.function`, and returns its result.

        `kernel` is a Python function of the tensors `inputs` and the Python values `settings`. It
        is compiled with XLA if this Fuser is enabled. Even without XLA, calls with the same shapes
        and settings share one trace.
        """
        return self._compile("forward", kernel, kernel)(*inputs, **settings)

    def differentiable(self, kernel: Kernel, *inputs: Tensor, **settings: Any) -> Tensor:
        """Returns the tensor `kernel(*inputs, **settings)`, with a gradient for the float inputs.

        `kernel` is a Python function of the tensors `inputs` and the Python values `settings`. If
        this Fuser is enabled, both passes are compiled with XLA, and the backward pass recomputes
        the kernel, so that only its inputs stay in memory. Otherwise the kernel is simply called.
        """
        if not self.enabled:
            return kernel(*inputs, **settings)

        def backward(upstream: Tensor, *inputs: Tensor, **settings: Any) -> Any:
            floats = [x for x in inputs if x.dtype.is_floating]
            return tf.gradients(kernel(*inputs, **settings), floats, upstream)

        @tf.custom_gradient
        def fused(*inputs: Tensor) -> tuple[Tensor, Kernel]:
            def gradient(upstream: Tensor) -> list[Tensor | None]:
                compiled = self._compile("backward", kernel, backward)
                results = iter(compiled(tf.convert_to_tensor(upstream), *inputs, **settings))
                return [next(results) if x.dtype.is_floating else None for x in inputs]

            return self.call(kernel, *inputs, **settings), gradient

        return fused(*map(tf.convert_to_tensor, inputs))

    def _compile(self, role: str, kernel: Kernel, function: Kernel) -> Kernel:
        if (role, kernel) not in self._compiled:
            self._compiled[role, kernel] = tf.function(
                function, jit_compile=self.enabled or None, autograph=False
            )
        return self._compiled[role, kernel]
