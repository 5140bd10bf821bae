"""SQuAD's files, windows, answers and scores."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.models.bert.squad import questions, scores
from harness.models.bert.squad.answers import Decoder, Decoding, Peaks
from harness.models.bert.squad.questions import Context, Question
from harness.models.bert.squad.windows import Reader, Windowing
from harness.models.bert.text import WORD_PIECES, Text
from tests.support.text_jobs import VOCABULARY, refused, squad_file


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "vocab.txt"
    path.write_text("\n".join(VOCABULARY))
    return Text(WORD_PIECES, path, lower_case=True)


@given(st.integers(0, 60), st.integers(1, 20), st.integers(8, 30))
def test_windows_cover_the_context(text, words, stride, length):
    question = Question("", "which ?", Context("so " * words))
    reading = Reader(text, Windowing(length, stride, 4)).read(question)
    assert {token for window in reading.windows for token in window} == set(range(words))
    assert all(len(window) <= length - 5 for window in reading.windows)
    assert all(token in reading.best_window(token) for token in range(words))


@pytest.mark.parametrize(
    ("context", "first", "last", "expected"),
    [
        ("It's  R\u00c9D,\nvery blueish.", 3, 6, "R\u00c9D, very blue"),
        ("so greenish.", 2, 2, "ish"),
        ("so \u732b,red", 1, 2, "\u732b,red"),
    ],
)
def test_answers_keep_the_contexts_own_characters(text, context, first, last, expected):
    reading = Reader(text, Windowing(32, 8, 4)).read(Question("", "which", Context(context)))
    peaks = Peaks([[first + 3, 1.0]], [[last + 3, 1.0]], [0.0, 0.0])
    assert Decoder(text.tokenizer, Decoding()).answer(reading, [peaks]).text == expected


@pytest.mark.parametrize(("version_2", "expected"), [(False, "empty"), (True, "")])
@pytest.mark.parametrize("context", ["so red", ""])
def test_with_no_candidate(text, context, version_2, expected):
    reading = Reader(text, Windowing(32, 8, 4)).read(Question("", "which", Context(context)))
    peaks = [Peaks([[0, 1.0]], [[0, 1.0]], [1.0, 1.0])] * len(reading.windows)
    found = Decoder(text.tokenizer, Decoding(version_2_with_negative=version_2)).answer(
        reading, peaks
    )
    assert found.text == expected and [x["probability"] for x in found.candidates] == [1]


@pytest.mark.parametrize(
    ("answers", "said", "version_2", "f1", "exact"),
    [
        (["The  Eiffel Tower!"], "eiffel tower", False, 100, 100),
        (["red", "very red red hat"], "a red red cat", False, 400 / 7, 0),
        (["another"], "other", False, 0, 0),
        (["the"], "", False, 0, 100),
        ([], "", True, 100, 100),
        ([], "red", True, 0, 0),
        (["red", "."], "", True, 0, 0),
    ],
)
def test_scores(answers, said, version_2, f1, exact):
    found = scores.score([(Question("", "", Context(""), answers), said)], version_2)
    assert found == pytest.approx({"f1": f1, "exact_match": exact})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "q0"}, "'q0' is used twice"),
        ({"question": None}, "'question' is missing"),
        ({"answers": []}, "needs one answer"),
        ({"answers": {"text": []}}, "must be a list"),
        ({"answers": [{"text": "a", "answer_start": "3"}]}, "must be a whole number"),
        ({"is_impossible": True}, "--version_2_with_negative"),
    ],
)
def test_a_bad_question_is_named(tmp_path, change, message):
    content = squad_file(2, 0)
    content["data"][0]["paragraphs"][1]["qas"][0].update(change)
    (tmp_path / "a.json").write_text(json.dumps(content))
    with refused("--train_file", "a.json, data[0], paragraphs[1], qas[0]", message):
        questions.read(str(tmp_path / "a.json"), "--train_file", True, False)


@pytest.mark.parametrize("start", [-4, 0, 999])
def test_a_misplaced_answer_is_found_or_refused_and_left_out_only_on_request(tmp_path, start):
    content = squad_file(2, 0)
    paragraph = content["data"][0]["paragraphs"][1]
    paragraph["context"] = "it was so Red"
    paragraph["qas"][0]["answers"] = [{"text": "Red", "answer_start": start}]
    (tmp_path / "a.json").write_text(json.dumps(content))
    path = str(tmp_path / "a.json")
    assert questions.read(path, "", True, False)[1].span == (3, 3)
    assert [x.id for x in questions.read(path, "", True, False, skips_misplaced=True)] == ["q0"]
    for context in ("it was Red so Red", "it was so Blue"):
        paragraph["context"] = context
        (tmp_path / "a.json").write_text(json.dumps(content))
        with refused("a.json", "answer_start", "--skip_misplaced_answers"):
            questions.read(path, "", True, False)
