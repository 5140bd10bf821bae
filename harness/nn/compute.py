"""How a model's graph is to be computed."""

import itertools
from dataclasses import dataclass, field

from harness.compat import Tensor, Variable, tf
from harness.nn.fusion import Fuser


@dataclass
class Compute:
    """The defaults give plain float32 ops and no dropout, as an exported graph needs."""

    dtype: tf.DType = tf.float32
    fuser: Fuser = field(default_factory=lambda: Fuser(enabled=False))
    on_gpu: bool = False
    # Each new shape recompiles the whole step, so there should be very few.
    whole_graph_compiled: bool = False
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

    def random_key(self) -> Tensor:
        """Two random int32 values, different at each call site."""
        if self.seed is None:
            return tf.zeros([2], tf.int32)
        seed = self.seed + tf.constant([next(self._sites) << 48, 0], tf.int64)
        return tf.random.stateless_uniform([2], seed, minval=None, maxval=None, dtype=tf.int32)
