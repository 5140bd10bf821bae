"""Old command lines and flagfiles."""

import contextlib
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError, app
from harness.cli import arguments, flagfile
from harness.models.bert.pretrain.flags import define_flags


def parse(*words):
    return app.parse(define_flags, words)


def parse_file(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return parse(f"--flagfile={path}")


@contextlib.contextmanager
def refused(*phrases):
    with pytest.raises(InputError) as caught:
        yield
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--do_train", True),
        ("--do_train False", False),
        ("--do_train=false", False),
        ("--do-train True", True),
        ("-do_train", True),
        ("--do_train --nodo_train", False),
        ("--do_train --no-do-train", False),
        ("--do_train=0 --do_train", True),
        ("--do_train --seed 3", True),
    ],
)
def test_boolean_spellings(line, expected):
    assert parse(*line.split()).do_train is expected


def test_hyphens_aliases_and_the_last_value():
    flags = parse("--train-batch-size", "x", "--train-batch-size", "4", "--save_checkpoint_steps=9")
    assert (flags.train_batch_size, flags.save_checkpoints_steps) == (4, 9)
    assert (
        parse("--save_checkpoint_steps=9", "--save_checkpoints_steps=3").save_checkpoints_steps == 3
    )
    assert parse("--herring", "").herring
    assert parse("--optimizer_type=LAMB").optimizer_type == "lamb"


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("init_checkpont", "init_checkpoint"),
        ("Learning-Rate", "learning_rate"),
        ("apm", "amp"),
        ("nouse_xal", "use_xla"),
        ("warmup_steps", "num_warmup_steps"),
        ("batch_size", "eval_batch_size|train_batch_size"),
    ],
)
def test_a_slip_for_a_known_flag_is_refused_unless_undefok_lists_it(slip, meant):
    with pytest.raises(InputError, match=rf"no flag --{slip}\b.*--({meant})\b"):
        parse(f"--{slip}=1")
    assert parse(f"--{slip}=1", "--seed=1", f"--undefok=other,{slip}").seed == 1


@given(st.data())
def test_no_slip_of_one_letter_in_a_long_name_goes_unnoticed(data):
    names = set(parse())
    name = data.draw(st.sampled_from(sorted(name for name in names if len(name) > 4)))
    place = data.draw(st.integers(1, len(name) - 1))
    slip = (
        name[:place] + data.draw(st.sampled_from(["", "q", "q" + name[place]])) + name[place + 1 :]
    )
    if slip not in names:
        with pytest.raises(InputError, match=f"no flag --{slip}"):
            parse(f"--{slip}=1")


def test_a_launchers_flags_and_tpu_flags_warn(logged):
    theirs = ("--local_rank", "3", "--job-dir=x", "--task_index=0", "--sagemaker_program=a.py")
    flags = parse(*theirs, "--use_tpu", "--tpu_name", "x", "--nouse_tpu", "--seed=1")
    assert flags.seed == 1
    for phrases in (("unknown flag", "--local_rank", "ignored"), ("--tpu_name", "ignored", "TPU")):
        assert any(all(phrase in line for phrase in phrases) for line in logged.messages)


@pytest.mark.parametrize(
    ("line", "phrases"),
    [
        ("--train_batch_size=0", ("--train_batch_size=0", "not valid")),
        ("--train_batch_size -4", ("--train_batch_size=-4", "not valid")),
        ("--learning_rate=nan", ("--learning_rate=nan", "not valid")),
        ("--learning_rate=0,1", ("--learning_rate=0,1", "not valid")),
        ("--optimizer_type=sgd", ("--optimizer_type=sgd", "lamb, adam")),
        ("--do_train maybe", ("--do_train", "true or false", "maybe")),
        ("--output_dir --do_train", ("--output_dir", "needs a value")),
        ("--input_file a b", ("'b'", "not a flag", "pattern")),
        ("--flagfile=absent.flags", ("cannot read", "absent.flags")),
    ],
)
def test_bad_values_name_the_flag(line, phrases):
    with refused(*phrases):
        parse(*line.split())


@pytest.mark.parametrize(
    "text",
    [
        "--output_dir=my run\n--seed=3\n--do_train",
        "# note\n\n// note\n  --output_dir = my run  \n--seed 3 # why\n--do_train True\n\n",
        "--output_dir='my run' \\\n  --seed=\"3\" \\\n  --do_train \\\n",
        '--output_dir "my run" --seed=3 --do_train',
        "--output_dir \\\n  'my run' \\ # note\n--seed\t3\\\n--do_train",
        "--output_dir=\u201cmy run\u201d\n--seed=\u00a03\n--do_train",
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flagfiles_as_people_save_them(tmp_path, text, newline, encoding):
    flags = parse_file(tmp_path / "a b.flags", text.replace("\n", newline), encoding)
    assert (flags.output_dir, flags.seed, flags.do_train) == ("my run", 3, True)


@given(st.text(string.ascii_letters + " '#=-\\$`;é", min_size=1))
def test_a_quoted_value_is_kept_to_the_letter(tmp_path, value):
    flags = parse_file(tmp_path / "f", f'--output_dir="{value}" \\\n--seed=1')
    assert (flags.output_dir, flags.seed) == (value, 1)


@given(st.lists(st.sampled_from(["--seed", "--x", "=", " ", "\n", '"', "'", "\\", "#", "1", "\0"])))
def test_any_flagfile_is_read_or_refused_by_name(tmp_path, pieces):
    try:
        seed = parse_file(tmp_path / "f", "".join(pieces)).seed
    except InputError as error:
        assert str(tmp_path / "f") in str(error)
    else:
        assert seed is None or set(str(seed)) == {"1"}


def test_nested_flagfiles_apply_in_order_and_find_their_neighbours(tmp_path):
    (tmp_path / "model.json").touch()
    (tmp_path / "inner").write_text("--seed=1\n--train_batch_size=2\n--bert_config_file=model.json")
    flags = parse_file(tmp_path / "outer", "--train_batch_size=9\n--flagfile=inner\n--seed=5")
    assert (flags.seed, flags.train_batch_size) == (5, 2)
    assert flags.bert_config_file == str(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("--flagfile=f", ("includes itself",)),
        ("--seed=1\nseed=2", ("line 2", "'seed=2'", "not a flag")),
        ("--output_dir='x", ("line 1", "quote", "never closed")),
        ("\n--seed=x", ("line 2", "--seed=x", "not valid")),
        ("#" * (flagfile.MAX_BYTES + 1), ("over the limit",)),
    ],
    ids=range(5),
)
def test_bad_flagfiles(tmp_path, text, phrases):
    with refused(str(tmp_path / "f"), *phrases):
        parse_file(tmp_path / "f", text)


def test_nesting_has_a_limit(tmp_path):
    for level in range(arguments.MAX_NESTING + 1):
        (tmp_path / str(level)).write_text(f"--flagfile={level + 1}")
    with refused("--flagfile", "nested", "16 deep"):
        parse(f"--flagfile={tmp_path / '0'}")
