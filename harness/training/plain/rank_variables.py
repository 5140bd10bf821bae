"""Saves and restores the variable values of each rank that an ordinary checkpoint leaves out.

Those are the local variables of a user's Estimator `model_fn`, and each rank's own values of the
variables that are not trained, such as batch norm's statistics or a state that is carried from one
batch to the next.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from harness.cluster.base import Cluster
from harness.compat import Session, Variable, tf
from harness.errors import op_error_cause
from harness.nn.dependencies import ancestors

log = logging.getLogger(__name__)


class RankVariablesHook(tf.train.SessionRunHook):
    """Restores a rank's local and non-trainable variables, and collects them for checkpoints.

    It must come after the user's hooks, which may create or set variables as a session starts.

    Args:
        untrained: The model's variables that no optimizer trains.
        saved: This rank's serialized values from the checkpoint, by variable name.
        cluster: The ranks.
    """

    def __init__(
        self, untrained: Sequence[Variable], saved: Mapping[str, bytes], cluster: Cluster
    ) -> None:
        self._saved, self._cluster, self._untrained = saved, cluster, untrained
        self._known = {variable.op for variable in _all_variables()}
        self._checkpointed = {variable.op.name for variable in tf.global_variables()}

    def begin(self) -> None:
        trainable = {variable.op.name for variable in tf.trainable_variables()}
        variables = [
            *(x for x in self._untrained if x.op.name.rpartition("/")[0] not in trainable),
            *(x for x in _all_variables() if x.op not in self._known),
        ]
        self._fingerprints, self._contents, self._assignments = {}, {}, {}
        self._given, self._derived = tf.placeholder(tf.string, []), set()
        holders = {variable.op for variable in _all_variables()}
        for variable in variables:
            name, dtype = variable.op.name, variable.dtype.base_dtype
            if dtype == tf.variant or (name in self._checkpointed and self._cluster.size == 1):
                continue
            value = variable.value()
            with tf.device("/cpu:0"):
                self._fingerprints[name] = tf.fingerprint(tf.reshape(value, [1, -1]))
                self._contents[name] = tf.io.serialize_tensor(value)
                parsed = tf.ensure_shape(tf.io.parse_tensor(self._given, dtype), variable.shape)
            self._assignments[name] = tf.group(variable.assign(parsed))
            if (holders - {variable.op}).intersection(ancestors([variable.initializer])):
                self._derived.add(name)

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._at_first = self._fingerprinted(session)
        saved, self._saved = self._saved, {}
        for name in saved.keys() & self._assignments.keys():
            try:
                session.run(self._assignments[name], {self._given: saved[name]})
            except tf.errors.InvalidArgumentError as error:  # The batch size may have changed.
                cause = op_error_cause(error.message)
                log.warning(
                    "the saved value of the variable %s no longer fits it (%s), so it is not "
                    "restored. That is expected if the batch size has changed.",
                    name,
                    cause,
                )

    def collect(self, session: Session) -> dict[str, bytes]:
        """Returns this rank's variable values to save beside a checkpoint, serialized and by name.

        It leaves out those that a resumed run would get anyway, from the chief's checkpoint or from
        an initializer. Every rank must call it.
        """
        own = self._fingerprinted(session)
        chiefs = self._cluster.gather(own if self._cluster.is_chief else None)[0]
        # What a resumed run would find: the chief's values, or else those of the initializers.
        found = {name: x for name, x in self._at_first.items() if name not in self._derived}
        found.update({name: chiefs.get(name, "") for name in self._checkpointed})
        names = [name for name in own if own[name] != found.get(name)]
        return dict(session.run({name: self._contents[name] for name in names}))

    def _fingerprinted(self, session: Session) -> dict[str, str]:
        return {name: x.tobytes().hex() for name, x in session.run(self._fingerprints).items()}


def _all_variables() -> list[Variable]:
    return [*tf.global_variables(), *tf.local_variables()]
