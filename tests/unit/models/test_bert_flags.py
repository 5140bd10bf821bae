"""Dialects, recipes and the model's config."""

import json

import pytest

from harness import app
from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain.flags import define_flags
from harness.models.bert.pretrain.spec import MODEL
from harness.training import options
from tests.support.processes import ROOT
from tests.support.text_jobs import refused

TINY = f"--bert_config_file={ROOT / 'flags/bert_tiny.json'}"


PRETRAINING_RECIPES = sorted(
    x for x in ROOT.glob("flags/*.flags") if "bert_pretrain" in x.read_text()
)


def plan(*words, ranks=4):
    flags = app.parse(define_flags, ["--output_dir=out", "--do_train", *words])
    job = MODEL.plan(flags, ranks)
    return job, options.read(flags)


@pytest.mark.parametrize(
    ("line", "dialect", "batch", "rate", "optimizer", "length", "precision"),
    [
        ("--input_file=x", "google", 8, 1, "adam", 128, None),
        ("--input_file=x --nohorovod --amp", "google", 8, 1, "adam", 128, "amp"),
        ("--input_file=x --horovod", "nvidia_early", 32, 1, "adam", 512, None),
        ("--input_file=x --use_fp16", "nvidia_early", 32, 1, "adam", 512, "manual"),
        ("--input_files_dir=x", "nvidia", 32, 4, "lamb", 512, "amp"),
        ("--input_files_dir=x --horovod --noamp", "nvidia", 32, 4, "lamb", 512, None),
        ("--input_files_dir=x --noamp --use_fp16", "nvidia", 32, 4, "lamb", 512, "amp"),
        ("--input_files_dir=x --manual_fp16", "nvidia", 32, 4, "lamb", 512, "manual"),
        ("--input_file=x --dialect=nvidia", "nvidia", 32, 4, "lamb", 512, "amp"),
        ("--input_files_dir=x --dialect=google --horovod", "google", 8, 1, "adam", 128, None),
        ("--input_file=x --optimizer_type=lamb", "google", 8, 1, "lamb", 128, None),
    ],
)
def test_dialects_on_four_ranks(line, dialect, batch, rate, optimizer, length, precision):
    job, options = plan(TINY, "--learning_rate=1", *line.split())
    assert job.logged_settings == {
        "dialect": dialect,
        "optimizer": optimizer,
        "effective_learning_rate": rate,
    }
    assert (job.train.batch_size, job.serving["max_seq_length"]) == (batch, length)
    assert (options.speed.amp, options.speed.manual_fp16) == (
        precision == "amp",
        precision == "manual",
    )


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("--input_file=x --train_batch_size=6", ["--train_batch_size=6", "multiple of 4"]),
        ("--input_file=x --nodo_train", ["nothing to do"]),
        ("--input_file=x --input_files_dir=y", ["--input_file ", "--input_files_dir", "both"]),
        ("--input_file=x --amp --manual_fp16", ["both activated"]),
        (
            "--input_file=x --max_seq_length=513",
            ["--max_seq_length=513", "max_position_embeddings"],
        ),
        ("--input_file=x --keep_best=loss", ["--eval_every_steps"]),
        ("--input_file=x --output_dir=", ["--output_dir is required"]),
        ("--input_file=x --output_dir=hdfs://bucket", ["is a URL"]),
        ("--input_files_dir=x --do_eval", ["--eval_files_dir"]),
        (
            "--input_files_dir=x --optimizer=adam --num_train_steps=9 --num_warmup_steps=9",
            ["--num_warmup_steps=9", "equals --num_train_steps"],
        ),
        ("", ["--do_train needs", "--input_files_dir", "or --input_file"]),
    ],
)
def test_contradictions_are_refused(line, phrases):
    with refused(*phrases):
        plan(TINY, *line.split())


# name: (hidden size, length, global batch and peak rate on 8 ranks, steps)
RECIPES = {
    "bert_tiny": (128, 128, 16, 5e-3, 2500),
    "bert_base_lamb_phase1": (768, 128, 65536, 6e-3, 7038),
    "bert_base_lamb_phase2": (768, 512, 32768, 4e-3, 1564),
    "bert_large_lamb_phase1": (1024, 128, 65536, 6e-3, 7038),
    "bert_large_lamb_phase2": (1024, 512, 32768, 4e-3, 1564),
}


@pytest.mark.parametrize("path", PRETRAINING_RECIPES, ids=lambda path: path.stem)
def test_recipe(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, options = plan(f"--flagfile={path}", "--input_file=x", ranks=8)
    assert RECIPES[path.stem] == (
        job.config["hidden_size"],
        job.serving["max_seq_length"],
        job.train.batch_size * options.gradients.num_accumulation_steps * 8,
        job.logged_settings["effective_learning_rate"],
        options.num_train_steps,
    )


def test_config_takes_defaults_and_unknown_keys(tmp_path):
    path = tmp_path / "config.json"
    content = {"vocab_size": 9.0, "hidden_act": "GELU", "directionality": "bidi"}
    path.write_text(json.dumps(content, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert BertConfig.read(str(path)) == BertConfig(vocab_size=9, type_vocab_size=16)


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("{}", ["no 'vocab_size'"]),
        ("[1]", ["one JSON object"]),
        ('{"vocab_size": 9,}', ["not valid JSON", "line 1"]),
        ('{"vocab_size": 9, "vocab_size": 8}', ["two values"]),
        ('{"vocab_size": "9"}', ["whole number"]),
        ('{"vocab_size": true}', ["whole number"]),
        ('{"vocab_size": Infinity}', ["whole number"]),
        ('{"vocab_size": 1e12}', ["over the limit"]),
        ('{"vocab_size": 9, "hidden_size": 10}', ["not a multiple"]),
        ('{"vocab_size": 9, "hidden_dropout_prob": NaN}', ["from 0 to below 1"]),
        ('{"vocab_size": 9, "hidden_act": "swish"}', ["one of gelu"]),
        ("[" * 40 + "]" * 40, ["nests deeper"]),
        ("[" * 100000, ["nests deeper"]),
    ],
    ids=range(13),
)
def test_bad_configs(tmp_path, text, phrases):
    (tmp_path / "config.json").write_text(text)
    with refused("config.json", *phrases):
        BertConfig.read(str(tmp_path / "config.json"))
