"""Vocabularies, features, embeddings and multi-label classes."""

import json
import random
import re

import numpy as np
import pytest

from harness.models.bert.sentence_pieces import SentencePieces
from harness.models.bert.tokenization import Tokenizer, read_vocabulary
from tests.support.exports import freeze, run_export
from tests.support.jobs import NO_DROPOUT, read_examples
from tests.support.processes import Forked
from tests.support.text_jobs import COLOURS, NEUTRAL, VOCABULARY, write_csv


@pytest.fixture
def corpus(tmp_path):
    rng, stems = random.Random(0), ["walk", "Talk", "jump", "café", "paint", "climb"]
    words = [stem + end for stem in stems for end in ("", "ed", "ing", "er", "s")]
    lines = (" ".join(rng.choices(words, k=8)) + ", now." for _ in range(300))
    (tmp_path / "corpus.txt").write_text("\r\n".join(lines), encoding="utf-16")
    return tmp_path / "corpus.txt"


def learn(corpus, output, *flags):
    return Forked(
        "harness.bert_vocab", f"--input_file={corpus}", f"--output_file={output}", *flags
    ).result()


def test_a_word_piece_vocabulary_spells_new_words_and_repeats(corpus, tmp_path):
    for name in ("a.txt", "b.txt"):
        learn(corpus, tmp_path / name, "--vocab_size=100").ok()
    vocabulary = read_vocabulary(tmp_path / "a.txt")
    assert list(vocabulary.items()) == list(read_vocabulary(tmp_path / "b.txt").items())
    assert list(vocabulary)[:5] == VOCABULARY[:5] and 90 < len(vocabulary) <= 100
    known, new = Tokenizer(vocabulary, True).encode(["CAFÉ", "nowing"])
    assert known == [vocabulary["cafe"]] and new == [vocabulary["now"], vocabulary["##ing"]]
    learn(corpus, tmp_path / "c.txt", "--nodo_lower_case").ok().says("gives only")
    assert {"Talk", "café"} <= read_vocabulary(tmp_path / "c.txt").keys()
    learn(corpus, corpus).fails("--output_file", str(corpus), "is an input")
    corpus.write_text(" \n")
    learn(corpus, tmp_path / "d.txt").fails("--input_file", str(corpus), "no text")


def test_a_sentence_piece_model_has_alberts_tokens(corpus, tmp_path):
    learn(corpus, tmp_path / "spiece.model", "--vocab_size=50").ok()
    pieces = SentencePieces((tmp_path / "spiece.model").read_bytes(), True, "")
    assert list(pieces.vocabulary)[:5] == ["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]"]
    assert 1 not in pieces.encode(["Walking, now."])[0]
    learn(corpus, tmp_path / "small.model", "--vocab_size=32").fails("cannot learn", "--vocab_size")


def test_a_vocabulary_on_the_hub_brings_its_case(tmp_path):
    model = tmp_path / "hub/models--someone--cased"
    (model / "refs").mkdir(parents=True)
    (model / "refs/main").write_text("0" * 40)
    (snapshot := model / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "vocab.txt").write_text("\n".join([*VOCABULARY, "Film"]))
    (snapshot / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (tmp_path / "text.txt").write_text("Film Film Film\nFilm Film Film\n")
    flags = ("--input_file=text.txt", "--output_file=records", "--dupe_factor=1")
    options = {
        "cwd": tmp_path,
        "env": {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
    }
    Forked("harness.bert_data", *flags, "--vocab_file=hf://someone/cased", **options).result().ok()
    assert len(VOCABULARY) in read_examples(tmp_path / "records")[0]["input_ids"]
    missing = Forked("harness.bert_data", *flags, "--vocab_file=hf://someone/other", **options)
    missing.result().fails("--vocab_file: cannot fetch vocab.txt", status=1)


def test_features_and_embeddings_are_those_of_the_frozen_encoder(trained, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / "lines.txt").write_text("\ufeffThe film ||| goodish\r\n\r\n" + "red " * 40)
    vocabulary = f"--vocab_file={tmp_path / 'vocab.txt'}"

    def features(name, *flags):
        places = (f"--input_file={tmp_path / 'lines.txt'}", f"--output_file={tmp_path / name}")
        flags = (f"--init_checkpoint={trained.out}", vocabulary, *places, *flags)
        return Forked("harness.bert_features", *flags).result()

    features("out.jsonl", "--layers=-1,0", "--batch_size=2").ok().says("are truncated: line 3.")
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    tokens = [[x["token"] for x in line["features"]] for line in lines]
    assert [line["linex_index"] for line in lines] == [0, 1, 2]
    assert [line.get("truncated_tokens") for line in lines] == [None, None, 26]
    assert tokens[:2] == [
        ["[CLS]", "the", "film", "[SEP]", "good", "##ish", "[SEP]"],
        ["[CLS]", "[SEP]"],
    ]
    ids = np.int32([[*map(VOCABULARY.index, tokens[0]), *[0] * 9]])
    segments = np.int32([[0] * 4 + [1] * 3 + [0] * 9])
    inputs = {"input_ids": ids, "input_mask": np.sign(ids), "segment_ids": segments}
    freeze(trained.out, tmp_path / "encoder.pb").ok()
    rows = run_export(tmp_path / "encoder.pb", inputs)["sequence_output"][0, :7]
    last, first = ([x["layers"][n]["values"] for x in lines[0]["features"]] for n in (0, 1))
    np.testing.assert_allclose(last, rows, atol=1e-5)
    assert np.abs(first - rows).max() > 0.1

    unit = rows.mean(0) / np.linalg.norm(rows.mean(0))
    for flags, expected in (
        (["--pooling=cls"], rows[0]),
        (["--pooling=mean", "--normalize_embeddings"], unit),
    ):
        features("out.npy", *flags).ok()
        np.testing.assert_allclose(np.load(tmp_path / "out.npy")[0], expected, atol=1e-5)
        freeze(trained.out, tmp_path / "embed.pb", *flags).ok()
        found = run_export(tmp_path / "embed.pb", inputs)["embedding"][0]
        np.testing.assert_allclose(found, expected, atol=1e-5)
    features("out.jsonl", "--layers=2").fails("--layers=2", "-2 to 1")


def colourful(count, seed):
    rng = random.Random(seed)
    sets = [rng.sample(COLOURS, rng.randint(0, 3)) for _ in range(count)]
    return [(" ".join([*rng.choices(NEUTRAL, k=2), *x]), x) for x in sets]


def test_multi_label_classes_are_learnt_apart_and_exported(classifier, tmp_path):
    forms = (",".join, " | ".join, "; ".join, json.dumps, str)
    rows = [(text, forms[n % 5](x)) for n, (text, x) in enumerate(colourful(200, 0))]
    write_csv(tmp_path / "train.csv", rows)
    held_out = colourful(21, 1)
    (path := tmp_path / "held.jsonl").write_text(
        "".join(json.dumps({"text": text, "label": x}) + "\n" for text, x in held_out)
    )
    files = (f"--eval_file={path}", f"--predict_file={path}", "--do_eval", "--do_predict")
    classifier.configure(hidden_size=32, initializer_range=0.1, **NO_DROPOUT)
    classifier.run(*files, "--multi_label", "--num_train_epochs=20", "--learning_rate=1e-3")
    assert classifier.out.json()["config"]["labels"] == sorted(COLOURS)
    assert classifier.out.results()["eval_f1"] == classifier.out.results()["eval_accuracy"] == 1
    written = (classifier.out / "submit_results.tsv").read_text().splitlines()[1:]
    assert [x.split("\t")[1] for x in written] == [",".join(sorted(x)) for _, x in held_out]
    classifier.attempt(*files, "--nomulti_label").fails("--multi_label", "differs")
    freeze(classifier.out, tmp_path / "model.pb").ok()
    result = Forked("harness.predict", f"--model={tmp_path / 'model.pb'}", "a film red blue", path)
    output = result.result().ok().says("accuracy 1.0000").output
    assert re.search(r"a film red blue\tblue [\d.]+, red [\d.]+\n", output)


def test_a_list_of_labels_is_one_class_only_on_request(classifier, tmp_path):
    write_csv(tmp_path / "train.csv", [("a", "sport"), ("the", "sport,politics")] * 8)
    classifier.attempt().fails("train.csv", "'sport,politics'", "several", "--multi_label")
    classifier.run("--num_train_steps=1", "--nomulti_label").says("The 2 classes")
