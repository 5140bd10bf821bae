"""Fine-tuning, against the outputs of Google's programs on TensorFlow 1.15."""

import json

import numpy as np
import pytest

from tests.support.jobs import Output, read_examples
from tests.support.processes import Forked


def run(program, case, tmp_path, *extra):
    flags = ("--flagfile=flagfile.txt", f"--output_dir={tmp_path}", *extra)
    Forked(f"harness.{program}", *flags, cwd=case).result().ok()
    return Output(tmp_path), json.loads((case / "expected.json").read_text())


def test_classifier(golden, tmp_path):
    case = golden / "classifier"
    out, expected = run("bert_classify", case, tmp_path)
    tolerance = expected["tolerance"]
    assert list(out.results()) == list(expected["eval_results"])
    assert out.results() == pytest.approx(expected["eval_results"], abs=tolerance["eval_results"])
    np.testing.assert_allclose(
        np.loadtxt(out / "test_results.tsv", delimiter="\t"),
        expected["test_probabilities"],
        rtol=0,
        atol=tolerance["test_probabilities"],
    )
    for name in ("eval.tf_record", "predict.tf_record"):
        assert read_examples(out / name) == read_examples(case / name)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_squad(golden, tmp_path, version):
    case = golden / "squad" / version
    out, expected = run("bert_squad", case, tmp_path)
    bound = min(expected["tolerance"].values())
    assert read_examples(out / "eval.tf_record") == read_examples(case / "eval.tf_record")
    assert (out / "predictions.json").read_text() == (case / "predictions.json").read_text()
    ours, theirs = (Output(place).json("nbest_predictions.json") for place in (tmp_path, case))
    assert list(ours) == list(theirs)
    for key, candidates in theirs.items():
        assert ours[key] == [pytest.approx(candidate, abs=bound) for candidate in candidates]
    assert (out / "null_odds.json").exists() == (version == "v2")
    if version == "v2":
        odds = Output(case).json("null_odds.json")
        assert out.json("null_odds.json") == pytest.approx(odds, abs=bound)


def test_squads_training_features(golden, tmp_path):
    case = golden / "squad/v2"
    flags = ("--do_train", "--train_file=questions.json", "--nodo_predict", "--num_train_steps=1")
    out, _ = run("bert_squad", case, tmp_path, *flags)
    assert read_examples(out / "train.tf_record") == read_examples(case / "train.tf_record")
    names = out.tensors().keys()
    assert "bert/pooler/dense/bias" in names and "bert/pooler/dense/bias/adam_m" not in names
