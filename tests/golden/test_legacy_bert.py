"""Google's unmodified BERT under `harness.legacy`, against its outputs on TensorFlow 1.15."""

import functools
import json

import numpy as np
import pytest

from tests.support.exports import freeze, run_export
from tests.support.jobs import Output, read_checkpoint, read_examples
from tests.support.old_code import legacy
from tests.support.processes import python

# The first uses tf.contrib.tpu, and the second tf.estimator.tpu.
each_release = pytest.mark.parametrize("release", ["1.0.1", "1.0.4"])


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    @functools.cache
    def install(release):
        target = tmp_path_factory.mktemp("bert")
        python(
            "pip", "install", "--no-deps", f"--target={target}", f"bert-tensorflow=={release}"
        ).ok()
        return target

    return install


@pytest.fixture
def out(tmp_path):
    return Output(tmp_path / "out")


@pytest.fixture
def run(golden, installed, release):
    def run_case(program, case, *flags):
        command = ("-m", f"bert.{program}", "--flagfile=flagfile.txt", *flags)
        legacy(*command, cwd=golden / case, packages=installed(release)).ok()
        return json.loads((golden / case / "expected.json").read_text())

    return run_case


def assert_evaluation(out, expected):
    bound = expected["tolerance"]["eval_results"]
    assert out.results() == pytest.approx(expected["eval_results"], abs=bound)


def frozen_outputs(golden, out, records, length):
    """Freezes the newest checkpoint, and runs it on the records."""
    config = f"--bert_config_file={golden / 'google/bert_config.json'}"
    freeze(out, path := out / "model.pb", config, f"--max_seq_length={length}").ok()
    names = ("input_ids", "input_mask", "segment_ids")
    return run_export(path, {n: np.array([r[n] for r in records], np.int32) for n in names})


@each_release
def test_data_creation(golden, run, tmp_path):
    path = tmp_path / "records"
    # These releases are older than the flag, which this case leaves off.
    flags = (f"--output_file={path}", "--undefok=do_whole_word_mask")
    run("create_pretraining_data", "tokenizer/records", *flags)
    assert read_examples(path) == read_examples(golden / "tokenizer/records/expected.tfrecord")


@each_release
def test_pretraining_evaluation(run, out):
    assert_evaluation(out, run("run_pretraining", "google/eval", f"--output_dir={out}"))


@each_release
def test_pretraining_and_freezing(golden, run, out):
    expected = run("run_pretraining", "google/train", f"--output_dir={out}", "--do_eval")
    ours, theirs = out.tensors(), read_checkpoint(golden / "google/train/final/model.ckpt-10")
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        bound = expected["tolerance"].get(name.rpartition("/")[2], expected["tolerance"]["weights"])
        np.testing.assert_allclose(ours[name], value, rtol=0, atol=bound, err_msg=name)

    # The training data is one record, repeated.
    record = read_examples(golden / "google/data/train/part-0.tfrecord")[0]
    logits = frozen_outputs(golden, out, [record], 64)["next_sentence_logits"][0]
    loss = np.logaddexp.reduce(logits) - logits[record["next_sentence_labels"][0]]
    assert loss == pytest.approx(out.results()["next_sentence_loss"], abs=2e-5)


@each_release
def test_classifier(golden, run, out):
    expected = run("run_classifier", "classifier", f"--output_dir={out}")
    assert_evaluation(out, expected)
    np.testing.assert_allclose(
        np.loadtxt(out / "test_results.tsv"),
        expected["test_probabilities"],
        rtol=0,
        atol=expected["tolerance"]["test_probabilities"],
    )


@each_release
def test_a_trained_classifier_freezes(golden, run, out):
    training = ("--do_train", "--train_batch_size=4", "--learning_rate=1e-3")
    run("run_classifier", "classifier", f"--output_dir={out}", *training)
    assert out.results()["global_step"] > 0
    outputs = frozen_outputs(golden, out, read_examples(out / "predict.tf_record"), 48)
    theirs = np.loadtxt(out / "test_results.tsv")
    np.testing.assert_allclose(outputs["probabilities"], theirs, rtol=0, atol=2e-5)


@each_release
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_squad(golden, run, out, version):
    bound = min(run("run_squad", f"squad/{version}", f"--output_dir={out}")["tolerance"].values())
    case = Output(golden / "squad" / version)
    assert out.json("predictions.json") == case.json("predictions.json")
    assert out.json("nbest_predictions.json") == {
        key: [pytest.approx(candidate, abs=bound) for candidate in candidates]
        for key, candidates in case.json("nbest_predictions.json").items()
    }
    if version == "v2":
        assert out.json("null_odds.json") == pytest.approx(case.json("null_odds.json"), abs=bound)


@each_release
def test_a_trained_squad_model_freezes(golden, run, out):
    training = ("--do_train", "--train_file=questions.json", "--train_batch_size=8")
    run("run_squad", "squad/v2", f"--output_dir={out}", *training)
    assert read_examples(out / "train.tf_record") == read_examples(
        golden / "squad/v2/train.tf_record"
    )
    outputs = frozen_outputs(golden, out, read_examples(out / "eval.tf_record"), 96)
    for candidates in out.json("nbest_predictions.json").values():
        for name in ("start_logit", "end_logit"):
            assert np.abs(outputs[f"{name}s"] - candidates[0][name]).min() < 2e-5
