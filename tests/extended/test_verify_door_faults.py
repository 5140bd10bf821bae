"""harness.verify finds a fault behind each door. tests/integration has the jobs without it."""

from tests.support import doors


def test_gradients_that_harness_train_makes_too_large_are_found(tmp_path):
    fault = f"--post_allreduce_callbacks={doors.CODE}:too_large"
    result, _ = doors.verify(tmp_path, doors.train(tmp_path, fault), "different")
    result.says("update 1", "1% off")


def test_another_dropout_rate_in_the_original_bert_is_found(tmp_path, old_python):
    words = doors.bert(tmp_path, old_python, "--planted=dropout")
    result, _ = doors.verify(tmp_path, words, "different")
    result.says("update 1", "the loss is", "--dialect")
