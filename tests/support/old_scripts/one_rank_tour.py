"""Uses Horovod in every way that changes the numbers on one rank, and prints those numbers.

With "real", it uses the installed Horovod and then the stand-in. With "absent", on an old Python,
it imports what `one_rank.install` supplies.
"""

import json
import sys
import types

import numpy as np

sys.path.insert(0, sys.argv[2])
from probe import one_rank

one_rank.install()
assert sys.argv[1] == "real" or "tensorflow" not in sys.modules

import horovod.tensorflow as installed  # noqa: E402
import horovod.tensorflow.keras as installed_keras  # noqa: E402
import tensorflow as tf  # noqa: E402
from horovod.tensorflow.compression import Compression  # noqa: E402

v1 = tf.compat.v1
TABLE = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
# Momentum moves the rows that a batch lacks only if the gradient is dense.
IDS = np.array([[0, 1], [2, 2], [3, 0], [1, 1], [2, 3]], np.int32)
SETTINGS = {
    "plain": {},
    "dense": {"sparse_as_dense": True},
    "compressed": {
        "sparse_as_dense": True,
        "gradient_predivide_factor": 3.0,
        "compression": "fp16",
    },
    "summed": {"sparse_as_dense": True, "backward_passes_per_step": 2},
    "averaged": {
        "sparse_as_dense": True,
        "backward_passes_per_step": 3,
        "average_aggregated_gradients": True,
    },
}


def options(hvd, name):
    return {k: hvd.Compression.fp16 if x == "fp16" else x for k, x in SETTINGS[name].items()}


def collectives(hvd):
    x = tf.constant([[0.1234567, 3.0], [5.0, 7.7]])
    return [
        hvd.allreduce(x),
        hvd.allreduce(x, compression=hvd.Compression.fp16),
        hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.3, postscale_factor=2.0),
        hvd.grouped_allreduce([x, 2 * x], average=False)[1],
        hvd.allgather(x),
        hvd.broadcast(x, 0),
        hvd.alltoall(x),
        x * hvd.size() + hvd.rank() + hvd.local_rank(),
    ]


def session(hvd, settings):
    with tf.Graph().as_default():
        table, ids = v1.get_variable("table", initializer=TABLE), v1.placeholder(tf.int32, [2])
        unused, step = v1.get_variable("unused", initializer=1.0), v1.train.create_global_step()
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.1, 0.9), **settings)
        # Over several passes, Horovod fails on a variable that has no gradient.
        trained = [table] if "backward_passes_per_step" in settings else [table, unused]
        train = optimizer.minimize(tf.reduce_sum(tf.gather(table, ids) ** 2), step, trained)
        state = sorted(v1.global_variables() + v1.local_variables(), key=lambda x: x.name)
        hooks, seen = [hvd.BroadcastGlobalVariablesHook(0)], {x.name: [] for x in state}
        with v1.train.MonitoredSession(hooks=hooks) as running:
            for batch in IDS:
                running.run(train, {ids: batch})
                for variable, value in zip(state, running.run(state)):  # noqa: B905
                    seen[variable.name].append(value)
        return seen


def fit(hvd, settings, callbacks=()):
    start = tf.keras.initializers.Constant(TABLE)
    model = tf.keras.Sequential([tf.keras.layers.Embedding(4, 3, start, input_length=2)])
    sgd = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers).SGD(0.1, 0.9)
    model.compile(hvd.DistributedOptimizer(sgd, **settings), "mse")
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    callbacks.append(hvd.callbacks.MetricAverageCallback())
    model.fit(IDS[:4], np.ones((4, 2, 3)), 1, 4, 0, callbacks, shuffle=False)
    return {"table": model.get_weights(), "steps": model.optimizer.get_weights()[0]}


def schedules(hvd):
    return [
        hvd.callbacks.LearningRateWarmupCallback(0.3, warmup_epochs=1),
        hvd.callbacks.LearningRateScheduleCallback(0.2, 0.5, start_epoch=1, end_epoch=3),
        hvd.callbacks.LearningRateScheduleCallback(0.4, lambda x: 1 / x, 3, staircase=False),
    ]


def tape(hvd, settings):
    table = tf.Variable(TABLE)
    with tf.GradientTape() as recording:
        loss = tf.reduce_sum(tf.gather(table, IDS[1]) ** 2)
    (gradient,) = hvd.DistributedGradientTape(recording, **settings).gradient(loss, [table])
    return {"gradient": getattr(gradient, "values", gradient)}


def tour(label, hvd, for_keras):
    hvd.init()
    found = {f"session {name}": session(hvd, options(hvd, name)) for name in SETTINGS}
    found["session adasum"] = session(hvd, {"op": hvd.Adasum, "sparse_as_dense": True})
    with tf.Graph().as_default(), v1.Session() as running:
        found["collectives"] = {"all": running.run(collectives(hvd))}
    found["fit schedules"] = fit(for_keras, {}, schedules(for_keras))
    found["fit dense"] = fit(for_keras, options(hvd, "dense"))
    found["keras allreduce"] = {"value": for_keras.allreduce([1.5], postscale_factor=2.0)}
    if tf.executing_eagerly():
        found["fit averaged"] = fit(for_keras, options(hvd, "averaged"))
        found.update({f"tape {x}": tape(hvd, options(hvd, x)) for x in ("dense", "compressed")})
    flat = {f"{case}: {key}": x for case, values in found.items() for key, x in values.items()}
    print(label, json.dumps({key: np.array(x, float).ravel().tolist() for key, x in flat.items()}))


assert Compression is installed.Compression
tour(sys.argv[1], installed, installed_keras)
if sys.argv[1] == "real":
    from probe.one_rank import modules

    assert hasattr(installed, "elastic")
    stand_in, for_keras, callbacks = (
        types.SimpleNamespace(**contents())
        for contents in (
            modules.for_tensorflow,
            modules.for_tf_keras,
            modules.callbacks_for_tf_keras,
        )
    )
    for_keras.callbacks = callbacks
    tour("stand_in", stand_in, for_keras)
else:
    import smdistributed.dataparallel.tensorflow as sdp

    print("sagemaker", json.dumps(session(sdp, {})["table:0"][-1].ravel().tolist()))
    for attempt in (
        lambda: installed.elastic,
        lambda: __import__("horovod.spark"),
        lambda: fit(installed_keras, SETTINGS["summed"]),
    ):
        try:
            attempt()
        except (AttributeError, ImportError, NotImplementedError) as error:
            print("refused", json.dumps(str(error)))
