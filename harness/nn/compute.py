"""`Compute`: the precision, device and random seed with which a model builds its graph."""

import itertools
from dataclasses import dataclass, field

from harness.compat import Tensor, Variable, tf
from harness.nn.fusion import Fuser


@dataclass
class Compute:
    """The precision, device and random seed with which a model builds its graph.

    A model passes it to its layers. The defaults give ordinary float32 ops and no dropout, as an
    exported graph needs. `seed` is set only for training, and `fuser` may compile small functions
    with XLA. Layers append `(variable, next value)` to `with_update`, for state such as moving
    statistics, and the train op assigns those values when it applies an update.
    """

    dtype: tf.DType = tf.float32
    fuser: Fuser = field(default_factory=lambda: Fuser(enabled=False))
    on_gpu: bool = False
    # Whether XLA compiles the whole step. Each new shape then recompiles it, so use few shapes.
    whole_graph_compiled: bool = False
    # The dtype to which TensorFlow's AMP rewrite casts float32 on a GPU, if it is on.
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
        """Whether the graph is built for training, and so has dropout and batch statistics."""
        return self.seed is not None

    @property
    def hashes_dropout(self) -> bool:
        """Whether dropout masks come from a hash of each index, and not from a random op.

        The hash is faster, except on a GPU without XLA, where it runs as separate kernels.
        """
        return self.whole_graph_compiled or not self.on_gpu

    @property
    def needs_barriers(self) -> bool:
        """Whether layers should add the XLA optimization barriers of `harness.nn.barriers`.

        They should when XLA compiles a whole training step. It would otherwise store float32 values
        of 16-bit layers for the backward pass, which is slow.
        """
        return self.whole_graph_compiled and self.training

    def random_key(self) -> Tensor:
        """Returns a seed for a stateless random op, as two int32 values.

        It depends on the run's seed, the rank and the micro-batch, and differs for each call.
        Outside training it is zeros.
        """
        if self.seed is None:
            return tf.zeros([2], tf.int32)
        seed = self.seed + tf.constant([next(self._sites) << 48, 0], tf.int64)
        return tf.random.stateless_uniform([2], seed, minval=None, maxval=None, dtype=tf.int32)
