"""harness.verify compares harness.train and the BERT programs with what they replace.

The same jobs with a fault take twice the runs, and are in tests/extended.
"""

import pytest

from tests.support import doors


def test_harness_train_matches_its_plain_estimator(tmp_path):
    result, _ = doors.verify(tmp_path, doors.train(tmp_path), "match")
    result.says("2 of 2 trained", "--num_accumulation_steps was left out")


def test_bert_matches_an_original_script(tmp_path, old_python):
    result, _ = doors.verify(tmp_path, doors.bert(tmp_path, old_python), "match")
    result.says("30 of 30 trained", "Dropout was off", "original's norm")


ORIGINAL = f"--original={doors.SMALL_BERT}"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-m", "harness.bert_squad"], ["--original=", "replaces"]),
        (["-m", "harness.resnet"], ["No other program"]),
        ([ORIGINAL, "-m", "harness.train"], ["--original", "needs none"]),
        (["--original=absent.py", "-m", "harness.bert_pretrain"], ["absent.py"]),
        ([ORIGINAL, "-m", "harness.bert_pretrain", "--learning_rat=1"], ["--learning_rate"]),
        ([ORIGINAL, "-m", "harness.bert_pretrain", "--use_fp16"], ["--use_fp16", "float32"]),
        (["-m", "harness.train", "--model=examples.spirals:MODEL"], ["--input_fn", "Model"]),
        (["-m", "harness.train", "--model_dir=s3://bucket/run"], ["--output_dir", "URL"]),
        (["--recording=old.zip", "-m", "harness.train"], ["--recording", "harness.legacy"]),
    ],
)
def test_what_has_no_reference_is_refused(tmp_path, words, expected):
    doors.attempt(tmp_path, words).fails(*expected)
