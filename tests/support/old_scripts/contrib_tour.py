"""A tour of the `tf.contrib` that we rebuild: `contrib_tour.py RESULTS.json`.

It runs as it is on TensorFlow 1.15, with Keras 2.2.4 and SciPy 1.2.3, and
 contrib_tour.json holds what it gave there.
"""

import gzip
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
import tour
from tensorflow.contrib import crf, cudnn_rnn, image, learn, legacy_seq2seq, rnn, seq2seq, slim
from tensorflow.contrib.image.python.ops import distort_image_ops
from tensorflow.examples.tutorials.mnist import input_data
from tensorflow.tools.graph_transforms import TransformGraph

tour.CASES.clear()
case = tour.case
LENGTHS = [4, 2, 3]
TAGS = [[0, 2, 1, 1], [1, 0, 0, 0], [2, 2, 1, 0]]


def noise(*shape, seed=0):
    return np.random.RandomState(seed).uniform(-1, 1, shape).astype(np.float32)


def each(**variants):
    """Makes a case of each variant."""

    def add(function):
        for name, variant in variants.items():
            case(lambda variant=variant: function(variant)).__name__ = f"{function.__name__}_{name}"

    return add


def digest(value):
    """The shape, and two sums that any change of a value or of its place would move."""
    flat = np.ravel(value).astype(np.float64)
    if np.asarray(value).dtype.kind != "f":
        return np.asarray(value).tolist()
    weights = np.cos(np.arange(flat.size))
    return [list(np.shape(value)), np.abs(flat).sum(), (flat * weights).sum()]


def scored(*outputs, steps=1, then=()):
    """The outputs and their gradients, with weights that depend on the variables' names."""
    outputs, weights = tf.nest.flatten(outputs), tf.trainable_variables()
    floats = [x for x in outputs if x.dtype.is_floating]
    slopes = tf.gradients([tf.sin(x) for x in floats], weights) if weights and floats else []
    slopes = {w.op.name: 0 * w + (0 if x is None else x) for w, x in zip(weights, slopes)}  # noqa: B905
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        first = {w.op.name: w.eval().mean() for w in weights if not np.ptp(w.eval())}
        for weight in weights:
            weight.load(0.7 * noise(*weight.shape, seed=zlib.crc32(weight.op.name.encode())))
        for _ in range(steps):
            found = session.run([outputs, slopes])
            for op in then:  # Together, they would race with the reads of what they change.
                session.run(op)
    names = sorted(variable.op.name for variable in tf.global_variables())
    return [tf.nest.map_structure(digest, found), names, first]


def gru():
    return rnn.GRUCell(3)


@each(
    block=lambda: rnn.LSTMBlockCell(3, use_peephole=True),
    gru_block=lambda: rnn.GRUBlockCell(3),
    gru_block_v2=lambda: rnn.GRUBlockCellV2(3),
    layer_norm=lambda: rnn.LayerNormBasicLSTMCell(3),
    no_layer_norm=lambda: rnn.LayerNormBasicLSTMCell(3, layer_norm=False),
    coupled=lambda: rnn.CoupledInputForgetGateLSTMCell(3, True, num_proj=2, num_unit_shards=2),
    nas=lambda: rnn.NASCell(3, 2, use_bias=True),
    ugrnn=lambda: rnn.UGRNNCell(3),
    sru=lambda: rnn.SRUCell(3),
    highway=lambda: rnn.HighwayWrapper(rnn.GRUCell(5), False),
    projections=lambda: rnn.OutputProjectionWrapper(rnn.InputProjectionWrapper(gru(), 2), 6),
    attention=lambda: rnn.AttentionCellWrapper(rnn.LSTMCell(3), 2),
    cudnn_lstm=lambda: cudnn_rnn.CudnnCompatibleLSTMCell(3),
    cudnn_gru=lambda: cudnn_rnn.CudnnCompatibleGRUCell(3),
    layers=lambda: rnn.MultiRNNCell([rnn.LayerNormBasicLSTMCell(3), rnn.NASCell(2)]),
)
def cell(make):
    return scored(tf.nn.dynamic_rnn(make(), tf.constant(noise(3, 4, 5)), LENGTHS, dtype=tf.float32))


@case
def convolutional_cell():
    made = rnn.Conv2DLSTMCell(input_shape=[3, 2, 2], output_channels=2, kernel_shape=[3, 3])
    return scored(tf.nn.dynamic_rnn(made, tf.constant(noise(2, 3, 3, 2, 2)), dtype=tf.float32))


@each(
    lstm=lambda: rnn.LSTMBlockFusedCell(3, use_peephole=True),
    backwards=lambda: rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(3)),
    adaptor=lambda: rnn.FusedRNNCellAdaptor(gru(), True),
)
def fused(make):
    return scored(make()(tf.constant(noise(5, 3, 2)), dtype=tf.float32, sequence_length=LENGTHS))


@case
def stacks():
    x, options = tf.constant(noise(3, 4, 5)), {"dtype": tf.float32, "sequence_length": LENGTHS}
    cells = [[gru(), gru()] for _ in range(4)]
    static = rnn.stack_bidirectional_rnn(*cells[2:], tf.unstack(x, axis=1), scope="s", **options)
    return scored(rnn.stack_bidirectional_dynamic_rnn(*cells[:2], x, **options), static)


@each(long=(4, [4, 2, 0]), one_step=(1, [1, 1, 1]))
def chain(variant):
    steps, lengths = variant[0], tf.constant(variant[1])
    scores, tags = tf.get_variable("scores", [3, steps, 3]), tf.constant(TAGS)[:, :steps]
    fit, moves = crf.crf_log_likelihood(scores, tags, lengths)
    some = crf.crf_multitag_sequence_score(scores, tf.one_hot(tags, 3) < 1, lengths, moves)
    tags, best = crf.crf_decode(scores, moves, lengths)
    one = crf.viterbi_decode(noise(6, 3), noise(3, 3, seed=1))
    return scored(fit[:2], tags[:2], tf.stop_gradient([best[:2], some[:2]])), one


def attending(make, beams=1, **options):
    # TensorFlow 1.15 put the alignment history in beam order only if the batch size was unknown.
    memory = tf.placeholder_with_default(noise(3, 4, 5), [None, None, 5])
    memory, lengths = seq2seq.tile_batch([memory, tf.constant(LENGTHS)], beams)
    cell = seq2seq.AttentionWrapper(rnn.LSTMCell(3), make(memory, lengths), **options)
    first = rnn.LSTMStateTuple(*seq2seq.tile_batch([noise(3, 3), noise(3, 3, seed=2)], beams))
    return cell, cell.zero_state(3 * beams, tf.float32).clone(cell_state=first)


def decoded(decoder, **options):
    outputs, state, lengths = seq2seq.dynamic_decode(decoder, **options)
    parts = [x.stack() if isinstance(x, tf.TensorArray) else x for x in tf.nest.flatten(state)]
    return outputs, parts, lengths


def luong(*memory):
    return seq2seq.LuongAttention(3, *memory, scale=True)


def two_kinds(*memory):
    return [luong(*memory), seq2seq.BahdanauAttention(2, *memory)]


@each(
    luong=luong,
    bahdanau=lambda *memory: seq2seq.BahdanauAttention(2, *memory, normalize=True),
    monotonic=lambda *memory: seq2seq.BahdanauMonotonicAttention(2, *memory),
    recursive=lambda *memory: seq2seq.LuongMonotonicAttention(3, *memory, mode="recursive"),
    two=two_kinds,
)
def teacher(make):
    sizes = [2, 4] if make is two_kinds else 2
    cell, first = attending(make, attention_layer_size=sizes, alignment_history=True)
    helper = seq2seq.TrainingHelper(noise(3, 4, 2), LENGTHS)
    result = decoded(
        seq2seq.BasicDecoder(cell, helper, first, tf.layers.Dense(3)), impute_finished=True
    )
    mask = tf.sequence_mask(LENGTHS, dtype=tf.float32) / 2
    switches = [(1, 1, 0, 0), (0, 1, 0, 0), (1, 0, 0, 0), (0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 1, 0)]
    losses = [
        seq2seq.sequence_loss(result[0].rnn_output, tf.constant(TAGS), mask, *x) for x in switches
    ]
    return scored(result, losses)


@each(
    greedy=lambda table: seq2seq.GreedyEmbeddingHelper(table, [0, 1, 2], 3),
    cold_sample=lambda table: seq2seq.SampleEmbeddingHelper(table, [0, 1, 2], 3, 1e-6),
    never_scheduled=lambda table: seq2seq.ScheduledEmbeddingTrainingHelper(
        noise(3, 4, 5), LENGTHS, table, 0.0
    ),
    own_outputs=lambda table: seq2seq.ScheduledOutputTrainingHelper(
        noise(3, 4, 5), LENGTHS, 1.0, auxiliary_inputs=noise(3, 4, 1)
    ),
    inference=lambda table: seq2seq.InferenceHelper(
        tf.tanh, [5], tf.float32, table[:3], lambda x: x[:, 0] > 0.2
    ),
)
def helper(make):
    cell, first = attending(luong)
    decoder = seq2seq.BasicDecoder(
        cell, make(tf.constant(3 * noise(5, 5))), first, tf.layers.Dense(5)
    )
    outputs, _, lengths = decoded(decoder, maximum_iterations=6)
    return scored(tf.nest.map_structure(tf.stop_gradient, [outputs, lengths]))


@each(plain=(0.0, 0.0, 1), short=(0.0, 0.0, 4), penalties=(0.8, 0.3, 2))
def beams(variant):
    cell, first = attending(luong, 3, alignment_history=True)
    *penalties, end = variant
    decoder = seq2seq.BeamSearchDecoder(
        cell, tf.constant(3 * noise(6, 2)), [0, 3, 5], end, first, 3, tf.layers.Dense(6), *penalties
    )
    return scored(tf.nest.map_structure(tf.stop_gradient, decoded(decoder, maximum_iterations=6)))


IDS = np.int32(TAGS).T


@each(
    basic=lambda x, ids: legacy_seq2seq.basic_rnn_seq2seq(x, x, gru()),
    tied=lambda x, ids: legacy_seq2seq.tied_rnn_seq2seq(x, x, gru(), lambda y, n: y[:, :2] * n),
    embedding=lambda x, ids: legacy_seq2seq.embedding_rnn_seq2seq(
        ids, ids, rnn.LSTMCell(3), 3, 4, 2, feed_previous=tf.constant(True)
    ),
    attention=lambda x, ids: legacy_seq2seq.embedding_attention_seq2seq(
        ids, ids, rnn.MultiRNNCell([gru(), gru()]), 3, 4, 2, 2, initial_state_attention=True
    ),
    buckets=lambda x, ids: legacy_seq2seq.model_with_buckets(
        *(ids, ids, ids, [y[:, 0] ** 2 for y in x], [(2, 3), (4, 4)]),
        lambda a, b: legacy_seq2seq.embedding_attention_seq2seq(a, b, gru(), 3, 4, 2),
    ),
)
def unrolled(make):
    return scored(make(tf.unstack(noise(4, 3, 2)), tf.unstack(IDS)))


@case
def images():
    x, points = tf.get_variable("x", [2, 5, 6, 3]), 2 + 2 * noise(2, 4, 2)
    turn = image.angles_to_projective_transforms([0.3, -1], 5.0, 6.0)
    both = image.compose_transforms(turn, image.translations_to_projective_transforms([[1, 2]] * 2))
    return scored(
        image.rotate(x, [0.3, 2], "BILINEAR"),
        image.translate(x[0, :, :, 0], [1.5, -1], "BILINEAR"),
        image.transform(x, both),
        image.dense_image_warp(x, 2 * noise(2, 5, 6, 2)),
        image.sparse_image_warp(x, points, points + noise(2, 4, 2, seed=3) / 3, 2, 0.1, 2),
        tf.stop_gradient(distort_image_ops.adjust_hsv_in_yiq(x, 0.4, 0.7, 1.2)),
        [list(image.bipartite_match(noise(4, 6), rows)) for rows in (3.0, -1.0)],
    )


def small_network(is_training):
    norm = {"is_training": is_training, "decay": 0.5, "scale": True, "fused": True}
    layers = [slim.conv2d, slim.separable_conv2d]
    with slim.arg_scope(layers, normalizer_fn=slim.batch_norm, normalizer_params=norm):
        x = slim.conv2d(tf.constant(noise(4, 6, 6, 2)), 4, 3, activation_fn=tf.nn.relu6)
        y = slim.separable_conv2d(x, None, 3, 1, rate=2, scope="block/depthwise")
        with tf.variable_scope("late"):
            x = x + slim.conv2d(y, 4, 1, activation_fn=tf.identity)
        with tf.variable_scope("early"):
            x = tf.nn.relu(x + slim.conv2d(x, 4, 1, activation_fn=None))
    x = slim.separable_conv2d(x * 0.5, 3, 3, 1, scope="separable")
    x = slim.fully_connected(
        tf.reduce_mean(x, [1, 2]),
        5,
        normalizer_fn=slim.batch_norm,
        normalizer_params=dict(norm, fused=False),
    )
    return tf.tanh(slim.fully_connected(x, 2, activation_fn=None))


@each(
    eight_bits={},
    delayed={"quant_delay": 2, "freeze_bn_delay": 3, "symmetric": True, "weight_bits": 4},
    one_scope={"scope": "early"},
)
def quantized(options):
    result = small_network(True)
    tf.contrib.quantize.experimental_create_training_graph(**options)
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    return scored(result, steps=2, then=updates[::3])


@case
def quantized_for_evaluation():
    result = small_network(False)
    tf.contrib.quantize.create_eval_graph()
    return scored(result)


@case
def vocabulary():
    texts = ["the HTTPServer isn't up", "TheCat sat up, the well-fed cat", "up and up the hill"]
    found = []
    for least in (0, 1):
        words = learn.preprocessing.VocabularyProcessor(5, least)
        found.append(list(words.fit_transform(texts)))
        words.save("words")
        words = learn.preprocessing.VocabularyProcessor.restore("words")
        found += [list(words.reverse(words.transform(["a cat is up"]))), len(words.vocabulary_)]
    return found


@case
def mnist():
    pixels = (127 * (1 + noise(9, 2, 2))).astype(np.uint8)
    for split in ("train", "t10k"):
        for kind, x in (("images-idx3", pixels), ("labels-idx1", pixels[:, 0, 0] % 10)):
            with gzip.open(f"{split}-{kind}-ubyte.gz", "wb") as file:
                file.write(
                    bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.tobytes()
                )
    data = input_data.read_data_sets(".", one_hot=True, validation_size=2, seed=3)
    batches = [list(map(digest, data.train.next_batch(3))) for _ in range(6)]
    return batches, data.train.epochs_completed, data.validation.num_examples


@case
def experiment_and_predictors():
    def make(config, hparams):
        model = tf.estimator.Estimator(tour.model_fn, config=config)
        inputs = (tour.numpy_input(num_epochs=None), tour.numpy_input())
        strategy = learn.make_export_strategy(tour.serving_input())
        made.append(model)
        return learn.Experiment(model, *inputs, train_steps=6, export_strategies=[strategy])

    made = []
    config = learn.RunConfig(model_dir="experiment")
    scores, (export,) = learn.learn_runner.run(make, None, "train_and_evaluate", config)
    predictors = [
        tf.contrib.predictor.from_saved_model(export),
        tf.contrib.predictor.from_estimator(made[0], tour.serving_input()),
    ]
    return scores["loss"], [tf.nest.map_structure(digest, x({"x": tour.X})) for x in predictors]


@case
def transforms():
    x = tf.identity(tf.ones([4, 6, 6, 2]), "in")
    y = tf.nn.conv2d(tf.check_numerics(x, ""), tf.identity(noise(3, 3, 2, 64)), [1] * 4, "SAME")
    y = tf.nn.fused_batch_norm(y, *(1 + noise(4, 64) ** 2), is_training=False)[0]
    tf.nn.relu(y * 2 + y * 2, "out")
    steps = """strip_unused_nodes(type=float, shape="4,6,6,2")
        remove_nodes(op=Identity, op=CheckNumerics)"""
    folding = "fold_constants(ignore_errors=true) merge_duplicate_nodes sort_by_execution_order"
    found = []
    for last in ("remove_device", "round_weights(num_steps=8)", "quantize_weights"):
        made = TransformGraph(x.graph.as_graph_def(), ["in"], ["out"], [steps, folding, last])
        with tf.Graph().as_default(), tf.Session() as session:
            tf.import_graph_def(made, name="")
            found.append(digest(session.run("out:0", {"in:0": noise(4, 6, 6, 2)})))
        kinds = [node.op for node in made.node]
        found.append([kinds.count(kind) for kind in ("Identity", "CheckNumerics", "Placeholder")])
    return found


@case
def python_of_the_time():
    import fractions
    import random

    from scipy import misc, ndimage

    random.seed(np.int64(-5))
    rows, picture = [[1, 2], [3]], noise(6, 8, 3)
    misc.imsave("picture.png", picture)
    with ThreadPoolExecutor() as pool:
        wide = [
            pool.submit(lambda: np.uint8(200) + 100).result(),
            type(0.0 + np.float32(1)).__name__,
        ]
    return [
        wide,
        [repr([np.float32(0.5)]), tf.AttrValue(i=True).i],
        [random.random(), random.sample({4: 0}.keys(), 1), fractions.gcd(4, 6)],
        [
            np.array(rows).shape,
            np.shape(rows),
            np.array([1], copy=False),
            np.vstack(x for x in [1, 2]),
        ],
        [misc.imread("picture.png"), digest(ndimage.imread("picture.png", flatten=True))],
        [
            misc.imresize(picture, size, kind)
            for size, kind in ((50, "bicubic"), ((3, 3), "nearest"))
        ],
        [tf.__version__, tf.VERSION, tf.version.VERSION],
    ]


@case
def transposed_convolution():
    x = tf.placeholder(tf.float32, [None, 2, 2, 3])
    return tf.nn.conv2d_transpose(x, noise(3, 3, 5, 3), [4, 4, 4, 5], [1, 2, 2, 1]).shape.as_list()


@case
def private_layers():
    from tensorflow.python.keras.layers.normalization import BatchNormalization
    from tensorflow.python.layers import base, core
    from tensorflow.python.ops import rnn_cell_impl

    return [
        core.Dense is tf.layers.Dense,
        isinstance(tf.layers.Dense(1), base.Layer),
        isinstance(gru(), rnn_cell_impl.RNNCell),
        issubclass(BatchNormalization, tf.keras.layers.Layer),
    ]


@case
def stand_alone_keras():
    import keras
    from keras.layers.advanced_activations import LeakyReLU
    from keras.layers.core import Dense
    from keras.models import Sequential
    from keras.utils import np_utils

    found = []
    keras.backend.set_session(tf.Session())
    for optimizer in (
        "adadelta",
        keras.optimizers.Adagrad(),
        keras.optimizers.sgd(lr=0.1, momentum=0.5),
    ):
        model = Sequential([Dense(2, input_shape=[4]), LeakyReLU()])
        model.set_weights([noise(4, 2), noise(2)])
        model.compile(optimizer, "mse", ["accuracy"])
        past = model.fit(
            tour.X, np_utils.to_categorical(tour.Y), epochs=3, shuffle=False, verbose=0
        )
        found.append([past.history, model.layers[0].name])
    return found


if __name__ == "__main__":
    tf.app.run(tour.main, sys.argv)
