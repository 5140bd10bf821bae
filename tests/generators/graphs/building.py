"""What the parts of a network share while one of its two graphs is built."""

import contextlib
import random

import tensorflow.compat.v1 as tf
import tf_keras

# How a program tells training from inference. With "python", it builds one or the other.
SWITCHES = {
    "python": 9,
    "placeholder": 3,
    "default_true": 2,
    "default_false": 1,
    "unnamed": 2,
    "is_test": 1,
    "learning_phase": 1,
    "variable": 1,
    "integer": 1,
}
_NAMES = ["is_training", "training", "phase_train", "train_mode", "isTrain", "phase", "flag"]


class Building:
    """One graph of a seed's network. Both graphs get the same choices from `random`."""

    def __init__(self, seed, is_training):
        self.random, self.is_training = random.Random(seed), is_training
        self.control_flow = self.pick(1, 1, 2)
        # TensorFlow 2's control flow takes only resource variables.
        self.use_resource = self.pick(False, True) or self.control_flow == 2
        self.batch = self.pick(None, None, 8, 4)
        self.switch = self.weighted(SWITCHES)
        self._switch_name = self.pick(*_NAMES)
        self.recipe = [
            f"v{self.control_flow}",
            "resource" if self.use_resource else "ref",
            f"batch={self.batch}",
            f"switch={self.switch}",
        ]
        # What a training step feeds, besides the data.
        self.feeds = {}
        # What the network's author knows of it, and so tells harness.freeze.
        self.flags = set()
        self.constants = {}
        # The inference graph takes only batches of a multiple of this size.
        self.multiple = 1
        self.keras_layers = []
        self._training, self._names = None, 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def weighted(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def name(self, stem):
        self._names += 1
        return f"{stem}_{self._names}"

    @contextlib.contextmanager
    def graph(self):
        (tf.disable_control_flow_v2 if self.control_flow == 1 else tf.enable_control_flow_v2)()
        with tf.Graph().as_default() as graph:
            tf.set_random_seed(self.random.randrange(1 << 30))
            tf_keras.utils.set_random_seed(0)
            tf.get_variable_scope().set_use_resource(self.use_resource)
            self._training = self.is_training and self._make_switch()
            yield graph

    @property
    def training(self):
        """True, False or a boolean tensor."""
        return self._training

    @property
    def is_baked(self):
        """Whether the training graph has no way to run for inference."""
        return self.switch == "python"

    def either(self, in_training, in_inference):
        if isinstance(self.training, bool):
            return in_training() if self.training else in_inference()
        return tf.cond(self.training, in_training, in_inference)

    def keras(self, layer, *inputs, **options):
        self.keras_layers.append(layer)
        return layer(*inputs, **options)

    def weight(self, name, shape, value=None):
        if value is None:
            return tf.get_variable(name, shape)
        initializer = tf.random_normal_initializer(value, 0.2)
        return tf.get_variable(name, shape, initializer=initializer)

    def state(self, name, shape, value):
        initializer = tf.constant_initializer(value)
        return tf.get_variable(name, shape, initializer=initializer, trainable=False)

    def _make_switch(self):
        kind, name = self.switch, self._switch_name
        if kind == "python":
            return True
        if kind == "variable":
            return tf.convert_to_tensor(tf.Variable(True, trainable=False, name=name))
        if kind in ("placeholder", "unnamed"):
            shape = [] if len(name) % 2 else None
            fed = tf.placeholder(tf.bool, shape, name if kind == "placeholder" else None)
        elif kind == "is_test":
            self.feeds[fed := tf.placeholder(tf.bool, [], "is_test")] = False
            return tf.logical_not(fed)
        elif kind == "integer":
            self.feeds[fed := tf.placeholder(tf.int32, [], "is_training")] = 1
            return tf.greater(fed, 0)
        else:
            name = "keras_learning_phase" if kind == "learning_phase" else name
            fed = tf.placeholder_with_default(kind == "default_true", [], name)
        self.feeds[fed] = True
        return fed
