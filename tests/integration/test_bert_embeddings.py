"""Imported models keep their own pooling, length and tokenizer."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import app
from harness.checkpoints import hub
from harness.models.bert import embeddings, from_checkpoint
from harness.models.bert.text import WORD_PIECES, Text
from harness.weights import importing
from tests.support import reference
from tests.support.exports import freeze, json_lines, manifest_of, predict_with
from tests.support.jobs import LENGTH, only_weights
from tests.support.processes import Forked
from tests.support.text_jobs import VOCABULARY, refused, write_csv

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def modules(*kinds):
    return [
        {"path": f"{n}_{kind}" * bool(n), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(("Transformer", *kinds))
    ]


FILES = {
    "modules.json": modules("Pooling", "Normalize"),
    "1_Pooling/config.json": {"pooling_mode": MODES},
    "sentence_bert_config.json": {"max_seq_length": 6},
    "tokenizer_config.json": {"strip_accents": False},
}


@pytest.fixture(scope="module")
def _published(_trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    flags = (f"--output_dir={folder}", "--pooling=none")
    Forked("harness.weights", "export", _trained.out, *flags).result().ok()
    return folder


@pytest.fixture
def model(_published, tmp_path):
    """Writes an embedding model with no pooler, whose files differ from FILES by `changes`."""

    def write(changes=None, tensors=None):
        (folder := tmp_path / "model").joinpath("1_Pooling").mkdir(parents=True, exist_ok=True)
        weights = load_file(_published / hub.WEIGHTS)
        kept = {name: x for name, x in weights.items() if "pooler" not in name}
        save_file(kept | (tensors or {}), folder / hub.WEIGHTS)
        (folder / hub.CONFIG).write_text((_published / hub.CONFIG).read_text())
        (folder / "vocab.txt").write_text("\n".join(VOCABULARY[:-1]))
        for name, content in (FILES | (changes or {})).items():
            (folder / name).write_text(json.dumps(content))
        return folder

    return write


def imported(folder):
    return importing.convert(hub.read(str(folder)))[1]


def expected_embedding(job, tokens):
    ids = np.array([[*map(VOCABULARY.index, tokens), *[0] * (LENGTH - len(tokens))]])
    batch = {"input_ids": ids, "input_mask": np.sign(ids), "segment_ids": 0 * ids}
    rows = reference.encode(reference.single(only_weights(job.out.tensors())), batch)
    rows = rows[0, 0, : len(tokens)].real
    weighted = np.average(rows, 0, np.arange(1, len(rows) + 1))
    parts = [rows[0], rows.max(0), rows.mean(0), rows.sum(0) / len(rows) ** 0.5, weighted, rows[-1]]
    return np.concatenate(parts) / np.linalg.norm(parts)


def test_an_embedding_model_gives_its_own_embeddings_with_no_flag(_trained, model, tmp_path):
    folder, export, lines = model(), tmp_path / "m.pb", tmp_path / "lines.txt"
    lines.write_text("RED [SEP] réd\n\nthe film was so very good\n")
    sentences = (["red", "[SEP]", "[UNK]"], [], ["the", "film", "was", "so"])
    expected = [expected_embedding(_trained, ["[CLS]", *x, "[SEP]"]) for x in sentences]

    freeze(folder, export).ok()
    predict_with(export, lines, f"--output_file={tmp_path / 'out.jsonl'}").ok()
    rows = json_lines((tmp_path / "out.jsonl").read_text())
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-5)
    assert [row.get("truncated_tokens") for row in rows] == [None, None, 2]

    flags = (f"--init_checkpoint={folder}", f"--input_file={lines}")
    Forked("harness.bert_features", *flags, f"--output_file={tmp_path / 'out.npy'}").result().ok()
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)

    Forked("harness.weights", "export", folder, f"--output_dir={tmp_path / 'again'}").result().ok()
    before, after = imported(folder), imported(tmp_path / "again")
    assert (after.config, after.serving) == (before.config, before.serving)

    freeze(export, tmp_path / "other.pb", "--pooling=cls").fails("--pooling has no effect")
    # The pooler that the model lacks would be random.
    freeze(folder, export, "--pooling=none").ok()
    assert [end["name"] for end in manifest_of(export)["outputs"]] == ["sequence_output"]


def test_a_run_keeps_the_tokenizer_of_its_starting_model(model, tmp_path):
    write_csv(tmp_path / "train.csv", [("réd", "a"), ("red", "b")])
    flags = (f"--init_checkpoint={model()}", f"--train_file={tmp_path / 'train.csv'}")
    flags += (f"--output_dir={tmp_path / 'run'}", "--max_seq_length=8", "--train_batch_size=2")
    Forked("harness.bert_classify", *flags, "--do_train", "--num_train_steps=1").result().ok()
    config = json.loads((tmp_path / "run/manifest.json").read_text())["config"]
    text = Text(WORD_PIECES, tmp_path / "run/assets/vocab.txt", True).as_used_by(config)
    assert text.tokenizer.encode(["réd red"]) == [[1, VOCABULARY.index("red")]]


def test_the_older_switches_and_added_tokens_are_read(model, tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    found = imported(
        model(
            {
                "modules.json": modules("Pooling"),
                "1_Pooling/config.json": switches,
                "sentence_bert_config.json": {"do_lower_case": True},
                "tokenizer_config.json": {"do_lower_case": False, "model_max_length": 9},
                "added_tokens.json": {"sci-fi": len(VOCABULARY) - 1},
            }
        )
    )
    stated = [found.serving[key] for key in ("pooling", "normalize_embeddings", "max_seq_length")]
    assert stated == ["cls,mean", False, 9]
    (tmp_path / "vocab.txt").write_bytes(found.assets[WORD_PIECES])
    text = Text(WORD_PIECES, tmp_path / "vocab.txt", found.config["do_lower_case"])
    ids = text.as_used_by(found.config).tokenizer.encode(["A Sci-Fi réd"])
    assert ids == [[VOCABULARY.index("a"), len(VOCABULARY) - 1, 1]]


@pytest.mark.parametrize(
    ("changes", "tensors", "cause"),
    [
        ({"modules.json": modules("Pooling", "Dense")}, {}, "Transformer, Pooling, Dense"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, {}, "pooling mode median"),
        (
            {hub.SENTENCE_CONFIG: {"prompts": {"q": "q: "}, "default_prompt_name": "q"}},
            {},
            "prompt",
        ),
        ({hub.SENTENCE_CONFIG: {"truncate_dim": 4}}, {}, "truncate_dim"),
        ({"modules.json": modules()}, {"linear.weight": np.ones((2, 8), "f")}, "linear.weight"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(model, changes, tensors, cause):
    serving = imported(model(changes, tensors)).serving
    with refused(cause, "--pooling"):
        embeddings.settings(app.parse(from_checkpoint.define_export_flags, []), serving)
    flags = app.parse(from_checkpoint.define_export_flags, ["--pooling=cls"])
    assert embeddings.settings(flags, serving)["pooling"] == "cls"


def test_text_is_refused_if_the_tokenizer_is_not_berts(model):
    folder = model({"tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}})
    found = imported(folder)
    assert not found.assets
    with refused("cannot tokenize", "BertJapaneseTokenizer"):
        Text(WORD_PIECES, folder / "vocab.txt", True).as_used_by(found.config)
