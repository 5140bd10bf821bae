"""Tables of texts and labels: GLUE's, and users' own."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from harness import InputError
from harness.compat import tf
from harness.data.formats.tables import Table
from harness.models.bert import text
from harness.models.bert.classify import glue
from harness.models.bert.classify.labelled import Columns, LabelledFile
from harness.nn import metrics

OWN = Columns(("text", "label"), True)
EXPECTED = [(['He said "no", twice'], 1), (["Fine"], 0)]


def read(path, content, layout=OWN, labels=("0", "1"), multi_label=False, for_prediction=False):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = LabelledFile(Table(str(path), "--file", for_prediction), layout, multi_label)
    return list(file.examples(file.labels() if labels is None else labels))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"He said ""no"", twice",1\nFine,0\n'),
        (
            "a.CSV",
            '\ufeffsep=;\r\nid;Label ;TEXT\r\n7;1.0;"He said ""no"", twice"\r\n;;\r\n8; 0;Fine',
        ),
        ("a.csv", 'Survey\n\ntext,label,\n"He said ""no"", twice",1,\ntext,label,\nFine,0,\n'),
        ("a.tsv", 'text\tlabel\nHe said "no", twice\t1\n\nFine\t0\n'.encode("utf-16")),
        ("a.tsv", '"text"\t"label"\n"He said ""no"", twice"\t"1"\n"Fine"\t0\n'),
        (
            "a.jsonl",
            '{"text": "He said \\"no\\", twice", "label": 1}\n\n{"label": "0", "text": "Fine"}',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path / name, content) == EXPECTED


def test_an_open_quote_in_a_tsv_swallows_no_row(tmp_path):
    found = read(tmp_path / "a.tsv", 'text\tlabel\n"Open\t1\nmiddle\t0\nshut"\t1\n')
    assert found == [(['"Open'], 1), (["middle"], 0), (['shut"'], 1)]


@given(
    st.lists(st.text('ab ,;\t"\n', min_size=1).map("x{}y".format), min_size=1, max_size=5),
    st.sampled_from([(",", "csv"), (";", "csv"), ("\t", "tsv")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, texts, kind, quoting):
    # A text whose lines could also be rows is refused, or in a TSV is read as those rows.
    is_ambiguous = any(kind[0] in x and "\n" in x for x in texts)
    assume(kind[1] == "csv" or not is_ambiguous)
    writer = csv.writer(content := io.StringIO(), delimiter=kind[0], quoting=quoting)
    writer.writerows([("id", "text", "label"), *((7, x, 1) for x in texts)])
    path = tmp_path_factory.getbasetemp() / f"property.{kind[1]}"
    try:
        assert read(path, content.getvalue()) == [([x], 1) for x in texts]
    except InputError as error:
        assert is_ambiguous and "quote opens" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,0\n\nb\n", "line 4: .*has 1 column"),
        ("a.csv", 'text,label\n"a\nb",0\nc,d,1\n', "line 4: .*has 3 column"),
        ("a.csv", 'text,label\na,0\n"b,1\nc,0\n', "line 3: .*quotes do not match"),
        (
            "a.csv",
            "text,label\na,Yes\nb,no\nc,yes\n",
            "line 4: the label 'yes' is spelt 'Yes' on line 2",
        ),
        ("a.csv", "text,label\na,no\nb,\uff4eo.\n", "line 3: the label .* is spelt 'no'"),
        ("a.csv", "text,label\na,0\nb,\n", "line 3: the label is empty"),
        ("a.csv", "text,label\na,0\n,1\n", "line 3: 'text' is empty"),
        ("a.csv", "text,label,text\na,0,b\n", "'text'.*two columns"),
        ("a.csv", "text,label\na,0\n", "only one class"),
        ("a.csv", "text,label\n", "holds no example"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"text": "b"}\n', "line 2: 'label' is missing"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"text": \n', "line 2.*not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "line 1: 'label' is missing"),
        ("a.tsv", 'text\tlabel\n"a\t0\nb\tc\t1\nd"\t1\n', "line 2: .*quote.*line 3 has 3 column"),
        ("a.tsv", 'text\tlabel\n"a\t0\nb\nd"\t1\n', "line 2: .*quote.*line 3 has 1 column"),
        ("a.tsv", 'text\tlabel\n"a" b\t0\nc\n', "line 2: .*quotes.*line 3 has 1 column"),
        ("a.csv", "text,label\na,x\nb,NaN\n", "line 3: the label 'NaN' may be a missing value"),
        ("a.csv", "text,label\na,x\nb,x|y\n", "line 3: .* may be several. Add --multi_label"),
        ("a.csv", "text,label\na,1 0\nb,1 1\n", "line 3: the row has 2 labels"),
        ("a.csv", "text,label\na,x\nText,Label\n", "line 3: .*example.*header"),
        ("a.csv", "text,label\na,0\nb,1\nTotal,\n", "line 4: the label is empty"),
        ("a.json", '[{"text": "a", "label": 0}]', "not JSON Lines"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name, content, labels=None)


def test_no_row_to_predict_is_lost_or_added(tmp_path):
    def texts(name, content):
        found = read(tmp_path / name, content, Columns(("text",), False), for_prediction=True)
        return [x for (x,), _ in found]

    assert texts("a.csv", "id,text\n1,a\n2,text\n") == ["a", "text"]
    assert texts("a.csv", 'text\na\n""\n\nb\n') == ["a", "", "", "b"]
    assert texts("a.tsv", "text\na\n\ntext\nTotal\n\n") == ["a", "", "text", "Total"]
    assert texts("a.csv", 'id,text\n1,"a\n,\nb"\n,\n\n3,c\n,\n') == ["a\n,\nb", "", "c"]
    assert texts("a.tsv", 'text\n"open\n"a" b\n""\n') == ['"open', '"a" b', ""]
    assert texts("a.tsv", 'text\tnote\n"a\tb"\t\n\t\nc\t\n') == ["a\tb", "", "c"]
    assert texts("a.jsonl", '{"text": "a \\ud83d"}') == ["a \ufffd"]
    with pytest.raises(InputError, match=r"line 2: .*quote opens.*one column"):
        texts("a.tsv", 'text\n"two\nlines"\n')


@pytest.mark.parametrize("score", ["2,5", "nan", "1e39", "1_0", ""])
def test_a_score_is_a_plain_number(tmp_path, score):
    with pytest.raises(InputError, match="line 2: the label"):
        read(tmp_path / "a.tsv", f"text\tlabel\na\t{score}\n", labels=())


@given(
    st.lists(
        st.tuples(st.sampled_from(["total", "Average", "Grand Total:", "sum"]), st.integers(0, 1)),
        min_size=1,
    )
)
def test_rows_that_read_like_totals_are_examples(tmp_path_factory, rows):
    content = "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)
    assert read(tmp_path_factory.getbasetemp() / "a.csv", content) == [([x], y) for x, y in rows]


@pytest.mark.parametrize(
    "spelling",
    [
        json.dumps,
        lambda bits: str(np.float32(bits)),
        lambda bits: str(tuple(map(bool, bits))),
        lambda bits: " ".join(map(str, bits)),
    ],
)
def test_vectors_of_zeros_and_ones_have_a_place_for_each_class(tmp_path, spelling):
    def targets(vectors, labels=None, multi_label=True):
        content = "text\tlabel\n" + "".join(f"a\t{spelling(x)}\n" for x in vectors)
        return [target for _, target in read(tmp_path / "a.tsv", content, OWN, labels, multi_label)]

    vectors = [[1, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert targets(vectors) == targets(vectors, ("x", "y", "z")) == vectors
    assert targets([[0, 1], [1, 0]]) == [[0, 1], [1, 0]]
    assert targets([[0, 0, 1], [1, 0, 0]], multi_label=False) == [2, 0]
    for others, labels in (([[1, 0, 0, 1]], None), ([], ("0", "1"))):
        with pytest.raises(InputError, match="line 2: the label is a vector of 3"):
            targets(vectors + others, labels)


def test_lists_of_class_numbers_are_not_vectors(tmp_path):
    content = '{"text": "a", "label": [0, 1]}\n'
    assert read(tmp_path / "a.jsonl", content, OWN, "012", True) == [(["a"], [1, 1, 0])]
    content += '{"text": "b", "label": [1]}\n'
    assert [x for _, x in read(tmp_path / "a.jsonl", content, OWN, None, True)] == [[1, 1], [0, 1]]


def test_numbered_classes_sort_as_numbers(tmp_path):
    found = read(tmp_path / "a.csv", "text,label\na,10\nb,9\nc,9.0\n", labels=None)
    assert [target for _, target in found] == [1, 0, 0]


# task: (a row of train.tsv, its target, a row of test.tsv), with spaces for tabs
ROWS = {
    "cola": ("x 1 * A", 1, "0 A"),
    "mrpc": ('1 x x A B"', 1, '0 x x A B"'),
    "mnli": ("x x x x x x x x A B x x neutral", 2, "x x x x x x x x A B"),
    "mismnli": ("x x x x x x x x A B x entailment", 1, "x x x x x x x x A B"),
    "sst-2": ("A 1", 1, "0 A"),
    "qqp": ("x x x A B 1", 1, "0 A B"),
    "qnli": ("x A B not_entailment", 1, "0 A B"),
    "rte": ("x A B entailment", 0, "0 A B"),
    "wnli": ("x A B 1", 1, "0 A B"),
    "sts-b": ("x x x x x x x A B 3.25", 3.25, "x x x x x x x A B"),
    "xnli": ("A B contradictory", 0, None),
}


@pytest.mark.parametrize("name", glue.TASKS)
def test_glue_columns(tmp_path, name):
    task, (row, target, test_row) = glue.TASKS[name], ROWS[name]
    texts = [cell for cell in row.split() if cell[0] in "AB"]

    def found(layout, line, header="h\n"):
        return read(tmp_path / "a.tsv", header + line.replace(" ", "\t"), layout, task.labels)

    assert found(task.train, row, "h\n" * (name != "cola")) == [(texts, target)]
    if test_row:
        assert found(task.predict, test_row) == [(texts, None)]
    else:
        assert found(task.eval, "de neutral x x x x C D\nzh neutral x x x x A B") == [(texts, 2)]


def test_glue_rows_that_are_short_moved_or_headless(tmp_path):
    path, mrpc, qqp = tmp_path / "a.tsv", glue.TASKS["mrpc"].train, glue.TASKS["qqp"].train
    assert read(path, "h\n1\t2\n1\t2\t3\tA\tB\t0\n", qqp) == [(["A", "B"], 0)]
    assert read(path, "#2 String\t#1 String\tQuality\nB\tA\t1\n", mrpc) == [(["A", "B"], 1)]
    with pytest.raises(InputError, match="line 2: the row has 4"):
        read(path, "h\n1\t2\t3\tA\n", mrpc)
    with pytest.raises(InputError, match="line 2: the row has 4"):
        read(path, "Quality\t#1 String\t#2 String\n1\tA\ta\tB\n", mrpc)
    with pytest.raises(InputError, match="line 2: the label ''"):
        read(path, "sentence1\tsentence2\tx\tlabel\nA\tB\t1\t\n", glue.TASKS["wnli"].train)
    with pytest.raises(InputError, match="line 1: this is an example"):
        read(path, "0\t2\t3\tA\tB\n", glue.TASKS["mrpc"].predict)
    with pytest.raises(InputError, match="line 1: this is an example"):
        read(path, "1\t2\t3\tA\tB\n", mrpc)


@given(st.integers(0, 30), st.integers(1, 30), st.integers(5, 40))
def test_a_long_pair_loses_the_end_of_its_longer_text(first, second, length):
    left, right = list(range(first)), list(range(second))
    found = text._cut([left.copy(), right.copy()], length)
    while len(left) + len(right) > length - 3:
        (left if len(left) > len(right) else right).pop()
    assert found == [left, right]


@pytest.mark.parametrize("seed", range(5))
def test_f1_and_matthews_correlation_over_batches(seed):
    said, actual, weights = np.random.default_rng(seed).integers(0, 2, (3, 2, 20))
    said *= seed > 0  # With one side constant, the correlation is 0 and not NaN.
    with tf.Graph().as_default(), tf.Session() as session:
        batch = tf.placeholder(tf.int32, [3, None])
        values, updates = zip(
            *(f(*tf.unstack(batch)) for f in (metrics.f1, metrics.correlation)), strict=True
        )
        session.run(tf.local_variables_initializer())
        for part in zip(said, actual, weights, strict=True):
            session.run(updates, {batch: part})
        found = session.run(values)
    (tn, fn), (fp, tp) = (
        [weights[(said == s) & (actual == a)].sum() for a in (0, 1)] for s in (0, 1)
    )
    spread = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    assert found == pytest.approx(
        (2 * tp / (2 * tp + fp + fn), (tp * tn - fp * fn) / (spread or 1))
    )


def test_json_may_be_one_long_line(tmp_path):
    from harness.storage import files

    (tmp_path / "a.json").write_text(json.dumps({"x": "a" * files.MAX_LINE_CHARACTERS}))
    assert files.read_json_object(tmp_path / "a.json", "", 1 << 25).keys() == {"x"}
