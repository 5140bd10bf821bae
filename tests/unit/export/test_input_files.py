"""The files from which `harness.predict` and calibration read a graph's own inputs."""

import json

import numpy as np
import pytest

from harness.data.formats import example
from harness.errors import InputError
from harness.export import input_files
from harness.export.features import Feature
from harness.export.input_files import Inputs

MIXED = Inputs(
    {"a": ("float32", [None, 2]), "b": ("string", [None]), "c": ("int32", [None, None])},
    {"c": "ids"},
)


def read(tmp_path, inputs, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    batches = inputs.read(str(tmp_path / name), "the input")
    return [
        {key: value[0].tolist() if value.ndim > 1 else value[0] for key, value in x.items()}
        for x in batches
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.csv", 'ids,other,B,a\r\n3 4 5,,"größe, 1","[1, 2.5]"\r\n'),
        ("x.csv", "a;b;c\n1 2.5;größe, 1;3 4.0 5\n\n"),
        ("x.tsv", "a\tb\tids\n1 2.5\tgröße, 1\t[3,4,5]"),
        ("x.jsonl", '{"a": [1, 2.5], "b": "größe, 1", "ids": [3, 4, 5]}\r\n'),
        ("x.jsonl", '{"a": "1 2.5", "b": {"b64": "Z3LDtsOfZSwgMQ=="}, "c": [3, 4, 5]}'),
    ],
)
def test_one_row_in_every_form(tmp_path, name, text, encoding):
    expected = {"a": [1, 2.5], "b": "größe, 1".encode(), "c": [3, 4, 5]}
    assert read(tmp_path, MIXED, name, text.encode(encoding)) == [expected]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": None}, "'a' is missing"),
        ({"a": [1, 2, 3]}, "'a' must be float32 of shape \\[2\\]"),
        ({"a": [1, "nan"]}, "not finite"),
        ({"ids": [1.5]}, "1.5 is not an integer"),
        ({"ids": [2**31]}, "2147483648 .* range of int32"),
        ({"ids": [[1], [2, 3]]}, "different lengths"),
        ({"b": {"text": 1}}, "'b' must be string"),
    ],
)
def test_a_bad_value_is_named_with_its_line(tmp_path, change, message):
    good = {"a": [1, 2], "b": "x", "ids": [1]}
    with pytest.raises(InputError, match=f"x.jsonl, line 2: .*{message}"):
        read(tmp_path, MIXED, "x.jsonl", f"{json.dumps(good)}\n{json.dumps(good | change)}")


def test_a_single_input_takes_the_whole_row(tmp_path):
    inputs = Inputs({"x": ("float32", [None, 3])})
    assert read(tmp_path, inputs, "x.csv", "length,width,weight\n1,2,3\n") == [{"x": [1, 2, 3]}]
    with pytest.raises(InputError, match="line 1: this is not a header"):
        read(tmp_path, inputs, "x.csv", "1,2.5,-3e1\n4,5,6\n")


def test_examples_are_built_as_the_parser_wants_them(tmp_path):
    features = [
        Feature("age", "float32", [1], [7.0]),
        Feature("job", "string", None),
        Feature("n", "int64", [1]),
    ]
    inputs = Inputs({"in": ("string", [None])}, features=features, examples="in")
    first, second = read(tmp_path, inputs, "x.csv", "job,age,n\nTruck driver,,1\n,2,3\n")
    assert example.decode(first["in"]) == {
        "age": ("float", [7]),
        "job": ("bytes", [b"Truck driver"]),
        "n": ("int64", [1]),
    }
    assert not example.decode(second["in"]).get("job", (0, []))[1]
    with pytest.raises(InputError, match="'n' is missing"):
        read(tmp_path, inputs, "x.jsonl", "{}")
    with pytest.raises(InputError, match=r"x\.bin.*a TFRecord file"):
        read(tmp_path, inputs, "x.bin", "These are no records at all.")


@pytest.mark.parametrize("seed", range(5))
def test_joining_keeps_every_row_in_order_and_pads_none(seed):
    random = np.random.default_rng(seed)
    rows = [{"x": random.random((1, random.integers(1, 3)))} for _ in range(40)]
    batches = list(input_files.joined(rows, 3))
    assert max(len(batch["x"]) for batch in batches) == 3
    assert [x.tolist() for batch in batches for x in batch["x"]] == [
        row["x"][0].tolist() for row in rows
    ]
