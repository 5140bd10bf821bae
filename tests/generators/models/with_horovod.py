"""The generated job as a Horovod script has it: it shards its input and wraps its optimizer."""

import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf

from tests.generators.models import inputs, model
from tests.generators.models.network import Network


def train_input(params):
    return inputs.train_input(params, tf.distribute.InputContext(hvd.size(), hvd.rank()))


def model_fn(features, labels, mode, params, config):
    net = Network(params, mode)
    return model.build(net, features, labels, mode, config, hvd.DistributedOptimizer)
