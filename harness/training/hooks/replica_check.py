"""Checks that all ranks hold the same weights, bit for bit."""

from harness.cluster.base import Cluster
from harness.compat import Session, Tensor, Variable, tf


class ReplicaCheck:
    """Checks, by checksums, that all ranks hold the same values of the trainable variables.

    Create it after the model is built, since it adds ops to the default graph. Then call
    `difference` on every rank.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        variables = tf.trainable_variables() if cluster.size > 1 else []
        self._digests = {variable.op.name: _digest(variable) for variable in variables}

    def difference(self, session: Session) -> str | None:
        """Returns a message that names a rank and a variable that differ from rank 0's, or None.

        Every rank must call it.
        """
        if not self._digests:
            return None
        own = {name: int(digest) for name, digest in session.run(self._digests).items()}
        everyone = self._cluster.gather(own)
        for rank, theirs in enumerate(everyone):
            for name in everyone[0]:
                if theirs.get(name) != everyone[0][name]:
                    return f"ranks 0 and {rank} disagree about the value of {name}"
        return None


def _digest(variable: Variable) -> Tensor:
    """Returns a checksum of a variable: the wrapping sum of its bits, read as int32."""
    value = variable.value()
    whole = value if value.dtype.size >= 4 else tf.cast(value, tf.float32)
    return tf.reduce_sum(tf.bitcast(whole, tf.int32))
