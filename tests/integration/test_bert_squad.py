"""`python -m harness.bert_squad`."""

import json

import numpy as np
import pytest

from tests.support import reference
from tests.support.exports import freeze, json_lines, predict_with
from tests.support.jobs import NO_DROPOUT, only_weights, read_examples
from tests.support.processes import Forked
from tests.support.text_jobs import squad_file


@pytest.mark.parametrize(
    ("line", "export"),
    [
        ("--eval_every_steps=100 --keep_best=f1", "--format=tflite --quantize"),
        ("--version_2_with_negative --skip_padding", "--format=onnx"),
    ],
)
def test_it_learns_and_its_export_gives_the_same_answers(squad, line, export):
    squad.write(unanswerable="version_2" in line)
    squad.run(*line.split(), "--triton_model_name=x", "--eval_script=x.py").says("--format=onnx")
    results, answers = squad.out.results(), squad.out.json("predictions.json")
    assert results["f1"] == results["exact_match"] > 90
    assert list(squad.out.summary())[-2:] == ["f1", "exact_match"]
    assert set(answers.values()) == {"Red", "Green", "Blue", *[""] * ("version_2" in line)}
    again = (
        f"--predict_file={squad.root / 'dev.json'}",
        f"--output_dir={squad.out}",
        "--do_predict",
    )
    Forked("harness.bert_squad", *again).result().ok()
    assert squad.out.json("predictions.json") == answers
    model = squad.root / "model"
    freeze(squad.out / "best" if "best" in line else squad.out, model, *export.split()).ok()
    operands = (squad.root / "dev.json", "Which?", "--pair=so it was a very, very (GREEN) film")
    result = Forked("harness.predict", f"--model={model}", *operands).result().ok()
    result.says(f"F1 {results['f1']:.2f}", "Which?\tGREEN\t")
    predict_with(model, *operands[1:], "--output_file", squad.root / "out.jsonl").ok()
    assert json_lines((squad.root / "out.jsonl").read_text())[0]["answer"] == "GREEN"


@pytest.mark.parametrize("skips", [False, True])
def test_the_loss_includes_padding_unless_told_otherwise(squad, skips):
    squad.configure(**NO_DROPOUT)
    (squad.root / "train.json").write_text(json.dumps(squad_file(3, seed=2)))
    batch = ("--max_query_length=1", "--doc_stride=99", "--nodo_predict", f"--skip_padding={skips}")
    squad.run(*batch, "--num_train_steps=1", "--learning_rate=0", "--run_steps=0")
    features = reference.as_batch(read_examples(squad.out / "train.tf_record"))
    count = len(features["input_ids"])
    squad.run(*batch, "--num_train_steps=1", "--learning_rate=0", f"--train_batch_size={count}")
    weights = only_weights(squad.out.tensors())
    hidden = reference.encode(reference.single(weights), features)[0]
    logits = hidden @ weights["cls/squad/output_weights"].T + weights["cls/squad/output_bias"]
    assert not features["input_mask"].all()
    shares = np.exp(logits) * (features["input_mask"][:, :, None] if skips else 1)
    shares /= shares.sum(1, keepdims=True)
    ends = [features[f"{end}_positions"][:, 0] for end in ("start", "end")]
    expected = -np.log([shares[range(count), at, n] for n, at in enumerate(ends)]).mean()
    assert squad.out.column("total_loss") == [pytest.approx(expected, abs=1e-5)]


def test_triton_alone_points_to_onnx(squad):
    squad.attempt("--nodo_train", "--nodo_predict", "--export_triton").fails(
        "--export_triton", "--format=onnx"
    )
