"""The same parts, where they use Horovod and absl's flags."""

import horovod.tensorflow as hvd
from absl import flags

from tests.support.script_parts import PLAIN, model_fn  # noqa: F401

flags.DEFINE_float("learning_rate", 0.02, "The rate of one rank.")


def hooks():
    return hvd.BroadcastGlobalVariablesHook(0)


def scaled_params():
    return {"learning_rate": 0.02 * hvd.size(), "batch_size": 8}


def params_of_flags():
    return {"learning_rate": flags.FLAGS.learning_rate, "batch_size": 8}
