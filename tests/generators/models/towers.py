"""What two ranks with accumulation should compute, for a model that depends on its batching.

Batch norm and the like see each micro-batch alone, so one large batch is the wrong reference. The
right one is TF1's own way to split a batch: one tower for each micro-batch, on shared weights, and
the mean of the towers' losses. As under Horovod, each rank has its own untrained state and its own
random numbers, and the checkpoint holds those of the first rank. A rank's towers run one after the
other, so that each sees the state that the one before has left.
"""

import tensorflow.compat.v1 as tf

from tests.generators.models import model
from tests.generators.models.network import Network
from tests.generators.models.recipe import MICRO_BATCH, RANKS


def model_fn(features, labels, mode, params, config):
    kind = _Towers if mode == tf.estimator.ModeKeys.TRAIN else Network
    return model.build(kind(params, mode), features, labels, mode, config)


class _Towers(Network):
    def loss(self, features, labels):
        graph, losses = tf.get_default_graph(), []
        first_seed = graph.seed
        for self._rank in range(RANKS):
            graph.seed = first_seed + self._rank
            for part in range(int(self.recipe.accumulation)):
                earlier = [*losses, *self.writes, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]
                with (
                    tf.control_dependencies(earlier),
                    tf.variable_scope(tf.get_variable_scope(), custom_getter=self._own_state),
                ):
                    rows = self._rows(part)
                    own = {name: tf.gather(x, rows) for name, x in features.items()}
                    losses.append(super().loss(own, tf.gather(labels, rows)))
        graph.seed = first_seed
        return tf.add_n(losses) / len(losses)

    def write(self, make):
        """The next tower must see it, so it cannot wait for the optimizer."""
        self.writes.append(make())

    def add_keras_updates(self, updates):
        """A Keras layer has one set of statistics, which training never reads."""
        super().add_keras_updates([] if self._rank else updates)

    def _rows(self, part):
        """The places in the large batch of this rank's micro-batch."""
        places = tf.range(MICRO_BATCH)
        if self.recipe.sharding == "none":
            return (part * RANKS + self._rank) * MICRO_BATCH + places
        return (part * MICRO_BATCH + places) * RANKS + self._rank

    def _own_state(self, getter, name, *arguments, **options):
        if options.get("trainable") is False:
            # Only a resource variable is read after the control dependencies.
            options["use_resource"] = True
            name = f"rank{self._rank}/{name}" if self._rank else name
        return getter(name, *arguments, **options)
