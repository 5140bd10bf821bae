"""`python -m harness.bert_tag`, and its exports."""

import json
import random
import re
import shlex

import numpy as np
import pytest

from harness.models.bert.tag.entities import Counts
from tests.support.exports import freeze
from tests.support.jobs import read_examples
from tests.support.processes import ROOT, Forked
from tests.support.text_jobs import TaggerJob, tagged, write_conll

RAW = "The  film was very Red... a film, a film, a film, a film, the film was GREENISH."


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    job = TaggerJob(tmp_path_factory.mktemp("tagger"))
    job.run("--do_eval", "--do_predict").says("are tagged in windows")
    return job


@pytest.fixture
def trained(_trained, tmp_path):
    return _trained.copy_to(tmp_path)


def entities_in(model, text, tmp_path):
    flags = (f"--model={model}", f"--output_file={tmp_path / 'found.jsonl'}")
    Forked("harness.predict", *flags, text).result().ok()
    found = json.loads((tmp_path / "found.jsonl").read_text())["entities"]
    assert all(text[x["start"] : x["end"]] == x["text"] for x in found)
    return [(x["text"], x["label"]) for x in found]


def columns(path):
    blocks = path.read_text().strip().split("\n\n")
    return [list(map(list, zip(*map(str.split, x.splitlines()), strict=True))) for x in blocks]


def test_it_learns_and_scores_every_word_of_long_sentences(trained):
    found = columns(trained.out / "eval_labels.txt")
    assert [(words, true) for words, true, _ in found] == trained.held_out
    scores = Counts.of((true, predicted) for _, true, predicted in found).scores()
    assert {x: trained.out.results()[x] for x in scores} == pytest.approx(scores)
    assert scores["f1"] > 0.95
    assert columns(trained.out / "test_labels.txt") == found
    assert "HUE: precision" in (trained.out / "test_results_conlleval.txt").read_text()


@pytest.mark.ranks
def test_two_ranks_evaluate_alike(trained):
    alone = trained.out.results()
    trained.attempt_ranks(2, "--nodo_train", "--do_eval", "--eval_batch_size=8").ok()
    assert trained.out.results() == pytest.approx(alone, abs=1e-5)


def test_its_export_gives_spans_also_after_a_trip_to_hugging_face(trained, tmp_path):
    Forked(
        "harness.weights", "export", trained.out, f"--output_dir={tmp_path / 'hf'}"
    ).result().ok()
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert config["architectures"] == ["BertForTokenClassification"]
    freeze(tmp_path / "hf", tmp_path / "tags.pb", "--quantize").ok()
    assert entities_in(tmp_path / "tags.pb", RAW, tmp_path) == [
        ("very Red", "HUE"),
        ("GREENISH", "HUE"),
    ]


@pytest.mark.parametrize(("kind", "is_kept"), [("HUE", True), ("TINT", False)])
def test_a_head_is_kept_only_for_its_own_tags(trained, kind, is_kept):
    (trained.root / "train.conll").write_text(f"very B-{kind}\nred I-{kind}\n. O\n")
    flags = (f"--init_checkpoint={trained.out}", "--num_train_steps=1", "--learning_rate=0")
    trained.run(*flags, out="next")
    old, new = (trained.output(x).tensors()["cls/tags/output_weights"] for x in ("out", "next"))
    assert np.array_equal(old, new) == is_kept


def test_nvidias_command_line_labels_every_position(tmp_path):
    job = TaggerJob(tmp_path)
    for name in ("train", "devel", "test"):
        (tmp_path / f"{name}.tsv").write_text("the\tO\ngreenish\tB\nRed\tI\n\n" * 8)
    flags = [x for x in job.common("out", 1) if "learning_rate" not in x]
    flags += ["--do_prepare=true", "--do_eval=true", "--do_predict=true", "--task_name=BC5CDR"]
    flags += [f"--data_dir={tmp_path}", "--noamp", "--use_xla", "--predict_batch_size=2"]
    result = Forked("harness.bert_tag", *flags).result().ok()
    result.says("INFO:tensorflow:Throughput Average (sentences/sec) =", "FB1")
    first = read_examples(job.out / "train.tf_record")[0]
    assert first["label_ids"] == [5, 3, 1, 4, 2, 6, *[0] * 10]
    assert first["input_ids"][4] == 1  # It keeps the case, so "Red" is unknown.
    manifest = job.out.json()
    assert job.out.steps() == [20] and manifest["settings"]["effective_learning_rate"] == 5e-6
    assert job.out.tensors()["output_weights"].shape == (7, 16)


def test_the_docs_lead_from_two_files_to_an_int8_tagger(tmp_path):
    page = (ROOT / "docs/models/tagging.md").read_text().partition("## From nothing")[2]
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", "").splitlines()
    rng, sentences = random.Random(0), []
    for _ in range(400):
        name, city = rng.choice(["Ada", "Bo", "Eve"]), rng.choice([["Oslo"], ["New", "York"]])
        words = [name, rng.choice(["moved", "flew"]), "to", *city, "."]
        sentences.append((words, ["B-PER", "O", "O", *["B-LOC", "I-LOC"][: len(city)], "O"]))
    write_conll(tmp_path / "tagged.conll", sentences + tagged(40, 0))
    (tmp_path / "corpus.txt").write_text(
        "".join(" ".join(x) + "\n" * (1 + (n % 9 == 0)) for n, (x, _) in enumerate(sentences))
    )
    (tmp_path / "flags").symlink_to(ROOT / "flags")
    for command in commands:
        shorter = command.replace("--num_train_steps=300", "--num_train_steps=20")
        result = Forked(*shlex.split(shorter)[2:], cwd=tmp_path).result().ok()
    result.says("Ada (PER 0:3", "New York (LOC 13:21")
