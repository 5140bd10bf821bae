"""`python -m harness.weights` on BERT, and hub models as --init_checkpoint."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness.weights import inspecting
from tests.support import reference
from tests.support.exports import freeze, run_export
from tests.support.jobs import make_examples, only_weights, write_checkpoint
from tests.support.processes import Forked
from tests.support.text_jobs import VOCABULARY


def weights(*arguments):
    return Forked("harness.weights", *arguments).result()


def edit(folder, tensors=None, **config):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **config}))
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def test_a_classifier_goes_out_and_comes_back_unchanged(trained_classifier):
    job, folder = trained_classifier, trained_classifier.root / "hub"
    weights("export", job.out, f"--output_dir={folder}").ok()
    weights("export", job.out, f"--output_dir={folder}").fails(
        "--output_dir", str(folder), "not empty"
    )
    theirs, ours = load_file(folder / "model.safetensors"), job.out.tensors()
    for name, value in {
        "bert.encoder.layer.1.attention.self.key.weight": ours[
            "bert/encoder/layer_1/attention/self/key/kernel"
        ].T,
        "bert.embeddings.position_embeddings.weight": ours["bert/embeddings/position_embeddings"],
        "bert.embeddings.LayerNorm.weight": ours["bert/embeddings/LayerNorm/gamma"],
        "classifier.weight": ours["output_weights"],
    }.items():
        np.testing.assert_array_equal(theirs[name], value)
    config = json.loads((folder / "config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]
    assert (config["hidden_act"], config["id2label"]) == ("gelu_new", {"0": "blame", "1": "praise"})
    assert (folder / "vocab.txt").read_text().split() == VOCABULARY
    flags = (f"--model_name={folder}", f"--eval_file={job.root / 'held out.csv'}", "--do_eval")
    flags += (f"--output_dir={job.root / 'back'}", "--max_seq_length=16")
    Forked("harness.bert_classify", *flags).result().ok().says("41 loaded, 0 new, 0 unused")
    assert job.output("back").results() == {**job.out.results(), "global_step": 0}
    weights("diff", job.out, folder).ok().says("the largest difference is 0.")


def test_their_gelu_is_the_exact_one(trained, monkeypatch):
    folder, model = trained.root / "hub", trained.root / "model.pb"
    weights("export", trained.out, f"--output_dir={folder}").ok().says("no tokenizer")
    old_names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

    def as_first_published(tensors):
        for new, old in old_names.items():
            tensors = {name.replace(new, old): value for name, value in tensors.items()}
        return tensors

    edit(folder, as_first_published, hidden_act="gelu")
    vocabulary = {
        "type": "WordPiece",
        "vocab": {x: n for n, x in reversed(list(enumerate(VOCABULARY)))},
    }
    (folder / "tokenizer.json").write_text(json.dumps({"model": vocabulary}))
    freeze(folder, model).ok()
    assert (trained.root / "model.pb.vocab.txt").read_text().split() == VOCABULARY
    batch = reference.as_batch(make_examples(3))
    inputs = {name: batch[name] for name in ("input_ids", "input_mask", "segment_ids")}
    found = run_export(model, inputs)["masked_lm_logits"]

    def gap():
        expected = reference.forward(reference.single(only_weights(trained.out.tensors())), batch)
        return np.abs(found - expected["masked_lm_logits"][0]).max()

    assert gap() > 1e-4
    monkeypatch.setattr(
        reference, "_gelu", lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))
    )
    assert gap() < 1e-5


def test_bare_encoders_answering_heads_and_strangers(trained):
    folder = trained.root / "hub"
    weights("export", trained.out, f"--output_dir={folder}").ok()

    def imported(name):
        return weights("import", folder, f"--output_dir={trained.root / name}")

    edit(folder, lambda found: {k[5:]: x for k, x in found.items() if k.startswith("bert.")})
    imported("bare").ok()
    assert trained.output("bare").json()["serving"]["heads"] is False
    head = {"qa_outputs.weight": np.ones((2, 8), "f"), "qa_outputs.bias": np.ones(2, "f")}
    edit(folder, lambda found: {k: x for k, x in found.items() if "pooler" not in k} | head)
    imported("answering").ok()
    weights("export", trained.root / "answering", f"--output_dir={trained.root / 'again'}").ok()
    again = load_file(trained.root / "again/model.safetensors")
    assert {name.removeprefix("bert.") for name in again} == load_file(
        folder / "model.safetensors"
    ).keys()
    edit(folder, num_hidden_layers=3)
    imported("deeper").fails(str(folder), "no bert.encoder.layer.2")
    edit(folder, position_embedding_type="relative_key")
    imported("relative").fails("config.json", "relative positions")


def test_strip_show_and_diff(trained_classifier):
    job, stripped = trained_classifier, trained_classifier.output("stripped")
    weights("strip", job.out, f"--output_dir={stripped}").ok().says(
        "41 weights", "82 optimizer slots"
    )
    assert len(stripped.bits()) < len(job.out.bits()) / 2.9
    assert (stripped / "assets/vocab.txt").exists() and stripped.json()["model"] == "bert.classify"
    weights("show", stripped).ok().says("bert.classify, step 100; 41 weights", "[2, 16]")
    weights("diff", job.out, stripped).ok()
    weights("diff", job.out, stripped, "--all").fails("adam_m: only in", status=1)
    tensors = stripped.tensors()
    tensors["output_bias"] += 0.25
    write_checkpoint(job.root / "moved", tensors)
    weights("diff", job.out, job.root / "moved").fails(
        "output_bias: differs by up to 0.25", status=1
    )
    weights("diff", job.out, job.root / "moved", "--tolerance=0.3").ok()


def test_an_infinite_weight_hides_no_difference():
    first, second = np.array([-np.inf, 1]), np.array([-np.inf, 3])
    assert inspecting._largest_gap(first, second) == 2


@pytest.mark.parametrize("words", [["show"], ["diff", "a"], ["melt", "a"]])
def test_usage(words):
    weights(*words).fails(" ".join(words), "usage")
