"""`harness.verify` on two models that other programs wrote, with and without planted faults."""

import functools
import json
import re
import shlex
import sys

import numpy as np
import pytest

from harness import app
from harness.compat import tensorflow, tf
from harness.errors import InputError
from harness.verify.exports import comparing, running
from harness.verify.exports.flags import define_flags
from harness.verify.outcome import Verdict
from harness.weights import inspecting
from tests.support import foreign_models as write
from tests.support.exports import freeze, json_lines, predict_with
from tests.support.foreign_models import DENSE, IMAGES, TABLE, images, logits_of
from tests.support.processes import Forked

pytest.importorskip("tf2onnx")
pytest.importorskip("ai_edge_litert")
pytestmark = pytest.mark.xdist_group("verify_models")
MATCH, DIFFERENT, INCONCLUSIVE = Verdict.MATCH, Verdict.DIFFERENT, Verdict.INCONCLUSIVE


def compare(first, second, *arguments, python=None):
    def define(flags):
        define_flags(flags)
        flags.integer("seed", 0, "", low=0)

    outcome = comparing.compare(first, second, app.parse(define, arguments), python)
    json.dumps(outcome.details, allow_nan=False)
    return outcome


def assert_is(verdict, outcome, *phrases):
    text = "\n".join([outcome.summary, *outcome.findings, *outcome.notes])
    assert outcome.verdict is verdict and all(x in text for x in phrases), text
    return outcome


def suggested_flag(text):
    return shlex.split(re.search(r"--\w+_node_names=\S+?(?=,? |$)", text)[0])[0]


def with_variables():
    return {"probabilities": tf.nn.softmax(logits_of(images(), weight=tf.Variable))}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write.frozen(folder / "prod.pb")
    write.frozen(folder / "prod.pbtxt")
    write.onnx(folder / "new.onnx")
    write.tflite(folder / "new.tflite")
    write.int8_tflite(folder / "int8.tflite", write.saved_model(folder / "saved/7", with_variables))
    write.checkpoint(folder / "run/model.ckpt", with_variables)
    np.savez(folder / "images.npz", images=IMAGES)
    return folder


@pytest.fixture
def graphs(tmp_path):
    """Compares the frozen graphs of two functions."""

    def compared(first, second, *arguments):
        paths = write.frozen(tmp_path / "a.pb", first), write.frozen(tmp_path / "b.pb", second)
        return compare(*paths, *arguments)

    return compared


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("prod.pb", "new.onnx"),
        ("prod.pbtxt", "new.tflite"),
        ("saved", "prod.pb"),
        ("run", "new.onnx"),
        ("new.tflite", "run/model.ckpt.meta"),
        ("new.onnx", "new.tflite"),
    ],
)
def test_a_faithful_conversion_matches(models, first, second):
    outcome = assert_is(MATCH, compare(models / first, models / second), "random", "rounding")
    (output,) = outcome.details["outputs"]
    assert output["scaled"] < 1e-5 and output["agreement"] == 1
    assert all(outcome.details[x]["latency_ms"] > 0 for x in ("first", "second"))
    assert all(outcome.details[x]["size_bytes"] > DENSE.nbytes for x in ("first", "second"))


def changed_weight():
    dense = DENSE.copy()
    dense[np.unravel_index(np.abs(dense).argmax(), dense.shape)] *= 1.01
    return tf.nn.softmax(logits_of(images(), dense))


FAULTS = {
    "one weight is 1% off": (changed_weight, "differs by"),
    "no softmax": (lambda: logits_of(images()), "lacks a softmax"),
    "two softmaxes": (lambda: tf.nn.softmax(tf.nn.softmax(logits_of(images()))), "further softmax"),
    "BGR": (lambda: tf.nn.softmax(logits_of(images()[..., ::-1])), "differs by"),
    "other scaling": (lambda: tf.nn.softmax(logits_of(images() * 255 / 256)), "differs by"),
    "NCHW": (lambda: tf.nn.softmax(logits_of(from_nchw(tf.reshape(images(), [-1, 3, 6, 6])))), ""),
    "dropout": (lambda: tf.nn.softmax(tf.nn.dropout(logits_of(images()), rate=0.1)), "run to run"),
    "NaN": (lambda: tf.nn.softmax(logits_of(tf.sqrt(images() - 0.01))), "NaN"),
    "a class less": (lambda: tf.nn.softmax(logits_of(images()))[:, 1:], "[1, 4]"),
    "only one example": (lambda: tf.nn.softmax(logits_of(images()))[:1], "[4, 5]"),
    "fails on a batch": (lambda: tf.nn.softmax(tf.reshape(logits_of(images()), [5])), "fails"),
}


def from_nchw(x):
    return tf.transpose(x, [0, 2, 3, 1])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_a_difference(graphs, fault):
    build, phrase = FAULTS[fault]
    assert_is(DIFFERENT, graphs(write.classifier, lambda: {"probabilities": build()}), phrase)


def test_the_worst_example_is_named_by_its_row(graphs, tmp_path):
    rows = IMAGES.copy()
    rows[23] *= 2
    # The file may use the second model's name.
    np.savez(tmp_path / "rows.npz", pixels=rows, labels=np.arange(40))

    def clipping():
        return {"probabilities": tf.nn.softmax(logits_of(tf.minimum(images("pixels"), 1)))}

    outcome = graphs(write.classifier, clipping, f"--validation_files={tmp_path}/rows.npz")
    assert_is(DIFFERENT, outcome, "40 examples")
    assert [x["example"] for x in outcome.details["worst_examples"]] == ["example 23"]
    assert_is(MATCH, graphs(write.classifier, clipping))
    assert_is(DIFFERENT, graphs(write.classifier, clipping, "--input_range=0,255"))


def test_another_layout_needs_a_flag(models, tmp_path):
    second = write.onnx(tmp_path / "nchw.onnx", inputs_as_nchw=["images:0"])
    with pytest.raises(InputError, match="--transpose_images"):
        compare(models / "prod.pb", second)
    assert_is(MATCH, compare(models / "prod.pb", second, "--transpose_images"))
    assert_is(MATCH, compare(second, models / "prod.pb", "--transpose_images"))


def test_a_quantized_model_has_a_stated_limit(models, tmp_path):
    arguments = (
        models / "prod.pb",
        models / "int8.tflite",
        f"--validation_files={models}/images.npz",
    )
    outcome = assert_is(MATCH, compare(*arguments), "limit for int8", "0.1")
    assert 1e-3 < outcome.details["outputs"][0]["relative"] < 0.1
    assert_is(DIFFERENT, compare(*arguments, "--max_error=0.001"), "relative error")
    wrong = write.frozen(tmp_path / "bgr.pb", lambda: {"probabilities": FAULTS["BGR"][0]()})
    assert_is(DIFFERENT, compare(wrong, *arguments[1:]))


def test_a_loose_limit_does_not_pass_outputs_that_hardly_vary(graphs):
    def flat(flip):
        return lambda: {"y": 100 + logits_of(images()[..., ::flip])}

    assert_is(INCONCLUSIVE, graphs(flat(1), flat(-1), "--max_error=0.1"), "between the examples")


def two_heads(first, second):
    def build():
        logits = logits_of(images())
        return {first: tf.sin(logits), second: tf.cos(logits)}

    return build


def test_outputs_are_paired_by_name_before_order(graphs):
    assert_is(MATCH, graphs(two_heads("start", "end"), two_heads("import/start", "import/end")))
    assert_is(DIFFERENT, graphs(two_heads("start", "end"), two_heads("end", "start")), "swapped")


def test_an_ambiguous_pairing_shows_a_flag_that_works(graphs):
    both = two_heads("start", "end"), two_heads("a", "b")
    with pytest.raises(InputError, match="start, end") as error:
        graphs(*both)
    assert_is(MATCH, graphs(*both, suggested_flag(str(error.value))))
    assert_is(DIFFERENT, graphs(*both, "--output_node_names=start=b,end=a"))

    def difference(a, b):
        return lambda: {"y": logits_of(images(a) - 2 * images(b))}

    both = difference("left", "right"), difference("x", "z")
    with pytest.raises(InputError, match="--input_node_names=left=x,right=z"):
        graphs(*both)
    assert_is(MATCH, graphs(*both, "--input_node_names=left=x"))


def test_an_unpaired_output_is_not_a_match(graphs):
    def more():
        logits = logits_of(images())
        return {"scores": tf.nn.softmax(logits), "best": tf.argmax(logits, 1)}

    for both in ((more, write.classifier), (write.classifier, more)):
        outcome = assert_is(INCONCLUSIVE, graphs(*both), "best", "no partner")
        assert_is(MATCH, graphs(*both, suggested_flag(outcome.findings[0])), "Only the outputs")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda x: tf.nn.relu(x - 100), "hardly depends"),
        (lambda x: tf.sqrt(x - 100), "NaN"),
        (lambda x: tf.cast(x > 100, tf.int32), "same for every"),
        (lambda x: x[:, :0], "empty"),
        (lambda x: x + tf.random.normal(tf.shape(x), seed=1), "random in the first"),
    ],
)
def test_inputs_that_show_nothing_are_inconclusive(graphs, change, phrase):
    def build():
        return {"y": change(logits_of(images()))}

    assert_is(INCONCLUSIVE, graphs(build, build), phrase)


def test_a_mask_does_not_hide_a_difference(graphs):
    def masked(scale):
        return lambda: {"y": scale * logits_of(images()) + [0, 0, 0, 0, -1e9]}

    assert_is(DIFFERENT, graphs(masked(1.0), masked(1.01)))
    assert_is(MATCH, graphs(masked(1.0), masked(1.0)))


@pytest.mark.parametrize("kind", ["frozen", "onnx", "tflite"])
def test_random_ids_reach_the_last_row_of_an_embedding(tmp_path, kind):
    def embedding(table):
        def build():
            ids = tf.placeholder(tf.int32, [None, 9], "ids")
            return {"y": tf.reduce_sum(tf.gather(table, ids), 1)}

        return build

    first = getattr(write, kind)(tmp_path / f"a.{kind.replace('frozen', 'pb')}", embedding(TABLE))
    second = write.tflite(tmp_path / "b.tflite", embedding(np.vstack([TABLE[:-1], TABLE[:1]])))
    assert_is(DIFFERENT, compare(first, second), "from 0 to 49")


def detector(order=1, shift=0.0, least=0.5, first_class=0):
    def build():
        x = images(shape=(1, 6, 6, 3))
        corners, scores = tf.reshape(x[..., :2], [36, 2]), tf.reshape(x[..., 2], [36])
        boxes = tf.concat([corners, corners + 0.3], 1) + shift
        kept = tf.image.non_max_suppression(boxes, scores, 10, 0.5, least)[::order]
        found = {"boxes": boxes, "scores": scores, "classes": tf.range(36) % 3 + first_class}
        return {f"detection_{name}": tf.gather(x, kept)[None] for name, x in found.items()}

    return build


def test_detections_are_matched_in_any_order(graphs):
    outcome = assert_is(MATCH, graphs(detector(), detector(order=-1)))
    assert outcome.details["outputs"][0]["agreement"] == 1
    for fault in ({"shift": 0.01}, {"least": 0.8}, {"first_class": 1}):
        assert_is(DIFFERENT, graphs(detector(), detector(**fault)), "no partner")
    assert_is(MATCH, graphs(detector(), detector(-1, shift=0.01), "--max_error=0.05"))
    assert_is(DIFFERENT, graphs(detector(), detector(shift=0.2), "--max_error=0.05"))
    assert_is(INCONCLUSIVE, graphs(detector(least=2.0), detector(least=2.0)), "neither model")


def test_a_training_checkpoint_is_run_for_inference(models, tmp_path):
    def training():
        logits = logits_of(images(), weight=tf.Variable)
        keep = tf.placeholder(tf.float32, [], "keep_prob")
        return {"out": tf.nn.softmax(tf.nn.dropout(logits, rate=1 - keep))}

    both = write.checkpoint(tmp_path / "model", training), models / "new.onnx"
    with pytest.raises(InputError, match="--output_node_names"):
        compare(*both)
    flags = "--output_node_names=out=probabilities", "--constants=keep_prob=1"
    assert_is(MATCH, compare(*both, *flags))


def test_a_saved_model_of_tensorflow_2(models, tmp_path):
    module = tensorflow.Module()
    with tf.Graph().as_default(), tf.Session() as session:
        module.dense = tensorflow.Variable(DENSE)
        session.run(module.dense.initializer)
        spec = tf.TensorSpec([None, 6, 6, 3], name="input_1")
        serve = tensorflow.function(
            lambda x: tf.nn.softmax(logits_of(x, module.dense, tf.identity)),
            [spec],
            autograph=False,
        )
        tensorflow.saved_model.save(module, str(tmp_path), serve.get_concrete_function())
    assert_is(MATCH, compare(tmp_path, models / "new.onnx"))


def test_a_fused_lstm_starts_each_example_afresh(tmp_path):
    keras = pytest.importorskip("tf_keras")
    model = keras.Sequential([keras.layers.LSTM(4, batch_input_shape=(1, 3, 2))])
    run = tensorflow.function(model).get_concrete_function(tf.TensorSpec([1, 3, 2]))
    converter = tensorflow.lite.TFLiteConverter.from_concrete_functions([run], model)
    (path := tmp_path / "lstm.tflite").write_bytes(converter.convert())
    assert_is(MATCH, compare(path, path))


def test_features_are_fed_to_a_model_that_cannot_parse_examples(graphs, tmp_path):
    def parsing():
        wanted = {name: tf.io.FixedLenFeature([1], tf.float32) for name in ("age", "pay")}
        found = tf.io.parse_example(tf.placeholder(tf.string, [None], "examples"), wanted)
        return {"y": found["age"] - found["pay"]}

    def taking(a, b):
        return lambda: {"y": images(a, [None, 1]) - images(b, [None, 1])}

    (table := tmp_path / "rows.csv").write_text("pay,age\n1,20\n3,50\n")
    assert_is(MATCH, graphs(parsing, taking("age", "pay"), f"--validation_files={table}"))
    assert_is(DIFFERENT, graphs(taking("pay", "age"), parsing))


def test_a_graph_that_is_not_frozen_is_refused(graphs):
    with pytest.raises(InputError, match="not frozen"):
        graphs(with_variables, write.classifier)


def test_a_rare_change_of_class_is_left_to_the_user(graphs):
    def above(limit):
        return lambda: {"y": images() > limit}

    assert_is(INCONCLUSIVE, graphs(above(0.5), above(0.502)), "--min_agreement")
    assert_is(MATCH, graphs(above(0.5), above(0.502), "--min_agreement=0.99"))
    assert_is(DIFFERENT, graphs(above(0.5), above(0.55)))


def lookup(words=("cat", "dog", "eel")):
    def build():
        start = tf.lookup.KeyValueTensorInitializer(list(words), tf.range(1, 4, dtype=tf.int64))
        ids = tf.lookup.StaticHashTable(start, 0).lookup(tf.placeholder(tf.string, [None], "word"))
        return {"y": tf.gather(TABLE, ids), "text": tf.as_string(ids)}

    return build


def test_the_first_model_runs_on_the_old_tensorflow(models, old_python, tmp_path):
    def old_style():
        variable = functools.partial(tf.Variable, use_resource=False)
        return {"probabilities": tf.nn.softmax(logits_of(images(), weight=variable))}

    first = write.checkpoint(tmp_path / "model", old_style)
    outcome = compare(first, models / "new.onnx", python=old_python)
    assert assert_is(MATCH, outcome).details["first"]["runtime"].startswith("TensorFlow 1.15")
    first = write.saved_model(tmp_path / "saved", lookup())
    second = write.frozen(tmp_path / "b.pb", lookup(["cat", "eel", "dog"]))
    outcome = assert_is(DIFFERENT, compare(first, second, python=old_python))
    assert 0 < {x["first"]: x["agreement"] for x in outcome.details["outputs"]}["text"] < 1
    assert_is(MATCH, compare(first, write.frozen(tmp_path / "b.pb", lookup())))


def test_a_reference_that_cannot_run_says_why(models, tmp_path):
    both = models / "prod.pb", models / "new.onnx"
    with pytest.raises(InputError, match="cannot start"):
        compare(*both, python=tmp_path / "python")
    (bare := tmp_path / "bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S -E "$@"\n')
    bare.chmod(0o755)
    with pytest.raises(InputError, match="No module named"):
        compare(*both, python=bare)
    with pytest.raises(InputError, match="TensorFlow model first"):
        compare(*reversed(both), python=bare)


def test_our_checkpoint_against_our_export_on_records(trained_resnet):
    job = trained_resnet
    freeze(job.out, export := job.root / "model.onnx").ok()
    outcome = compare(
        job.out.path, export, f"--validation_files={job.data}", "--validation_examples=6"
    )
    assert_is(MATCH, outcome, "6 examples")


def test_the_command_exits_with_1_on_a_difference(models, tmp_path):
    second = write.frozen(tmp_path / "b.pb", lambda: {"probabilities": changed_weight()})
    command = Forked("harness.verify", models / "new.onnx", second, f"--output_dir={tmp_path}")
    command.result().fails("DIFFERENT", "probabilities", status=1)


def test_large_outputs_limit_the_examples(models, monkeypatch):
    monkeypatch.setattr(running, "MAX_OUTPUT_BYTES", 300)
    assert_is(MATCH, compare(models / "prod.pb", models / "new.onnx"), "Only 9 of 64")


@pytest.mark.parametrize("name", ["bad.pb", "bad.onnx", "bad.tflite", "bad.txt", "absent.onnx"])
def test_a_file_that_is_no_model_is_named(models, tmp_path, name):
    if name.startswith("bad"):
        (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(InputError, match=name) as error:
        compare(models / "prod.pb", tmp_path / name)
    assert "--checkpoint" not in str(error.value)


@pytest.mark.parametrize(
    "flag",
    [
        "--output_node_names=a=b=c",
        "--output_node_names=probabilities=absent",
        "--output_node_names=probabilities,probabilities",
        "--input_node_names=absent",
        "--input_range=1,0",
        "--input_shapes=?,x",
        "--constants=absent=1",
        "--validation_files=absent.npz",
        "--input_graph=absent.meta",
    ],
)
def test_a_bad_flag_is_named(models, flag):
    with pytest.raises(InputError, match=flag.partition("=")[0]):
        compare(models / "prod.pb", models / "new.onnx", flag)


@pytest.mark.parametrize("name", ["prod.pb", "new.onnx", "new.tflite", "int8.tflite"])
def test_predict_runs_an_export_that_has_no_manifest(models, tmp_path, name):
    with tf.Graph().as_default(), tf.Session() as session:
        expected = session.run(tf.nn.softmax(logits_of(IMAGES)))
    output = tmp_path / "out.jsonl"
    predict_with(models / name, models / "images.npz", f"--output_file={output}").ok()
    found = [next(iter(row.values())) for row in json_lines(output.read_text())]
    np.testing.assert_allclose(found, expected, atol=0.05 if "int8" in name else 1e-5)


@pytest.mark.parametrize("name", ["prod.pb", "new.onnx", "saved/7"])
def test_weights_diff_sends_an_export_to_verify(models, name):
    with pytest.raises(InputError, match=r"harness\.verify") as error:
        inspecting.diff(str(models / "run"), str(models / name), False, 0)
    assert "damaged" not in str(error.value)
