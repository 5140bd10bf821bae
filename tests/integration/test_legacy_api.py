"""The API that a script meets, against what TensorFlow 1.15 gave for the same script."""

import json
import re
import sys

import pytest

from harness.compat._startup import refuse_unusable_numpy
from harness.errors import InputError
from harness.legacy.old_numpy import promotion_fault
from tests.support.old_code import SCRIPTS, legacy, printed, write
from tests.support.processes import Command


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: x for name, part in parts for key, x in leaves(part, (*path, name)).items()}


# The second sums many values and gradients, each with float32's rounding.
@pytest.mark.parametrize(("name", "floor"), [("tour", 1e-6), ("contrib_tour", 1e-4)])
def test_a_tour_gives_what_it_gave_on_tensorflow_1(tmp_path, name, floor):
    # 1.15's own kernels. Under others, a rounding can tip a fake quantizer to its next level.
    env = {"TF_ENABLE_ONEDNN_OPTS": "0"} if name == "contrib_tour" else {}
    result = legacy(SCRIPTS / f"{name}.py", path := tmp_path / "tour.json", cwd=tmp_path, env=env)
    assert result.status == 0, result.output
    found = json.loads(path.read_text())
    failures = [value for value in found.values() if isinstance(value, str)]
    assert not failures, "\n".join(failures)
    assert leaves(found) == {
        key: pytest.approx(value, rel=1e-5, abs=floor) if isinstance(value, float) else value
        for key, value in leaves(json.loads((SCRIPTS / f"{name}.json").read_text())).items()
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
        print(error("tf.contrib.layers.batchnorm"))
        print(error("tf.contrib.cluster_resolver.TPUClusterResolver()"))
        print(error("tf.estimator.BoostedTreesClassifier"))
        print(error("import tensorflow.contrib.never_was"))
        print("probed", json.dumps(hasattr(tf.contrib, "tensor_forest")))

        from nvidia import dali
        from tensorflow.contrib.factorization import KMeans
        from tensorflow.contrib.rnn import GridLSTMCell
        from tensorflow.contrib.tensor_forest.python import tensor_forest
        from tensorflow.python.util import deprecation_wrapper
        gan = tf.contrib.gan
        class Pipe(dali.pipeline.Pipeline):
            pass
        for use in "KMeans() GridLSTMCell(3) tensor_forest.ForestHParams gan.losses Pipe()".split():
            print(error(use))
        print(error("deprecation_wrapper.DeprecationWrapper"))
    """
    result = legacy(write(tmp_path / "names.py", source), cwd=tmp_path).ok()
    assert printed(result, "broken") == [[]] and printed(result, "probed") == [False]
    result.says("No TPU was named")
    for name, remedy in {
        "tf.contrib.layers.batchnorm": "batch_norm",
        "tf.estimator.BoostedTreesClassifier": "ydf",
        "tf.contrib.never_was": "",
        "tf.contrib.factorization": "tf.estimator.experimental.KMeans",
        "tf.contrib.rnn.GridLSTMCell": "tf.nn.rnn_cell",
        "tf.contrib.tensor_forest": "ydf",
        "tf.contrib.gan": "tensorflow-gan",
        "nvidia.dali": "DALI",
        "tensorflow.python.util.deprecation_wrapper": "",
    }.items():
        assert re.search(f"{name} .*not available.*{remedy}", result.output), result.output


def test_what_tensorflow_1_cannot_show_on_a_cpu(tmp_path):
    result = legacy(SCRIPTS / "checks.py", cwd=tmp_path)
    assert result.status == 0 and "Ran 7 tests" in result.output, result.output


def test_the_shared_cases_print_what_they_did_on_tensorflow_1(golden, tmp_path):
    source = """
        import contextlib, glob, io, json, runpy, sys
        import tensorflow as tf

        for path in sorted(glob.glob(sys.argv[1] + "/*.py")):
            with tf.Graph().as_default(), contextlib.redirect_stdout(io.StringIO()) as text:
                runpy.run_path(path, run_name="__main__")
            print("case", json.dumps([path, text.getvalue()]))
    """
    cases = golden.parent / "cases/scripts"
    result = legacy(write(tmp_path / "all.py", source), cases, cwd=tmp_path).ok()
    assert dict(printed(result, "case")) == {
        str(path): path.with_suffix(".expected").read_text() for path in cases.glob("*.py")
    }


def test_the_tf2_switch_only_brings_back_estimator(tmp_path):
    (found,) = printed(legacy("--tf2", SCRIPTS / "tf2_job.py", cwd=tmp_path).ok(), "found")
    assert found.pop("canned") > 0.9 and found.pop("keras") > 0.9
    assert found == {"eager": True, "old_names": [], "dimension": "int"}


@pytest.mark.parametrize("first", ["", "import harness.compat"])
def test_a_program_can_turn_the_old_api_on_for_itself(first):
    source = f"""
{first}
from harness.legacy.activation import activate
activate()
activate()
from harness.legacy.tf1.api import restore_estimator
restore_estimator()
import numpy as np, tensorflow as tf
from tensorflow.estimator import DNNClassifier
assert DNNClassifier is tf.estimator.DNNClassifier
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


def test_a_numpy_that_would_crash_or_change_numbers_is_named():
    refuse_unusable_numpy("2.15.1", "1.26.4")
    with pytest.raises(InputError, match=r"crashes on NumPy 1\.26"):
        refuse_unusable_numpy("2.22.1", "1.26.4")
    faults = list(map(promotion_fault, ("1.26.4", "2.0.2", "2.1.3", "2.3.5")))
    assert faults[:3] == [None] * 3 and "is 44" in faults[3]
