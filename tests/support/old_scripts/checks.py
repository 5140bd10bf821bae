"""Checks for `harness.legacy` of what TensorFlow 1.15 did only on a GPU, or not at all."""

import os
import pickle
import unittest
from unittest import mock

import dllogger
import numpy as np
import tensorflow as tf
from tensorflow.contrib import cudnn_rnn, learn, rnn

X = np.random.RandomState(0).randn(5, 3, 4).astype(np.float32)
LENGTHS = [5, 2, 4]
LAYERS = {
    cudnn_rnn.CudnnLSTM: cudnn_rnn.CudnnCompatibleLSTMCell,
    cudnn_rnn.CudnnGRU: cudnn_rnn.CudnnCompatibleGRUCell,
    cudnn_rnn.CudnnRNNTanh: rnn.BasicRNNCell,
}


def compatible(layer, direction):
    def cells():
        return [LAYERS[layer](3) for _ in range(2)]

    options = {"sequence_length": LENGTHS, "dtype": tf.float32, "time_major": True}
    with tf.variable_scope("net"):
        if direction == "bidirectional":
            return rnn.stack_bidirectional_dynamic_rnn(cells(), cells(), tf.constant(X), **options)[
                0
            ]
        return tf.nn.dynamic_rnn(rnn.MultiRNNCell(cells()), tf.constant(X), **options)[0]


def fused(layer, direction):
    start = tf.random_normal_initializer()
    made = layer(2, 3, direction=direction, dropout=0.5, bias_initializer=start, name="net")
    return made(tf.constant(X), sequence_lengths=LENGTHS, training=False)[0]


def train_with_an_overflow():
    weights, x = tf.Variable([1.0, 2.0]), tf.placeholder(tf.float16, [2])
    loss = tf.to_float(tf.reduce_sum(tf.cast(weights, tf.float16) * x))
    update = tf.train.GradientDescentOptimizer(2.0**20).minimize(loss * 2.0**-26)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for value in (1, np.inf, 1):
            session.run(update, {x: [value, 1]})
        rewrite = session._config.graph_options.rewrite_options if session._config else None
        return session.run(weights).tolist(), getattr(rewrite, "auto_mixed_precision", 0)


class Checks(unittest.TestCase):
    def setUp(self):
        tf.reset_default_graph()

    def test_a_cudnn_checkpoint_serves_the_compatible_cells_and_comes_back_from_them(self):
        for variant in [(x, y) for x in LAYERS for y in ("unidirectional", "bidirectional")]:
            found = []
            for build in (fused, compatible, fused):
                with tf.Graph().as_default(), tf.Session() as session:
                    output = build(*variant)
                    session.run(tf.global_variables_initializer())
                    if found:
                        tf.train.Saver(tf.get_collection("saveable_objects") or None).restore(
                            session, "./net"
                        )
                    tf.train.Saver().save(session, "./net", write_meta_graph=False)
                    found.append(
                        session.run([output, tf.gradients(output, tf.trainable_variables())])[0]
                    )
            np.testing.assert_allclose(found[1:], found[:1] * 2, atol=1e-5)

    def test_a_cudnn_layer_takes_its_last_state_back(self):
        layer = cudnn_rnn.CudnnLSTM(2, 3)
        _, state = layer(tf.constant(X[:2]))
        parts = [layer(tf.constant(X[2:]), state)[0], layer(tf.constant(X))[0][2:]]
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            np.testing.assert_allclose(*session.run(parts), atol=1e-6)
        assert [x.op.name for x in tf.global_variables()] == ["cudnn_lstm/opaque_kernel"]

    def test_nvidias_variable_scales_the_loss_and_skips_an_overflow(self):
        with mock.patch.dict(os.environ, TF_ENABLE_AUTO_MIXED_PRECISION="1"):
            assert train_with_an_overflow() == ([1 - 2 / 64, 2 - 2 / 64], 1)
        assert len(tf.global_variables()) == 1

    def test_without_it_the_gradient_underflows(self):
        (first, second), rewrite = train_with_an_overflow()
        assert np.isnan(first) and (second, rewrite) == (2, 0)

    def test_a_bias_correction_gets_the_incremented_step(self):
        def model_fn(features, mode):
            step, weight = tf.train.get_global_step(), tf.Variable(0.0, name="weight")
            update = tf.cond(
                features > 0,
                lambda: weight.assign_add(1 / (1 - 0.5 ** tf.to_float(step))),
                lambda: 0.0,
            )
            late = tf.cast(tf.reduce_sum(tf.sort(tf.random_uniform([300000]))) > 0, tf.int64)
            both = tf.group(update, step.assign(step + late))
            return tf.estimator.EstimatorSpec(mode, loss=features, train_op=both)

        model = tf.estimator.Estimator(model_fn, "race").train(lambda: tf.constant(1.0), steps=2)
        self.assertAlmostEqual(model.get_variable_value("weight"), 2 + 4 / 3, 5)

    def test_a_vocabulary_file_runs_nothing(self):
        class Hostile:
            def __reduce__(self):
                return os.mkdir, ("it ran",)

        with open("words", "wb") as file:
            pickle.dump(Hostile(), file)
        self.assertRaises(TypeError, learn.preprocessing.VocabularyProcessor.restore, "words")
        assert not os.path.exists("it ran")

    def test_dllogger(self):
        self.assertRaises(dllogger.DLLoggerNotInitialized, dllogger.log, 1, {})
        lines = []
        printer = dllogger.StdOutBackend(1, metric_format=lambda *x: lines.append(x) or "")
        dllogger.init([printer])
        self.assertRaises(dllogger.DLLLoggerAlreadyInitialized, dllogger.init, [])
        dllogger.metadata("loss", {"unit": "nats"})
        dllogger.metadata("loss", {"format": ":.1f"})
        dllogger.log(1, {"loss": 2})
        dllogger.GLOBAL_LOGGER.backends = []
        dllogger.log(2, {"loss": 3})
        assert lines == [("loss", {"unit": "nats", "format": ":.1f"}, 2)] and dllogger.__version__


if __name__ == "__main__":
    unittest.main()
