"""Files with the slips that people and their tools make."""

import os

import pytest

from harness.cli import flagfile
from harness.data import discovery
from harness.data.formats import shards
from harness.data.formats.tables import Table
from harness.errors import InputError
from harness.models.bert.classify.labelled import Columns, LabelledFile
from harness.models.bert.config import BertConfig
from harness.storage import files
from tests.support.logs import report

PLAIN = "text,label\nmeh,bad\nok,good\n"


def examples(tmp_path, content, names=("text", "label")):
    (tmp_path / "t.csv").write_text(content)
    return [list(row.cells) for row in Table(str(tmp_path / "t.csv"), "--file").select(names)]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN + '"Best ever,good\nawful,bad\nfine,good\nscreen is 15",bad\n',
        'label,text\ngood,ok\nbad,meh\ngood,"Best ever\nbad,a screen of 15"\n',
        'text,label\nok,1.5\n"Best,4\nof 15",2\n',
        'text,label\nok, good\n"Best ever, good\n\nof 15", bad\n',
        'text;label;note\nok;good;\n"Best ever;good;\n;;\nof 15";bad;seen\n',
    ],
)
def test_a_stray_quote_is_refused(tmp_path, content):
    with pytest.raises(InputError, match=r"t.csv, line [34]: .*quote opens"):
        examples(tmp_path, content)


@pytest.mark.parametrize("text", ["Well, really\nI would, again", "Well, so\nno", "Hi,\nthanks"])
def test_a_text_of_several_lines_with_commas_is_one_example(tmp_path, text):
    assert examples(tmp_path, f'{PLAIN}"{text}",good\n')[2:] == [[text, "good"]]
    assert examples(tmp_path, f'id,text,label\n7,"{text}",good\n') == [[text, "good"]]


def test_a_repeated_header_is_no_example(tmp_path):
    assert examples(tmp_path, f"{PLAIN}\ufefftext, label\n") == examples(tmp_path, PLAIN)


@pytest.mark.parametrize("slip", ["hm,#N/A", "#REF!,good"])
def test_a_spreadsheets_error_is_refused(tmp_path, slip):
    with pytest.raises(InputError, match=r"line 4: '\w+'.*error #"):
        examples(tmp_path, f"{PLAIN}{slip}\n")


def test_a_class_of_one_row_is_warned_of(tmp_path, logged):
    (tmp_path / "t.csv").write_text(PLAIN + "meh,bad\nok,good\n" * 20 + "hm,goood\n")
    LabelledFile(
        Table(str(tmp_path / "t.csv"), "--file"), Columns(("text", "label"), True)
    ).labels()
    assert "line 44: the label 'goood' becomes a class" in logged.text


def flags_of(tmp_path, content):
    (tmp_path / "f").write_bytes(content.encode())
    return {flag.name: flag.value for flag in flagfile.read(tmp_path / "f", "--flagfile")}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("--a=run  // first try", {"a": "run"}),
        ('--a="run" // first try', {"a": "run"}),
        ("--a=s3://bucket//run", {"a": "s3://bucket//run"}),
        ("--a=run -b=64", {"a": "run", "b": "64"}),
        ("--a=before \u2013 after", {"a": "before \u2013 after"}),
        ('--a="x > y"', {"a": "x > y"}),
        ("# job\r--a=64\r\n", {"a": "64"}),
    ],
)
def test_a_flagfiles_values_end_where_they_were_meant_to(tmp_path, content, expected):
    assert flags_of(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("\u2013max_seq_length=64", "two plain hyphens"),
        ("\u2014do_train", "two plain hyphens"),
        *((rest, "is for a shell") for rest in ("> log", "2>&1", "| tee log", "&", "&& echo")),
    ],
)
def test_a_dash_or_a_redirection_is_refused(tmp_path, rest, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        flags_of(tmp_path, f"--output_file=r/part {rest}\n")


def test_another_models_config_is_not_read_as_bert_base():
    config = {"model_type": "distilbert", "vocab_size": 30522, "dim": 768, "n_layers": 6}
    with pytest.raises(InputError, match=r"another kind of model \(distilbert\)"):
        BertConfig.checked(config, "config.json")


@pytest.mark.parametrize(
    "noise", [b"caf\xe9\n", b" 10%|## |\r" * 200_000, b"#\b" * 2_000_000], ids=range(3)
)
def test_a_jobs_output_is_reported_whatever_else_it_holds(tmp_path, noise):
    record = b'DLLL {"type": "LOG", "step": [], "data": {"throughput_train": 123.0}}\n'
    (tmp_path / "out.log").write_bytes(noise + b"\n" + record + noise)
    assert "123" in report(tmp_path / "out.log").ok().printed


def test_a_file_over_its_limit_is_refused_unread(tmp_path):
    (tmp_path / "big.json").write_bytes(b"\xff")
    os.truncate(tmp_path / "big.json", 1 << 31)
    with pytest.raises(InputError, match=r"big.json.*limit.*1,073,741,824 bytes"):
        files.read_json_object(tmp_path / "big.json", "the file", 1 << 30)


@pytest.mark.parametrize(
    ("present", "fault"),
    [
        ({"00000-of-00002": 1, "00001-of-00002": 1}, None),
        ({"00001-of-00002": 1, "00002-of-00002": 1}, None),
        ({"00000-of-00003.gz": 1, "00002-of-00003.gz": 1}, "1 of 3 shards are missing"),
        ({"00000-of-00002": 1, "00001-of-00002": 0}, None),
        ({"00000-of-00002": 1 << 20, "00001-of-00002": 0}, "1 of 2 shards are empty"),
        ({"00000-of-00001": 1, "00000-of-00002": 1, "00001-of-00002": 1}, "sets of 1 and of 2"),
    ],
)
def test_a_set_of_shards_that_is_not_whole_is_found(tmp_path, present, fault):
    for name in present:
        (tmp_path / f"part-{name}").touch()
    sizes = {f"{tmp_path}/part-{name}": size for name, size in present.items()}
    missing = discovery.missing_shards(sizes)
    found = discovery.describe_missing(missing) if missing else discovery.describe_mixed_sets(sizes)
    assert fault in found if fault else not found


def test_shards_that_a_pattern_leaves_out_are_not_missing(tmp_path):
    (tmp_path / "part-1-of-2").touch()
    assert not discovery.missing_shards({f"{tmp_path}/part-0-of-2": 1})


@pytest.mark.parametrize(("before", "after"), [(4, 2), (None, 2), (2, None)])
def test_another_number_of_shards_is_refused_beside_the_old_ones(tmp_path, before, after):
    for path in shards.shard_paths(str(tmp_path / "part"), before, []):
        path.touch()
    assert shards.shard_paths(str(tmp_path / "part"), before, [])
    with pytest.raises(InputError, match=r"--output_file.*earlier set"):
        shards.shard_paths(str(tmp_path / "part"), after, [])
