"""`harness.verify` on each kind of script, against the real TensorFlow 1.15."""

import sys

import pytest

from tests.support.old_code import write
from tests.support.verifying import Verification, run_alone

ESTIMATOR = """
    import sys
    import horovod.tensorflow as hvd
    import numpy as np
    import tensorflow as tf

    def input_fn():
        ids = np.random.randint(20, size=(200, 3))
        data = tf.data.Dataset.from_tensor_slices((ids, ids[:, :1])).shuffle(200)
        return data.repeat().batch(8)

    def model_fn(features, labels, mode):
        hidden = tf.reduce_mean(tf.gather(tf.get_variable("table", [20, 8]), features), 1)
        hidden = tf.layers.dropout(tf.layers.dense(hidden, 8, tf.tanh), 0.3, training=True)
        weights, biases = tf.get_variable("weights", [20, 8]), tf.get_variable("biases", [20])
        loss = tf.reduce_mean(tf.nn.nce_loss(weights, biases, labels, hidden, 4, 20))
        optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.01 * hvd.size(), 0.9))
        train = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    hvd.init()
    config = tf.estimator.RunConfig(save_checkpoints_steps=1, keep_checkpoint_max=1)
    estimator = tf.estimator.Estimator(model_fn, sys.argv[1], config)
    for _ in range(2):
        estimator.train(input_fn, [hvd.BroadcastGlobalVariablesHook(0)], steps=4)
"""
KERAS = """
    import numpy as np
    from tensorflow import keras

    layers = keras.layers
    model = keras.Sequential([layers.Dense(8, input_dim=8), layers.BatchNormalization()])
    for layer in (layers.Dropout(0.2), layers.Dense(8, "tanh"), layers.Dense(8, "softmax")):
        model.add(layer)
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    x, y = np.random.randn(64, 8), np.random.randint(8, size=64)
    model.fit(x, y, batch_size=16, epochs=9, validation_split=0.25)
"""
EAGER = """
    import sys
    import tensorflow as tf

    tf.enable_eager_execution()
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Dense(8, "tanh"), layers.Dropout(0.2), layers.Dense(1)])
    optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
    data = tf.data.Dataset.from_tensor_slices(tf.random.normal([90, 4]))
    for step, x in enumerate(data.shuffle(90).batch(9)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x + tf.random.normal([9, 4]), training=True) - 1) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
        if step == 2 and sys.version_info > (3, 9):
            model.weights[0].assign(model.weights[0] * 0.9999)
"""
# Its weight follows the logistic map, which doubles any error in each of its 8 turns.
CHAOS = """
    import tensorflow as tf

    weight = value = tf.Variable(tf.random_uniform([40], 0.1, 0.9))
    for _ in range(8):
        value = 4 * value * (1 - value)
    loss = tf.nn.l2_loss(weight - tf.stop_gradient(value))
    train = tf.train.GradientDescentOptimizer(1.0).minimize(loss)
    with tf.Session() as session:
        session.run(weight.initializer)
        for _ in range(9):
            session.run(train)
"""
# It has two races: plain gradients, and a batch norm that two towers share. Under harness its
# sparse input also has an entry that is only rounding.
RACES = """
    import sys
    import numpy as np
    import tensorflow as tf

    x, normalize = tf.sparse_placeholder(tf.float32), tf.layers.BatchNormalization()
    hidden = tf.sparse_tensor_dense_matmul(x, tf.get_variable("first", [8, 4]))
    towers = [normalize(tf.reshape(y, [8, 2, 2, 1]), training=True) for y in (hidden, hidden + 1)]
    loss = tf.reduce_mean(tf.layers.dense(tf.layers.flatten(tf.add_n(towers)), 4, tf.sin))
    weights = tf.trainable_variables()
    train = [y.assign_sub(0.1 * g) for g, y in zip(tf.gradients(loss, weights), weights)]
    count = 8 + (sys.version_info > (3, 9))
    indices, values = [[n, n] for n in range(8)] + [[7, 0]], [*np.random.randn(8), 1e-16]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(9):
            session.run(train + normalize.updates, {x: (indices[:count], values[:count], [8, 8])})
"""


@pytest.fixture
def verify(old_python, tmp_path):
    def run(source, *arguments, flags=()):
        write(tmp_path / "job.py", source)
        command = (f"--reference_python={old_python}", *flags, "job.py", *arguments)
        # A parent that has imported TensorFlow 2 passes this on, and the reference must not get it.
        return Verification(*command, cwd=tmp_path, env={"TF2_BEHAVIOR": "1"})

    return run


def test_an_estimator_resumes_as_one_rank_and_its_model_dir_is_untouched(verify, tmp_path):
    write(tmp_path / "job.py", ESTIMATOR)
    run_alone(sys.executable, "-m", "harness.legacy", "job.py", "model", cwd=tmp_path)

    def files():
        return {x: x.read_bytes() for x in (tmp_path / "model").iterdir()}

    assert tmp_path / "model/model.ckpt-8.index" in (before := files())
    done = verify(ESTIMATOR, "model").gives("match", "6 updates", "Time per update")
    assert files() == before
    assert {"table", "table/Momentum", "table #2", "global_step"} <= done.variables(False)
    assert done.report["compared_share"] == 1
    assert sorted(x.name for x in (tmp_path / "verified").iterdir()) == [
        "verify.html",
        "verify.json",
    ]


def test_keras_fit_matches_with_its_moving_statistics_and_slots(verify):
    names = verify(KERAS).gives("match", "8 of 8 trained").variables(False)
    assert any("moving_variance" in x for x in names) and any(x.endswith("/v") for x in names)


def test_an_eager_loop_matches_until_its_fault(verify):
    done = verify(EAGER).gives("different", "update 3", "weight decay")
    first = [x for x in done.report["variables"] if x["is_different"] and x["update"] == 3]
    assert [x["shape"] for x in first] == [[4, 8]]
    assert all(x["error"] < 1e-5 for x in done.report["updates"][:2])


def test_a_chaotic_job_is_inconclusive(verify):
    done = verify(CHAOS).gives("inconclusive", "parts from itself")
    assert f"--updates={done.report['calm_updates']}" in done.result.output


def test_races_and_a_rounded_zero_are_no_difference(verify):
    done = verify(RACES).gives("match", "gate_gradients", "moving_mean", "no fixed order")
    assert done.report["compared_share"] == 1
    assert not any("moving" in x for x in done.variables(False))


def test_a_script_without_updates_fails(verify):
    verify("print('nothing')").gives("inconclusive", "no update", "never imported TensorFlow")


def test_a_failure_on_the_reference_is_quoted_without_secrets(verify, old_python):
    source = "import sys\nprint(sys.argv)\nimport yaml_of_our_own"
    done = verify(source, "--api_key=hunter2hunter2")
    assert done.result.status == 2 and done.report is None
    done.result.says("fails on the reference", "No module named", f"{old_python} -m pip install")
    assert "hunter2" not in done.result.output and "harness_probe" not in done.result.output


def test_a_script_that_hangs_is_given_up(verify):
    verify("import time; time.sleep(99)", flags=["--timeout=1"]).result.fails("--timeout=1")


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ([], ["expected a .py script"]),
        (["lost.py"], ["lost.py", "not a script"]),
        (["python", "job.py"], ["interpreter"]),
        (["python_model.onnx"], ["or two models"]),
        (["--rate=1", "job.py"], ["--rate=1", "after its name"]),
        (["job.py", "--reference_python=x"], ["--reference_python", "before the script"]),
        (["--reference_python=job.py", "job.py"], ["--reference_python", "cannot run"]),
        (["--tensorflow=1.15", "--recording=r.zip", "job.py"], ["only one"]),
        (["--write_recorder=job.py"], ["--write_recorder", ".pyz"]),
    ],
)
def test_a_bad_command_line_is_refused(arguments, phrases, tmp_path):
    write(tmp_path / "job.py", "pass")
    Verification(*arguments, cwd=tmp_path).result.fails(*phrases)
    assert (tmp_path / "job.py").read_text() == "pass"
