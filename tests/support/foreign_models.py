"""Small models, written by plain TensorFlow, tf2onnx and the TFLite converter, and not by us."""

import numpy as np

from harness.compat import tensorflow, tf

_RANDOM = np.random.default_rng(0)
KERNEL = _RANDOM.normal(size=(3, 3, 3, 4)).astype("f")
DENSE = _RANDOM.normal(size=(144, 5)).astype("f") / 8
TABLE = _RANDOM.normal(size=(50, 4)).astype("f")
IMAGES = _RANDOM.random((40, 6, 6, 3), "f")


def logits_of(images, dense=DENSE, weight=tf.constant):
    hidden = tf.nn.relu(tf.nn.conv2d(images - 0.5, weight(KERNEL), 1, "SAME"))
    return tf.matmul(tf.reshape(hidden, [-1, 144]), weight(dense))


def images(name="images", shape=(None, 6, 6, 3)):
    return tf.placeholder(tf.float32, shape, name)


def classifier():
    return {"probabilities": tf.nn.softmax(logits_of(images()))}


def _built(build):
    outputs = {name: tf.identity(x, name) for name, x in build().items()}
    ops = tf.get_default_graph().get_operations()
    return {op.name: op.outputs[0] for op in ops if op.type == "Placeholder"}, outputs


def frozen(path, build=classifier):
    with tf.Graph().as_default() as graph:
        _built(build)
    as_text = path.suffix == ".pbtxt"
    tf.io.write_graph(graph.as_graph_def(), str(path.parent), path.name, as_text)
    return path


def saved_model(path, build):
    with tf.Graph().as_default(), tf.Session() as session:
        inputs, outputs = _built(build)
        session.run(tf.global_variables_initializer())
        signatures = {"serving_default": tf.saved_model.predict_signature_def(inputs, outputs)}
        builder = tf.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            signatures,
            main_op=tf.tables_initializer(),
            strip_default_attrs=True,
        )
        builder.save()
    return path


def checkpoint(prefix, build):
    with tf.Graph().as_default(), tf.Session() as session:
        _built(build)
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, str(prefix), strip_default_attrs=True)
    return prefix


def onnx(path, build=classifier, **options):
    import tf2onnx

    with tf.Graph().as_default() as graph:
        inputs, outputs = ([x.name for x in each.values()] for each in _built(build))
    names = {"input_names": inputs, "output_names": outputs}
    tf2onnx.convert.from_graph_def(graph.as_graph_def(), output_path=str(path), **names, **options)
    return path


def tflite(path, build=classifier, **settings):
    """Uses TensorFlow 1's converter, whose files have no signature and a batch size of 1."""
    with tf.Graph().as_default(), tf.Session() as session:
        inputs, outputs = (list(each.values()) for each in _built(build))
        converter = tf.lite.TFLiteConverter.from_session(session, inputs, outputs)
        vars(converter).update(settings)
        path.write_bytes(converter.convert())
    return path


def int8_tflite(path, source):
    """Quantizes the SavedModel `source` to integers, its input and output included."""
    converter = tensorflow.lite.TFLiteConverter.from_saved_model(str(source))
    converter.optimizations = [tensorflow.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in IMAGES)
    converter.target_spec.supported_ops = [tensorflow.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
    return path
