"""The API that a script meets, against what TensorFlow 1.15 gave for the same script."""

import json
import sys

import pytest

from tests.support.old_code import SCRIPTS, legacy, printed, write
from tests.support.processes import Command

ON_TF1 = json.loads((SCRIPTS / "tour.json").read_text())


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: x for name, part in parts for key, x in leaves(part, (*path, name)).items()}


def test_the_tour_gives_what_it_gave_on_tensorflow_1(tmp_path):
    result = legacy(SCRIPTS / "tour.py", path := tmp_path / "tour.json", cwd=tmp_path)
    assert result.status == 0, result.output
    found = json.loads(path.read_text())
    failures = [value for value in found.values() if isinstance(value, str)]
    assert not failures, "\n".join(failures)
    assert leaves(found) == {
        key: pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value
        for key, value in leaves(ON_TF1).items()
    }


def test_every_offered_name_resolves_and_others_say_what_to_use(tmp_path):
    source = """
        import functools, importlib, json, os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import tensorflow as tf
        from harness.legacy import catalogue

        def error(source):
            try:
                exec(source)
            except (AttributeError, ImportError, ValueError) as error:
                return str(error)

        print("broken", json.dumps([n for n in catalogue.SOURCES if error("tf" + n[10:])]))
        print(error("tf.contrib.seq2seq.BasicDecoder"))
        print(error("from tensorflow.contrib.learn.python import learn"))
        print(error("tf.contrib.layers.batchnorm"))
        print(error("from tensorflow.contrib import crf"))
        print(error("from tensorflow.contrib.rnn import LSTMBlockFusedCell"))
        print(error("from tensorflow.examples.tutorials.mnist import input_data"))
        print(error("tf.contrib.cluster_resolver.TPUClusterResolver()"))
        print(error("tf.estimator.BoostedTreesClassifier"))
        print("probed", json.dumps(hasattr(tf.contrib, "seq2seq")))
    """
    result = legacy(write(tmp_path / "names.py", source), cwd=tmp_path).ok()
    assert printed(result, "broken") == [[]] and printed(result, "probed") == [False]
    result.says(
        "tf.contrib.seq2seq is not available. Use tf.nn.raw_rnn",
        "tf.contrib.learn is not available. Use tf.estimator",
        "tf.contrib.layers.batchnorm is not available. Did you mean batch_norm?",
        "tf.contrib.crf is not available.",
        "tf.contrib.rnn.LSTMBlockFusedCell is not available. Use tf.nn.rnn_cell",
        "tensorflow.examples is not available. Use tf.keras.datasets",
        "No TPU was named",
        "tf.estimator.BoostedTreesClassifier is not available. Use the ydf package",
    )


def test_the_tf2_switch_only_brings_back_estimator(tmp_path):
    (found,) = printed(legacy("--tf2", SCRIPTS / "tf2_job.py", cwd=tmp_path).ok(), "found")
    assert found.pop("canned") > 0.9 and found.pop("keras") > 0.9
    assert found == {"eager": True, "old_names": [], "dimension": "int"}


@pytest.mark.parametrize(
    "first", [pytest.param("", marks=pytest.mark.slow), "import harness.compat"]
)
def test_a_program_can_turn_the_old_api_on_for_itself(first):
    source = f"""
{first}
from harness.legacy.activation import activate
activate()
activate()
import numpy as np, tensorflow as tf
x = tf.layers.dense(tf.placeholder(tf.float32, [None, 2]), np.int(3))
tf.contrib.layers.batch_norm(x)
print([variable.op.name for variable in tf.trainable_variables()])
"""
    result = Command(sys.executable, "-c", source).result().ok()
    result.says("['dense/kernel', 'dense/bias', 'BatchNorm/beta']")


def test_habits_of_that_time_still_hold(tmp_path):
    source = """
        import numpy as np
        import tensorflow as tf

        print("cuda", int(tf.test.is_built_with_cuda()))
        print("lone_element", int(np.array([3.0])))
        windows = tf.data.experimental.group_by_window(
            lambda x: x % 2, lambda key, part: part.padded_batch(2, part.output_shapes), 2)
        tf.data.Dataset.range(4).apply(windows)
        try:
            from tensorflow.contrib.tensorboard.plugins import projector
        except ModuleNotFoundError:
            print("fell back")
    """
    script = write(tmp_path / "habits.py", source)
    result = legacy(script, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).ok().says("fell back")
    assert printed(result, "cuda") == [0] and printed(result, "lone_element") == [3]
