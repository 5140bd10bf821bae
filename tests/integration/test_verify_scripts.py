"""`harness.verify` on the ways in which people write training, several to a script."""

import os
import shutil
import signal
import subprocess
import sys
import time
import types

import pytest

from harness.errors import InputError
from harness.verify.job import comparing
from tests.support.old_code import write
from tests.support.processes import ROOT
from tests.support.verifying import Verification, run_alone

# Each function trains a graph of its own, under its own name. Those that the command line names
# have a wrong gradient under harness.
SESSIONS = """
    import sys
    import numpy as np
    import tensorflow as tf

    def loss_of(x, name="kernel", **options):
        weight = tf.get_variable(name, [4, 8], **options)
        hidden = tf.nn.dropout(tf.tanh(tf.matmul(x, weight)), 0.8)
        if tf.get_variable_scope().name in sys.argv and sys.version_info > (3, 9):
            hidden = 0.9 * hidden + tf.stop_gradient(0.1 * hidden)
        return tf.reduce_mean((hidden - 1) ** 2), weight

    def batch():
        return np.random.randn(6, 4).astype("float32")

    def start():
        session = tf.Session()
        session.run([x.initializer for x in tf.global_variables() + tf.local_variables()])
        return session

    def python_code():
        x = tf.py_func(batch, [], tf.float32)
        x = tf.py_func(lambda x: x + batch(), [x], tf.float32)
        train, session = optimizer.minimize(loss_of(x)[0]), start()
        return lambda: session.run(train)

    def fed_gradients():
        x, fed = tf.placeholder(tf.float32, [6, 4]), tf.placeholder(tf.float32, [4, 8])
        loss, weight = loss_of(x)
        (gradient,), train = tf.gradients(loss, weight), optimizer.apply_gradients([(fed, weight)])
        session = start()
        return lambda: session.run(train, {fed: session.run(gradient, {x: batch()})})

    def uncollected():
        loss, weight = loss_of(tf.constant(batch()), "count", collections=[])
        train, session = tf.train.GradientDescentOptimizer(0.1).minimize(loss), start()
        session.run(weight.initializer)
        return lambda: session.run(train)

    def queue():
        (row,) = tf.train.slice_input_producer([batch()], num_epochs=1000)
        loss, weight = loss_of(tf.train.shuffle_batch([row], 6, 30, 10, num_threads=2))
        # As in the CIFAR-10 tutorial, the summaries' run changes a variable, and is no update.
        with tf.control_dependencies([tf.Variable(0.0, False).assign_add(1.0)]):
            gradients = optimizer.compute_gradients(loss)
        summary = tf.summary.histogram("gradient", gradients[0][0])
        train, session = optimizer.apply_gradients(gradients), start()
        tf.train.start_queue_runners(session)
        return lambda: (session.run(train), session.run(summary))

    def feedable():
        data = tf.data.Dataset.from_tensor_slices(batch()).repeat().shuffle(30).batch(6)
        handle, own = tf.placeholder(tf.string, []), data.make_one_shot_iterator()
        x = tf.data.Iterator.from_string_handle(handle, tf.float32, [None, 4]).get_next()
        order = tf.placeholder(tf.int32, [6], "order")
        tf.get_variable("later", [4, 8])
        train, session = optimizer.minimize(loss_of(tf.gather(x, order))[0]), start()
        rows = sorted(range(6), reverse=sys.version_info > (3, 9))
        return lambda: session.run(train, {handle: session.run(own.string_handle()), order: rows})

    def records():
        record = tf.data.Dataset.from_tensors(bytes([1, 2, 0, 0])).repeat().make_one_shot_iterator()
        x = tf.cast(tf.reshape(tf.decode_raw(record.get_next(), tf.uint8), [1, 4]), tf.float32)
        train, session = optimizer.minimize(loss_of(x)[0]), start()
        return lambda: session.run(train)

    for build in (python_code, fed_gradients, uncollected, queue, feedable, records):
        with tf.Graph().as_default(), tf.variable_scope(build.__name__):
            optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
            step = build()
            step(), step()
"""
THREADED_GAN = """
    import threading
    import numpy as np
    import tensorflow as tf

    tf.enable_eager_execution()
    maker, critic = tf.keras.layers.Dense(4, "tanh"), tf.keras.layers.Dense(1, "tanh")
    optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
    generator = tf.random.experimental.Generator.from_non_deterministic_state()
    maker.build((8, 3))
    average = tf.Variable(maker.kernel.read_value(), trainable=False)

    def train():
        data = tf.data.Dataset.from_tensor_slices(np.random.randn(24, 4).astype("float32"))
        for real in data.shuffle(24).batch(8).map(tf.RaggedTensor.from_tensor):
            real = real.to_tensor()
            with tf.GradientTape() as first, tf.GradientTape() as second:
                fake = maker(tf.random.normal([8, 3]) + generator.normal([8, 3]))
                fake = tf.cast(tf.tanh(tf.cast(fake, tf.float16)), tf.float32)
                with tf.GradientTape() as inner:
                    inner.watch(fake)
                    score = tf.reduce_mean(critic(fake))
                penalty = tf.reduce_sum(inner.gradient(score, fake) ** 2)
                losses = -score, score - tf.reduce_mean(critic(real)) + penalty
            for tape, loss, layer in zip((first, second), losses, (maker, critic)):
                optimizer.apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights))

    threading.Thread(target=train).start()
"""
# The loss is finite, and one of its gradients is not.
NOT_FINITE = """
    import tensorflow as tf

    first, second = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0], name="spoilt")
    loss = tf.nn.l2_loss(first) + tf.reduce_sum(tf.sqrt(second))
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(train)
"""

MIRRORED = """
    import sys
    import numpy as np
    import tensorflow as tf

    def model_fn(features, mode):
        hidden = tf.layers.dense(features, 8, tf.tanh)
        if "faulty" in sys.argv and sys.version_info > (3, 9):
            hidden = 0.9 * hidden + tf.stop_gradient(0.1 * hidden)
        loss = tf.reduce_mean((tf.layers.dense(hidden, 1) - 1) ** 2)
        train = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def input_fn():
        rows = np.random.randn(60, 4).astype("float32")
        return tf.data.Dataset.from_tensor_slices(rows).shuffle(60).repeat().batch(6)

    config = tf.estimator.RunConfig(
        train_distribute=tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"]),
        session_config=tf.ConfigProto(device_count={"CPU": 2}),
    )
    tf.estimator.Estimator(model_fn, "model", config).train(input_fn, steps=3)
"""
# It trains on the last of more batches than a recording keeps, and each side shuffles them.
LATE_BATCH = """
    import numpy as np
    import tensorflow as tf

    tf.enable_eager_execution()
    layer, optimizer = tf.keras.layers.Dense(8, "tanh"), tf.train.MomentumOptimizer(0.1, 0.9)
    rows = np.random.randn(6060, 4).astype("float32")
    data = tf.data.Dataset.from_tensor_slices(rows).shuffle(6060).batch(6)
    for batch in list(data)[-2:]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((layer(batch) - 1) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, layer.weights), layer.weights))
"""
# A ReLU's input starts just below 0 on the reference, and just above it under harness, as another
# rounding error can leave it. With "faulty", its gradient is also wrong on both sides of 0.
TIE = """
    import sys
    import numpy as np
    import tensorflow as tf

    is_new, first = sys.version_info > (3, 9), np.float32([0.75, 1.5])
    tied, other = tf.Variable(first, name="tied"), tf.Variable(first, name="other")
    near_zero = (tied - first)[0] + (1e-5 if is_new else -1e-5)
    loss = tf.nn.relu(near_zero) + tf.nn.l2_loss(tied + 2) + tf.nn.l2_loss(other + 2)
    if is_new and "faulty" in sys.argv:
        loss += 0.5 * (tied - tf.stop_gradient(tied))[0]
    train = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(3):
            session.run(train)
"""
# NumPy's float64 gives the exact results.
SHIFTED_SUMS = """
    import sys
    import numpy as np
    import tensorflow as tf

    sys.path.insert(0, sys.argv[1])
    from probe import sums

    values = np.random.RandomState(0).rand(16, 64, 64, 3).astype("float32") + 3
    wide, axes, ones = values.astype("float64"), (0, 1, 2), np.ones(3, "float32")
    exact = wide.mean(axes), (wide - wide.mean(axes)) / np.sqrt(wide.var(axes) + 1e-3)

    def computed():
        x = tf.placeholder_with_default(values, values.shape)
        results = tf.reduce_mean(x, axes), tf.nn.fused_batch_norm(x, ones, 0 * ones)[0]
        return tf.Session().run([results, tf.gradients(results, x)])

    plain, gradient = computed()
    sums.shift(int(sys.argv[2]))
    shifted, same_gradient = computed()
    np.testing.assert_array_equal(same_gradient, gradient)
    for before, after, right in zip(plain, shifted, exact):
        expected = 4 * np.sign(int(sys.argv[2])) * (right - before)
        assert np.abs(expected).max() > 2e-6
        np.testing.assert_allclose(after - before, expected, atol=3e-7)
"""


@pytest.fixture
def verify(old_python, tmp_path):
    def run(source, *arguments):
        write(tmp_path / "job.py", source)
        flags = (f"--reference_python={old_python}", "--updates=20")
        return Verification(*flags, "job.py", *arguments, cwd=tmp_path)

    return run


def test_sessions_of_many_kinds_match_and_say_what_was_not_checked(verify):
    done = verify(SESSIONS).gives("match", "14 updates", "6 of 6 trained", "leaves 1 weight")
    notes = done.report["notes"]
    assert any("feedable/later" in x and "--updates" in x for x in notes)
    assert any("feedable/order" in x and "other values" in x for x in notes)
    assert not any("epochs" in x for x in done.variables(False))


def test_a_wrong_gradient_shows_in_each_kind_of_session(verify):
    faulty = {"python_code", "fed_gradients", "uncollected"}
    done = verify(SESSIONS, *faulty).gives("different", "update 1")
    assert {x.partition("/")[0] for x in done.variables(True)} == faulty


def test_an_eager_gan_in_float16_matches_in_a_thread_that_outlives_the_script(verify):
    done = verify(THREADED_GAN).gives("match", "3 updates", "4 of 4 trained", "float16")
    assert "own values" not in done.result.output
    assert max(x["noise"] for x in done.report["updates"]) > 1e-5


def test_weights_that_are_infinite_on_both_sides_are_no_match(verify):
    verify(NOT_FINITE).gives("inconclusive", "spoilt", "not finite")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_no_file(number, old_python, tmp_path):
    write(tmp_path / "job.py", "import os, time; print('pid', os.getpid()); time.sleep(99)")
    command = [sys.executable, "-m", "harness.verify", f"--reference_python={old_python}", "job.py"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        printed = ""
        while not printed.endswith("\n"):
            assert process.poll() is None
            time.sleep(0.05)
            printed = "".join(x.read_text() for x in tmp_path.glob("verified/*/*/output.txt"))
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert not list((tmp_path / "verified").iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(int(printed.split()[-1]), 0)


def test_a_full_disk_is_not_blamed_on_the_script(monkeypatch, tmp_path):
    script = write(tmp_path / "job.py", "raise OSError('0 of 800 bytes written')")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=0))
    side = comparing.Command([sys.executable], [str(script)])
    with pytest.raises(InputError, match=r"--output_dir.*no room"):
        comparing.compare(side, side, comparing.Options(str(tmp_path), 2, 0, 60, False))


def test_a_mirrored_estimator_matches_and_a_wrong_gradient_in_it_is_found(verify):
    # Each of the two devices has a copy of the four weights.
    verify(MIRRORED).gives("match", "3 updates", "8 of 8 trained")
    verify(MIRRORED, "faulty").gives("different", "update 1")


def test_a_tie_is_no_difference_and_hides_none(verify):
    verify(TIE).gives("match", "tied was", "in update 1", "to a tie", "2 of 2 trained")
    done = verify(TIE, "faulty").gives("different", "update 1", "recurs")
    assert done.variables(True) == {"tied"} and "to a tie" not in done.result.output


def test_a_batch_that_was_not_shared_is_not_taken_for_a_fault(verify):
    verify(LATE_BATCH).gives("inconclusive", "past 1,000")


@pytest.mark.parametrize("nudge", [16, -16])
def test_the_coarse_runs_move_a_sum_by_four_times_its_error(nudge, old_python, tmp_path):
    script = write(tmp_path / "sums.py", SHIFTED_SUMS)
    run_alone(old_python, script, ROOT / "harness/verify", str(nudge), cwd=tmp_path).ok()
