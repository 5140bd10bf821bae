"""`python -m harness.bert_classify`."""

import json
import re

import numpy as np
import pytest

from harness import app
from harness.models.bert import fine_tuning
from harness.models.bert.classify.flags import define_flags
from harness.models.bert.classify.spec import MODEL
from tests.support.exports import freeze, json_lines, manifest_of, predict_with
from tests.support.jobs import read_examples, write_examples
from tests.support.processes import Forked
from tests.support.text_jobs import VOCABULARY, refused, write_csv
from tests.support.trackers import tracker_environment


def plan(job, *extra, ranks=1):
    flags = app.parse(define_flags, job.flags(*extra))
    return MODEL.plan(flags, ranks), flags


def scores(out):
    return np.loadtxt(out / "test_results.tsv", delimiter="\t")


def test_it_learns_a_users_own_classes(trained_classifier):
    job, out = trained_classifier, trained_classifier.out
    assert out.steps() == [50, 100] and out.json()["config"]["labels"] == ["blame", "praise"]
    assert [out.results()[key] for key in ("eval_accuracy", "eval_f1", "MCC")] == [1, 1, 1]
    lines = (out / "submit_results.tsv").read_text().splitlines()
    assert lines == ["index\tprediction", *(f"{n}\t{x[1]}" for n, x in enumerate(job.held_out))]
    assert scores(out).sum(1) == pytest.approx(np.ones(21), abs=1e-6)


def test_a_run_supplies_its_config_vocabulary_and_labels(trained_classifier):
    job = trained_classifier
    (job.root / "new.jsonl").write_text("".join(f'{{"text": "{x}"}}\n' for x, _ in job.held_out))
    flags = (f"--init_checkpoint={job.out}", f"--output_dir={job.root / 'new'}", "--do_predict")
    flags += (f"--predict_file={job.root / 'new.jsonl'}",)
    Forked("harness.bert_classify", *flags).result().ok()
    assert scores(job.output("new")) == pytest.approx(scores(job.out), abs=1e-6)
    job.vocabulary.write_text("\n".join(reversed(VOCABULARY)))
    job.attempt().fails("config has changed", "vocabulary")


def test_an_inherited_head_keeps_the_order_of_its_classes(trained_classifier):
    job = trained_classifier
    for path in job.out.path.glob("m*.json"):
        path.write_text(
            path.read_text()
            .replace("blame", "x")
            .replace("praise", "blame")
            .replace('"x"', '"Praise"')
        )
    flags = (f"--init_checkpoint={job.out}", f"--output_dir={job.root / 'new'}")
    assert plan(job, *flags)[0].config["labels"] == ["praise", "blame"]
    with refused("order praise,blame", "--labels"):
        plan(job, *flags, "--labels=blame,praise")


def test_regression(classifier):
    for name, rows in (("train", classifier.train), ("held out", classifier.held_out)):
        rows = [(len(text), text, {"praise": 2.5, "blame": -1}[label]) for text, label in rows]
        write_csv(classifier.root / f"{name}.csv", rows, ("size", "Review", "stars"))
    flags = ("--text_columns=review", "--label_column=stars", "--do_eval", "--do_predict")
    classifier.attempt(*flags).fails("2.5", "--regression")
    classifier.run(*flags, "--regression", f"--export_dir={classifier.root / 'served'}")
    targets, found = np.array([row[2] for row in rows]), scores(classifier.out)
    results = classifier.out.results()
    assert results["pearson"] == pytest.approx(np.corrcoef(found, targets)[0, 1], abs=1e-5)
    assert results["MSE"] == pytest.approx(np.square(found - targets).mean(), rel=1e-4)
    assert results["pearson"] > 0.9 and list(classifier.root.glob("served/*/saved_model.pb"))


def test_ready_made_records_with_and_without_filler(trained_classifier):
    job, before = trained_classifier, trained_classifier.out.results()
    examples = read_examples(job.out / "eval.tf_record")
    filler = {**examples[0], "label_ids": [1 - examples[0]["label_ids"][0]], "is_real_example": [0]}
    for features in examples[::2]:
        del features["is_real_example"]
    write_examples(job.root / "made", [*examples, filler, filler, filler])
    files = (f"--{role}_file={job.root / 'made'}" for role in ("eval", "predict"))
    job.run("--nodo_train", "--do_eval", "--do_predict", *files)
    assert job.out.results()["eval_loss"] == pytest.approx(before["eval_loss"], rel=1e-4)
    assert job.out.results()["eval_accuracy"] == 1 and len(scores(job.out)) == 21


def test_features_are_made_again_only_when_their_inputs_change(classifier):
    def made(*extra):
        return plan(classifier, *extra)[0].train.data.value

    first = made()
    written = (classifier.out / "train.tf_record").stat().st_mtime_ns
    assert made("--learning_rate=1") == first
    assert (classifier.out / "train.tf_record").stat().st_mtime_ns == written
    others = [made("--max_seq_length=9"), made("--nodo_lower_case"), made("--labels=praise,blame")]
    write_csv(classifier.root / "train.csv", classifier.train[::-1])
    others.append(made())
    classifier.vocabulary.write_text("\n".join(reversed(VOCABULARY)))
    assert len({first, *others, made()}) == 6
    assert (classifier.out / "train.tf_record").samefile(made())


@pytest.mark.parametrize(
    ("line", "dialect", "batch", "rate", "optimizer", "steps", "warm_up"),
    [
        ("", "google", 2, 3e-3, "adam", 100, 10),
        ("--amp --dllog_path=x", "google", 2, 3e-3, "adam", 100, 10),
        ("--noamp --use_xla --num_accumulation_steps=2", "nvidia", 8, 12e-3, "lamb", 12, 1),
        (
            "--horovod --optimizer_type=adam --warmup_proportion=0.5",
            "nvidia",
            8,
            12e-3,
            "adam",
            25,
            12,
        ),
        ("--dialect=albert --train_step=7 --warmup_step=3", "albert", 2, 3e-3, "adam", 7, 3),
    ],
)
def test_dialects(classifier, line, dialect, batch, rate, optimizer, steps, warm_up):
    job, flags = plan(classifier, *line.split(), ranks=4)
    assert (job.train.batch_size, flags.num_train_steps) == (batch, steps)
    assert list(job.logged_settings.values()) == [dialect, optimizer, rate, steps, warm_up]


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("--task_name=imdb", ["--task_name", "Task not found: imdb"]),
        ("--task_name=mrpc --labels=a,b", ["--task_name", "conflicts", "--labels"]),
        ("--labels=blame,joy", ["train.csv, line ", "'praise'", "not one of blame, joy"]),
        ("--text_columns=body", ["no header", "'body'"]),
        ("--num_train_epochs=0.01", ["--num_train_epochs=0.01", "0.25 training steps"]),
        ("--max_seq_length=17", ["--max_seq_length=17", "max_position_embeddings"]),
        (
            "--do_lower_case --init_checkpoint=cased_L-12_H-768_A-12/bert_model.ckpt",
            ["--do_lower_case", "is cased"],
        ),
        ("--model_name=a/b --init_checkpoint=c", ["--model_name", "--init_checkpoint", "both"]),
    ],
)
def test_bad_flags(classifier, line, phrases):
    with refused(*phrases):
        plan(classifier, *line.split())


def test_a_checkpoint_that_lacks_layers_is_refused(trained_classifier):
    job = trained_classifier
    job.configure(hidden_size=16, num_hidden_layers=3)
    job.attempt(f"--init_checkpoint={job.out}", out="new").fails("layer_2", "not cover the encoder")


@pytest.mark.ranks
def test_ranks_need_no_shared_disk_and_keep_the_order(trained_classifier):
    job = trained_classifier
    flags = ("--num_train_steps=1", "--do_eval", "--do_predict", "--predict_batch_size=4")
    flags = job.flags(
        *flags, f"--init_checkpoint={job.out}", "--learning_rate=0", out="host {rank}"
    )
    ((first, second),) = job.observe({"flags": flags}, ranks=2)
    assert first["results"] == second["results"] and first["batches"] != second["batches"]
    assert scores(job.output("host 0")) == pytest.approx(scores(job.out), abs=1e-6)


@pytest.mark.parametrize(
    "line",
    [
        "--format=graphdef",
        "--format=saved_model --float16_weights",
        "--format=onnx --quantize --calibration_files={out}/train.tf_record",
        "--format=tflite --quantize",
    ],
)
def test_an_export_answers_raw_text(trained_classifier, line):
    job, model = trained_classifier, trained_classifier.root / "model"
    freeze(job.out, model, *line.format(out=job.out).split()).ok()
    assert [end["name"] for end in manifest_of(model)["outputs"]] == ["logits", "probabilities"]
    job.vocabulary.unlink()
    operands = ("It was BAD.", job.root / "held out.csv")
    result = Forked("harness.predict", f"--model={model}", *operands).result().ok()
    result.says("It was BAD.\tblame 0.9", "accuracy 1.0000 (21 of 21)")
    shares = [float(x) for x in re.findall(r"praise (\S+?)(?:,|$)", result.output, re.MULTILINE)]
    assert shares[1:] == pytest.approx(scores(job.out)[:, 1], abs=0.01)


def test_text_comes_from_standard_input_and_answers_go_to_files(trained_classifier):
    job, model = trained_classifier, trained_classifier.root / "model.pb"
    freeze(job.out, model).ok()
    (text := job.root / "in").write_text("It was BAD.\n\n" + "good " * 20)
    result = predict_with(model, "-", "--output_file", job.root / "new/out.jsonl", stdin=text)
    result.ok().says("were truncated: number 3.")
    row, blank, long = json_lines((job.root / "new/out.jsonl").read_text())
    assert (row["text"], row["top_classes"][0]) == ("It was BAD.", "blame")
    assert blank["text"] == "" and "truncated_tokens" not in row and long["truncated_tokens"] == 6
    predict_with(model, text).fails("is a file, but only .txt")
    flags = ("--stdin_format=csv", "--output_file", job.root / "out.npz")
    predict_with(model, "-", *flags, stdin=job.root / "held out.csv").ok().says("21 of 21")
    found = np.load(job.root / "out.npz")["probabilities"]
    np.testing.assert_allclose(found, scores(job.out), atol=1e-4)


def test_a_resumed_run_keeps_the_features_that_its_data_position_refers_to(classifier, monkeypatch):
    classifier.run("--num_train_steps=1")
    made = list((classifier.out / "features").glob("train-*"))
    monkeypatch.setattr(fine_tuning, "_FEATURES_VERSION", 99)
    plan(classifier)
    assert list((classifier.out / "features").glob("train-*")) == made


def test_a_checkpoint_without_a_manifest_keeps_the_encoders_outputs(trained_classifier):
    job, model = trained_classifier, trained_classifier.root / "model.pb"
    for path in job.out.path.glob("*.json"):
        path.unlink()
    freeze(job.out, model, f"--bert_config_file={job.config}").ok()
    names = [end["name"] for end in manifest_of(model)["outputs"]]
    assert names == ["sequence_output", "pooled_output", "logits", "probabilities"]


def test_weights_and_biases_gets_the_run(classifier):
    from wandb.proto.wandb_internal_pb2 import Record

    environ = tracker_environment(classifier.root)
    for steps in (2, 4):
        classifier.run("--wandb_project=p", f"--num_train_steps={steps}", "--do_eval", env=environ)
    paths = sorted(classifier.out.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(paths) == 2 and paths[0].name == paths[1].name
    records = [Record.FromString(x) for path in paths for x in _entries(path.read_bytes())]

    def values(items):
        return {"".join([x.key, *x.nested_key]): json.loads(x.value_json) for x in items}

    history = [values(record.history.item) for record in records if record.HasField("history")]
    assert [row["global_step"] for row in history] == [1, 2, 3, 4]
    assert [row["total_loss"] for row in history] == classifier.out.column("total_loss")
    summary = values(item for record in records for item in record.summary.update)
    assert summary["eval_loss"] == pytest.approx(classifier.out.results()["eval_loss"])


def _entries(content):
    """The client's file is a LevelDB log: blocks of 32 KiB, of parts with 7-byte headers."""
    at, entry = 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) < 7:
            at += left
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        entry += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield entry
            entry = b""
