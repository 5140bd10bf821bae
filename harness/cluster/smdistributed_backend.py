"""The backend for SageMaker's `smdistributed.dataparallel` library."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.cluster.collective import CollectiveCluster
from harness.compat import Tensor, Variable, tf
from harness.host.launchers import Launch


@functools.cache
def _init_once(library: Any) -> None:
    """Calls `init()` on the smdistributed module `library` only once, as a second call fails."""
    library.init()


class SmdistributedCluster(CollectiveCluster):
    """A job of several ranks that communicate through SageMaker's smdistributed library.

    The library has no all-gather, and its only all-reduce for tensors other than gradients is a
    mean. `gather` is therefore built from that mean.

    Args:
        launch: The rank and job size that the launcher gave this process.
        timeout: The seconds without progress after which this rank exits.
    """

    def __init__(self, launch: Launch, timeout: int) -> None:
        import smdistributed.dataparallel.tensorflow as library

        remedy = "Enable smdistributed in the SageMaker estimator's `distribution`."
        super().__init__(library, launch, timeout, remedy)

    def combine_gradients(
        self, gradients: Sequence[Tensor], name: str, float16: bool
    ) -> list[Tensor]:
        library, compression = self._library, self._compression(float16)
        return [
            library.allreduce(
                gradient, number, len(gradients), compression, library.ReduceOp.AVERAGE
            )
            for number, gradient in enumerate(map(tf.convert_to_tensor, gradients))
        ]

    def average(self, tensor: Tensor, name: str) -> Tensor:
        with tf.name_scope(name):
            return tf.cast(self._library.oob_allreduce(tf.cast(tensor, tf.float32)), tensor.dtype)

    def copy_from_chief(self, variables: Sequence[Variable]) -> list[Tensor]:
        return [variable.assign(self._library.broadcast(variable, 0)) for variable in variables]

    def _join(self) -> None:
        _init_once(self._library)

    def _build_messages(self) -> None:
        self._mine = tf.placeholder(tf.float32, [None])
        self._sum = tf.round(self.average(self._mine, "messages") * self.size)

    def _exchange(self, message: bytes) -> Sequence[bytes]:
        sizes = self._joined([8] * self.size, len(message).to_bytes(8, "little"))
        return self._joined([int.from_bytes(size, "little") for size in sizes], message)

    def _joined(self, sizes: list[int], own: bytes) -> list[bytes]:
        """All-gathers byte strings whose sizes are known, and returns them in rank order.

        smdistributed has no all-gather. So each rank writes its string into its slice of a vector
        of zeros, and an all-reduce sums the vectors. Every rank must call it.

        Args:
            sizes: The length of each rank's string, in rank order.
            own: This rank's string.
        """
        row, ends = np.zeros(sum(sizes), np.float32), np.cumsum(sizes)
        row[ends[self.rank] - len(own) : ends[self.rank]] = np.frombuffer(own, np.uint8)
        total = self._session.run(self._sum, {self._mine: row}).astype(np.uint8)
        return [part.tobytes() for part in np.split(total, ends[:-1])]
