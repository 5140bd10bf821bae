"""Reading tagged sentences, cutting them into windows, and scoring their entities."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.data.formats.tables import Table
from harness.models.bert.tag import nvidia, tag_sets
from harness.models.bert.tag.entities import Counts, entities
from harness.models.bert.tag.sentences import Sentence, TaggedFile
from harness.models.bert.tag.windows import windows
from harness.models.bert.text import WORD_PIECES, Text
from harness.models.bert.tokenization import Tokenizer, word_spans
from tests.support.text_jobs import VOCABULARY, refused

EXPECTED = [
    (["Zoë", "Li", '"', "#"], ["B-PER", "I-PER", "O", "O"]),
    (["Oslo", ","], ["B-LOC", "O"]),
]
CLEAN = 'Zoë B-PER\nLi I-PER\n" O\n# O\n\nOslo B-LOC\n, O\n'
SHEET = 'Zoë,B-PER\nLi,I-PER\n"""",O\n#,O\n,\nOslo,B-LOC\n",",O\n'


def read(tmp_path, name, text, encoding="utf-8", **names):
    (tmp_path / name).write_bytes(text.encode(encoding))
    found = TaggedFile(Table(str(tmp_path / name), "--train_file"), **names).sentences()
    return [(list(x.words), list(x.tags)) for x in found]


def laid_out(row):
    sentences = (enumerate(zip(*sentence, strict=True), 1) for sentence in EXPECTED)
    return "\n".join(
        "".join(row.format(number=n, word=word, tag=tag) + "\n" for n, (word, tag) in sentence)
        for sentence in sentences
    )


def lines(*objects):
    return "".join(f"{json.dumps(x)}\n" for x in objects)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", CLEAN),
        ("a.txt", "\ufeff" + CLEAN.replace("\n", " \r\n").strip()),
        ("a.txt", "-DOCSTART- -X- O\n\n\n" + CLEAN.replace(" ", " NN ")),
        ("a.conll", "# id = 1\n# text = Zoë Li\n" + CLEAN.replace("\n\n", "\n\n### 2.txt\n")),
        ("a.tsv", CLEAN.replace(" ", "\t").replace('"', '""""').replace("\n\n", "\n\t\n")),
        ("a.tsv", "Word\tTag\n" + CLEAN.replace(" ", "\t").replace("\n\n", "\n\nWord\tTag\n")),
        ("a.conll", CLEAN.replace("B-", "b_").replace(" O", "  o")),
        ("a.csv", SHEET),
        ("a.tsv", SHEET),
        ("a.tsv", CLEAN.replace(" ", ";").replace('"', '""""')),
        ("a.conll", "#\tsource\t[2009]\n" + laid_out("{number}\t{word}\t{tag}\tO")),
        ("a.conll", laid_out("{number} {word} NN {tag} -").replace("\n\n", "\n")),
        ("a.conll", "1-2 ZoëLi _\n" + laid_out("{number} {word} {tag}")),
        ("a.bio", laid_out("{tag}\t{word}")),
        ("a.csv", "My names;\ntoken;label\n" + CLEAN.replace(" ", ";").replace('"', '""""')),
        (
            "a.csv",
            'Sent Id,Word,Tag\n1,Zoë,B-PER\n,,\n,Li,I-PER\n,"""",O\n1,#,O\n2,Oslo,B-LOC\n,",",O',
        ),
        ("a.jsonl", lines(*({"tokens": x, "ner_tags": y} for x, y in EXPECTED))),
        (
            "a.jsonl",
            lines(
                {"text": 'Zoë  Li"#', "entities": [[0, 7, "PER"]]},
                {"text": "Oslo,", "spans": [{"start": 0, "end": 4, "label": "LOC"}]},
            ),
        ),
    ],
)
def test_files_read_as_people_save_them(tmp_path, name, text):
    assert read(tmp_path, name, text) == EXPECTED


def test_utf16_and_named_columns(tmp_path):
    assert read(tmp_path, "a.txt", CLEAN, "utf-16") == EXPECTED
    text = "kind mot pos\nB-LOC Oslo N\n"
    found = read(tmp_path, "a.txt", text, words_name="mot", tags_name="kind")
    assert found == [(["Oslo"], ["B-LOC"])]


@pytest.mark.parametrize(
    ("name", "text", "phrases"),
    [
        ("a.conll", CLEAN + "New York B-LOC\n", ["line 8:", "has 3 column"]),
        ("a.conll", CLEAN + "York\n", ["line 8:", "has 1 column"]),
        ("a.conll", "\n\n", ["no sentence"]),
        ("a.tsv", "#NAME?\tO\n", ["line 1:", "#NAME?", "spreadsheet"]),
        ("a.tsv", "a\tO\n#REF!\t#REF!\nb\tO\n", ["line 2:", "#REF!", "spreadsheet"]),
        ("a.jsonl", lines({"tokens": ["a", "b"], "tags": ["O"]}), ["2 word", "1 tag"]),
        ("a.jsonl", lines({"sentence": ["a"]}), ["must be lists"]),
        ("a.jsonl", lines({"text": "Oslo", "entities": [[0, 2, "LOC"]]}), ["cuts a word"]),
        ("a.jsonl", lines({"text": "Oslo", "entities": [["0", 4]]}), ["not [start, end, label]"]),
    ],
)
def test_faults_are_named(tmp_path, name, text, phrases):
    with refused("--train_file", name, *phrases):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("row", "word", "tag", "cause"),
    [
        ("{number} {word} {tag} {tag}", "2", "3", "several columns"),
        ("7 {word} {tag}", "2", "3", "1 holds only numbers"),
        ("story {word} {tag}", "2", "3", "2 looks more like words"),
        ("{word} {tag} NN", "1", "2", "column 2 looks like tags"),
        ("{tag} {word} NN", "2", "1", "column 1 looks like tags"),
    ],
)
def test_columns_that_are_in_doubt_must_be_given(tmp_path, row, word, tag, cause):
    with refused("a.conll, line 1:", cause, "--label_column"):
        read(tmp_path, "a.conll", laid_out(row))
    assert read(tmp_path, "a.conll", laid_out(row), words_name=word, tags_name=tag) == EXPECTED


def test_numbered_words_need_no_tags(tmp_path):
    found = read(tmp_path, "a.conll", laid_out("{number} {word}"))
    assert found == [(words, []) for words, _ in EXPECTED]


def test_a_word_that_looks_like_a_comment_stays(tmp_path):
    found = read(tmp_path, "a.conll", "### 1.txt\na O\n### O\nb B-X\n")
    assert found == [(["a", "###", "b"], ["O", "O", "B-X"])]


def sentence(*tags):
    return Sentence(["word"] * len(tags), tags, "--train_file: a, line 1")


def test_tags_are_found_checked_and_named(logged):
    assert tag_sets.found_in([sentence("I-B", "B-B", "O", "B-A")]) == ["O", "B-A", "B-B", "I-B"]
    for tags, words in (
        (("B-A", "B-a"), "'B-a' is spelt 'B-A'"),
        (("B-A", "0"), "'0' is a number"),
    ):
        with refused("a, line 1", words):
            tag_sets.found_in([sentence(*tags)])
    with refused("'C-A'", "no known scheme"):
        tag_sets.found_in([sentence("B-A", "C-A", "O")])
    (named,) = tag_sets.named([sentence("1", "B-a", "B-C")], ["O", "B-A"], must_be_known=False)
    assert named.tags == ["B-A", "B-A", "B-C"] and "no tag 'B-C'" in logged.text
    with refused("'B-C'", "not one of O, B-A"):
        tag_sets.named([sentence("B-C")], ["O", "B-A"], must_be_known=True)


@pytest.mark.parametrize(
    "tags",
    [
        "B-A I-A B-A O B-B B-C I-C I-C",
        "I-A I-A B-A O I-B I-C I-C I-C",
        "B-A E-A S-A O S-B B-C I-C E-C",
        "B-A L-A U-A O U-B B-C I-C L-C",
        "B-A E-A S-A O S-B B-C M-C E-C",
        "B_A E_A W_A O W_B B_C M_C E_C",
        "A-B A-I A-B O S-B C_B C_I C_I",
        "A A B-A O S-B C C C",
    ],
)
def test_every_scheme_marks_the_same_entities(tags):
    assert entities(tags.split()) == [("A", 0, 2), ("A", 2, 3), ("B", 4, 5), ("C", 5, 8)]


def test_an_entity_counts_only_with_its_kind_and_both_ends():
    true, predicted = ["B-A", "I-A", "O", "B-B", "B-A"], ["B-A", "O", "B-A", "B-C", "B-A"]
    counts = Counts.of([(true, predicted)])
    assert counts.scores() == pytest.approx({"precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7})
    assert "accuracy:  40.00%; precision:  25.00%; recall:  33.33%; FB1:  28.57" in counts.report()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "vocab.txt").write_text("\n".join(VOCABULARY))
    return Text(WORD_PIECES, path, True)


@given(
    st.lists(st.sampled_from(["red", "goodish", "\u200b", "a.a.a", "." * 30]), max_size=40),
    st.integers(5, 20),
)
def test_each_word_is_tagged_once_at_its_first_token(text, words, length):
    found = list(windows(words, text, length))
    assert list(itertools.chain(*(x.words for x in found))) == list(range(len(words)))
    firsts = [x.inputs["input_ids"][place] for x in found for place in x.positions]
    assert firsts == [(ids or [1])[0] for ids in text.tokenizer.encode(words)]
    assert all(len(x.inputs["input_ids"]) == length for x in found)


def test_a_word_keeps_a_quarter_of_a_window_around_it(text):
    for window in list(windows(["red"] * 100, text, 18))[1:-1]:
        assert min(window.positions) > 4 and max(window.positions) <= 12


@given(st.text(st.sampled_from("aB é\u0301.,-\t\u200b\xa0\u4e2d\u2028$\ufffd")))
def test_spans_are_those_of_the_tokenizers_words(raw):
    words = Tokenizer({"[UNK]": 0}, lower_case=False).words
    assert [words(raw[start:end]) for start, end in word_spans(raw)] == [[x] for x in words(raw)]


def test_nvidias_long_sentences_are_cut_after_a_word_outside_entities():
    tags = [*"O" * 27, *"BIII", *"O" * 5, *"B" * 31]
    pieces = nvidia.TASKS["bc5cdr"].pieces(sentence(*tags))
    assert [len(x.words) for x in pieces] == [27, 9, 1, 30]
