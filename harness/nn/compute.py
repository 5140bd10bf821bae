"""How a model's graph is to be computed."""

import itertools
from dataclasses import dataclass, field

from harness.compat import Tensor, Variable, tf
from harness.nn.fusion import Fuser


@dataclass
class Compute:
    """The precision, device and random seed with which a model builds its graph.

    The defaults give plain float32 ops and no dropout, as an exported graph needs.
    """

    dtype: tf.DType = tf.float32
    fuser: Fuser = field(default_factory=lambda: Fuser(enabled=False))
    on_gpu: bool = False
    # Each new shape recompiles the whole step, so there should be very few.
    whole_graph_compiled: bool = False
    # What TensorFlow's AMP rewrite makes of a GPU's float32. A model may cast to it itself.
    rewritten_dtype: tf.DType | None = None
    # Two int64 values that identify the seed, rank and micro-batch. None outside training.
    seed: Tensor | None = None
    # Variables and their next values, such as moving statistics. The train op assigns them with
    # an applied update only, so that a skipped or interrupted one leaves no trace.
    with_update: list[tuple[Variable, Tensor]] = field(default_factory=list, init=False)
    # Whether those values are first averaged over the ranks.
    ranks_share_state: bool = field(default=False, init=False)
    _sites: "itertools.count[int]" = field(default_factory=itertools.count, init=False)

    @property
    def training(self) -> bool:
        return self.seed is not None

    @property
    def hashes_dropout(self) -> bool:
        """A hash costs less than a generator, except as separate kernels on a GPU."""
        return self.whole_graph_compiled or not self.on_gpu

    @property
    def needs_fences(self) -> bool:
        """See `harness.nn.fences`."""
        return self.whole_graph_compiled and self.training

    def random_key(self) -> Tensor:
        """Two random int32 values, different at each call site."""
        if self.seed is None:
            return tf.zeros([2], tf.int32)
        seed = self.seed + tf.constant([next(self._sites) << 48, 0], tf.int64)
        return tf.random.stateless_uniform([2], seed, minval=None, maxval=None, dtype=tf.int32)
