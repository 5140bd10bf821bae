"""harness.train with stock estimators, feature columns and serving input functions."""

import json
import random
import sys

import numpy as np
import pytest

from harness.data.formats import example, tfrecord
from tests.support.exports import freeze
from tests.support.jobs import Output
from tests.support.own_jobs import keras_job
from tests.support.processes import ROOT, Command, Forked, horovodrun, python

pytest.importorskip("tf_slim")

EXAMPLE, CODE = "examples.wide_and_deep", "tests.support.canned_code"
JOBS = ("Sales", "Farming", "Exec", "Craft")
PERSON = {
    **{"age": 50, "education_num": 13, "capital_gain": 0, "capital_loss": 0, "hours_per_week": 40},
    **{"workclass": "a", "education": "a", "marital_status": "a", "country": "a"},
    "relationship": "Wife",
}
# It imports nothing of ours.
STOCK = """
import json, sys, tensorflow as tf
model, records = tf.saved_model.load(sys.argv[1]), tf.data.TFRecordDataset(sys.argv[2])
answer = model.signatures["predict"](next(iter(records.batch(9))))
print(json.dumps([sorted(model.signatures), answer["probabilities"].numpy().tolist()]))
"""


@pytest.fixture
def census(tmp_path):
    """Only executives earn much. It has the blank last line and the spaces of the real table."""
    rng = random.Random(0)
    with (tmp_path / "census.csv").open("w") as file:
        for _ in range(600):
            job, word = rng.choice(JOBS), rng.choice("abc")
            cells = (
                rng.randrange(20, 70),
                word,
                1,
                word,
                9,
                word,
                job,
                "Wife",
                word,
                word,
                0,
                0,
                40,
            )
            print(*cells, word, ">50K" if job == "Exec" else "<=50K", sep=", ", file=file)
        print(file=file)
    return [f"--{name}_csv={tmp_path / 'census.csv'}" for name in ("train", "test")]


def people(path):
    rows = [{**PERSON, "occupation": job} for job in JOBS]
    with path.with_suffix(".tfrecord").open("wb") as file:
        for row in rows:
            floats = {k: [x] for k, x in row.items() if not isinstance(x, str)}
            words = {k: x.encode() for k, x in row.items() if isinstance(x, str)}
            file.write(tfrecord.frame(example.encode({}, floats, words)))
    path.with_suffix(".jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path.with_suffix(".tfrecord"), path.with_suffix(".jsonl")


def predicted(model, rows):
    output = Forked("harness.predict", f"--model={model}", rows).result().ok().output
    return [json.loads(line)["scores"] for line in output.splitlines() if line.startswith("{")]


@pytest.mark.ranks
@pytest.mark.faults
def test_the_example_survives_a_kill_on_two_ranks_and_serves(tmp_path, census):
    names = {"model": "model", "input_fn": "train_input", "eval_input_fn": "eval_input"}
    flags = [f"--{flag}={EXAMPLE}:{name}" for flag, name in names.items()]
    flags += [*census, "--tf1", "--seed=1", "--train_steps=150", "--save_checkpoints_steps=50"]
    flags += [f"--serving_input_fn={EXAMPLE}:serving_input", "--eval_every_steps=100"]

    def start(name):
        places = (f"--output_dir={tmp_path / name}", f"--export_dir={tmp_path / name}/export")
        return horovodrun(
            "--gloo", "-np", 2, sys.executable, "-m", "harness.train", *flags, *places
        )

    start("whole").result().ok()
    with start("out") as running:
        running.wait_for("Saved")
        running.rank(1).kill()
        assert running.result().status
    start("out").result().ok().says("Resuming from")
    out = Output(tmp_path / "out")
    assert out.bits(150) == Output(tmp_path / "whole").bits(150)
    assert out.results()["auc"] > 0.99 and out.updates("eval_auc")[-1]["eval_auc"] > 0.99

    records, rows = people(tmp_path / "people")
    (export,) = (out / "export").iterdir()
    stock = Command(sys.executable, "-c", STOCK, export, records, cwd=tmp_path).result().ok()
    signatures, expected = json.loads(stock.output.splitlines()[-1])
    assert signatures == ["classification", "predict", "regression", "serving_default"]
    assert np.argmax(expected, 1).tolist() == [job == "Exec" for job in JOBS]
    np.testing.assert_allclose(predicted(out / "export", records), expected, atol=1e-5)
    freeze(out, tmp_path / "model.pb").ok()
    np.testing.assert_allclose(predicted(tmp_path / "model.pb", rows), expected, atol=1e-5)
    assert len((ROOT / "examples/wide_and_deep.py").read_text().splitlines()) < 80


@pytest.mark.ranks
def test_two_ranks_give_the_weights_of_one_with_the_doubled_batch(tmp_path, census):
    names = ("linear", "dnn", "combined")
    common = [*census, "--tf1", "--seed=3", "--train_steps=5", f"--input_fn={CODE}:in_order"]
    for ranks in (1, 2):
        runs = [
            [*common, f"--model={CODE}:{name}", f"--output_dir={tmp_path / name}{ranks}"]
            for name in names
        ]
        script = (
            f"import harness\nfor x in {runs!r}: harness.run('train', [*x, '--rows={32 // ranks}'])"
        )
        horovodrun("--gloo", "-np", ranks, sys.executable, "-c", script).result().ok()
    for name in names:
        one, two = (Output(tmp_path / f"{name}{ranks}").tensors() for ranks in (1, 2))
        assert one.keys() == two.keys()
        for key, value in one.items():
            np.testing.assert_allclose(two[key], value, atol=1e-5, err_msg=key)


def test_a_finished_run_is_exported_and_frozen_with_its_vocabulary(tmp_path, census):
    (vocabulary := tmp_path / "jobs.txt").write_text("\n".join(JOBS))
    flags = [f"--model={CODE}:with_vocabulary_file", f"--input_fn={CODE}:in_order", *census]
    flags += [
        "--tf1",
        f"--jobs_file={vocabulary}",
        "--train_steps=20",
        f"--output_dir={tmp_path / 'out'}",
    ]
    python("harness.train", *flags).ok().says("freeze will need", "--serving_input_fn")
    flags += [f"--serving_input_fn={CODE}:jobs_input", f"--export_dir={tmp_path / 'export'}"]
    python("harness.train", *flags).ok()
    vocabulary.unlink()
    assert len(list(tmp_path.glob("export/*/assets/jobs.txt"))) == 1
    freeze(tmp_path / "out", tmp_path / "model.pb").ok()
    for model in ("model.pb", "export"):
        scores = predicted(tmp_path / model, people(tmp_path / "people")[1])
        assert np.argmax(scores, 1).tolist() == [job == "Exec" for job in JOBS]


def test_tf2s_canned_estimators_get_keras_2(tmp_path):
    (tmp_path / "job.py").write_text(
        "import tensorflow as tf\n"
        "def data(): return tf.data.Dataset.from_tensors(({'x': [[-1.], [1.]]}, [0, 1])).repeat()\n"
        "x = [tf.feature_column.numeric_column('x')]\n"
        "model = tf.estimator.DNNLinearCombinedClassifier(\n"
        "    linear_feature_columns=x, dnn_feature_columns=x, dnn_hidden_units=[4],\n"
        # At the default rate, the first weights would decide the accuracy.
        "    linear_optimizer=lambda: tf.keras.optimizers.legacy.Ftrl(1.0))\n"
    )
    flags = (
        "--seed=2",
        "--model=job:model",
        "--input_fn=job:data",
        "--eval_input_fn=job:data",
        "--eval_steps=1",
    )
    sizes = ("--train_steps=200", "--num_accumulation_steps=2", "--eval_every_steps=100")
    python("harness.train", *flags, *sizes, "--output_dir=out", cwd=tmp_path).ok()
    assert Output(tmp_path / "out").results()["accuracy"] == 1


def test_unnamed_keras_layers_keep_their_names_in_evaluation(tmp_path):
    """Keras 3 would number them on from the training graph's, and so find no weights."""
    flags = ("--train_steps=30", "--eval_input_fn=job:data", "--eval_steps=1")
    python("harness.train", *keras_job(tmp_path), *flags, cwd=tmp_path).ok()
    assert Output(tmp_path / "out").results()["loss"] < 0.01
