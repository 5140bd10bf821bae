"""The tokenizer and `harness.bert_data`."""

import random

import numpy as np
import pytest

from harness.data.formats import example
from harness.data.formats.tfrecord import RecordFile, frame
from harness.models.bert.pretrain import data
from tests.support.jobs import read_examples
from tests.support.processes import python
from tests.support.text_jobs import SPECIAL

DOCUMENTS = 50
VOCABULARY = [*SPECIAL, "##s", *(f"d{number}" for number in range(DOCUMENTS))]


def read(*paths):
    records = []
    for path in paths:
        with RecordFile(str(path)) as file:
            payloads = [file.read(*place, pytest.fail) for place in file.walk(pytest.fail)]
        records += [{name: x for name, (_, x) in example.decode(p).items()} for p in payloads]
    return records


def corpus(sentences):
    """Each document repeats a word of its own, so a record shows where its halves came from."""
    rng = random.Random(0)
    return "\n".join(
        "".join(f"D{number} d{number}s " * rng.randint(1, 5) + "\n" for _ in range(sentences))
        for number in range(DOCUMENTS)
    )


@pytest.fixture
def make(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / "text.txt").write_text(corpus(6))
    flags = ["--input_file=text.txt", "--vocab_file=vocab.txt", "--output_file=out"]
    return lambda *extra: python("harness.bert_data", *flags, *extra, cwd=tmp_path)


@pytest.mark.parametrize("case", ["records", "records_whole_word"])
def test_googles_records(golden, tmp_path, case):
    folder = golden / "tokenizer" / case
    flags = ["--flagfile=flagfile.txt", f"--output_file={tmp_path}/a,{tmp_path}/b"]
    python("harness.bert_data", *flags, cwd=folder).ok()
    expected = read(folder / "expected.tfrecord")
    assert (read(tmp_path / "a"), read(tmp_path / "b")) == (expected[::2], expected[1::2])


@pytest.mark.parametrize("mode", ["--nolarge_corpus", "--large_corpus"])
def test_records_follow_the_rules(make, tmp_path, mode):
    make(mode, "--max_seq_length=40", "--max_predictions_per_seq=5", "--do_whole_word_mask").ok()
    records, shown = read(tmp_path / "out"), []
    for record in records:
        length, masked = sum(record["input_mask"]), int(sum(record["masked_lm_weights"]))
        ids, positions = record["input_ids"][:length], record["masked_lm_positions"][:masked]
        assert len(record["input_ids"]) == 40 and positions == sorted(set(positions))
        assert masked <= min(5, max(1, round(0.15 * length)))
        for position, answer in zip(positions, record["masked_lm_ids"], strict=False):
            shown.append(ids[position])
            ids[position] = answer
        split = record["segment_ids"].index(1)
        assert (ids[0], ids[split - 1], ids[-1]) == (2, 3, 3)
        assert all(p + 1 in positions for p in positions if ids[p + 1] == 5)
        first, second = set(ids[1 : split - 1]) - {5}, set(ids[split:-1]) - {5}
        if first and second:
            assert (first != second) == record["next_sentence_labels"][0]
    assert len(records) > 500
    assert np.mean(np.equal(shown, 4)) == pytest.approx(0.8, abs=0.03)


def test_a_large_corpus_gives_the_same_shards_with_any_number_of_workers(make, tmp_path):
    (tmp_path / "text.txt").write_text(corpus(2700))
    assert (tmp_path / "text.txt").stat().st_size > 3 * data.CHUNK_CHARACTERS
    flags = ["--large_corpus", "--dupe_factor=1", "--num_shards=3", "--max_seq_length=512"]
    for workers in (1, 2):
        make(*flags, f"--num_workers={workers}", f"--output_file={workers}/part").ok()
    one, two = ([read(path) for path in sorted((tmp_path / n).iterdir())] for n in "12")
    assert one == two
    assert max(map(len, one)) - min(map(len, one)) <= 1
    assert {x for record in one[0] for x in record["masked_lm_ids"]} >= set(range(6, 6 + DOCUMENTS))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_files_as_people_save_them(make, tmp_path, encoding, newline):
    make("--output_file=clean").ok()
    for path in (tmp_path / "text.txt", tmp_path / "vocab.txt"):
        text = path.read_text().replace("\n\n", "\n \n\n").replace("\n", " \n") + "\n\n"
        path.write_text(text, encoding, newline=newline)
    make().ok()
    assert (tmp_path / "out").read_bytes() == (tmp_path / "clean").read_bytes()


@pytest.mark.parametrize(
    ("name", "content", "phrases"),
    [
        ("text.txt", b"fine\ncaf\xe9\n", ["text.txt, line 2 is not valid text"]),
        ("text.txt", b"\n\n", ["--input_file", "text.txt", "no text"]),
        ("text.txt", frame(b"\xff" * 300), ["line 1 is not valid text: the file is binary"]),
        ("vocab.txt", b"[UNK]\n[CLS]\n", ["--vocab_file", "vocab.txt", "lacks [SEP], [MASK]"]),
        ("vocab.txt", b"[UNK]\n\n[CLS]\n", ["--vocab_file", "vocab.txt, line 2", "blank"]),
    ],
)
def test_bad_input_leaves_earlier_output_alone(make, tmp_path, name, content, phrases):
    (tmp_path / "out").write_text("earlier")
    (tmp_path / name).write_bytes(content)
    make().fails(*phrases)
    assert {path.name for path in tmp_path.iterdir()} == {"out", "text.txt", "vocab.txt"}
    assert (tmp_path / "out").read_text() == "earlier"


def test_the_input_is_never_overwritten(make):
    make("--output_file=./text.txt").fails("is an input")


def test_a_new_vocabulary_gets_its_directory(make, tmp_path):
    make("--vocab_size=200", "--vocab_file=runs/new/vocab.txt").ok()
    assert "[MASK]" in (tmp_path / "runs/new/vocab.txt").read_text().split()


def test_a_vocabulary_is_made_once_and_spells_all_of_the_text(make, tmp_path):
    (tmp_path / "vocab.txt").unlink()
    (tmp_path / "text.txt").write_text("The cat, the hat.\n" + " ".join(map(str, range(99))) + "\n")
    make("--vocab_size=200").ok()
    tokens = (tmp_path / "vocab.txt").read_text().split()
    assert tokens[:5] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] and "the" in tokens
    assert len(tokens) == len(set(tokens)) <= 200
    assert not any(1 in features["input_ids"] for features in read_examples(tmp_path / "out"))
    (tmp_path / "text.txt").write_text("Other words.\nAnd more.\n")
    make("--vocab_size=200").ok()
    assert (tmp_path / "vocab.txt").read_text().split() == tokens
