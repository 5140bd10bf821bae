"""The planted faults and the seeds of harness.verify for which CI has no time."""

import pytest

from tests.integration.test_verify_faults import FAULTS, STATISTICS, verifier
from tests.support import faults
from tests.support.faults import Fault

__all__ = ["verifier"]

pytestmark = pytest.mark.xdist_group("more_verify_faults")

MORE_FAULTS = [
    Fault("convnet", {"updates_statistics": False}, 1, STATISTICS, None, ("not under harness",)),
    Fault("convnet", {"average_decay": 0.9999}, 1, ".*Average", "S.average_decay"),
    Fault("convnet", {"momentum": 0.899}, 1, r"(?!head|stem/bias)\w+/(?!moving)\w+", "momentum."),
    Fault("tagger", {"beta2": 0.998}, 1, r".*(embedding|kernel|lstm.bias|Adam_1|2_power)", "apply"),
    Fault("tagger", {"clips_each_tensor": True}, 1, None, "clip_by_norm"),
    Fault("tagger", {"forget_bias": 0.0}, 1, None, "dynamic_rnn"),
    Fault("tagger", {"masks_padding": False}, 1, None, "tf.gradients"),
    Fault("tagger", {"rate": 1.01e-3}, 1, r".*(embedding|kernel|bias)", "apply", ("1.01 times",)),
    Fault("fine_tuning", {"step_offset": 1}, 1, r".*(embedding|kernel|bias)", "S.step_offset"),
    Fault("fine_tuning", {"epsilon": 1e-8}, 2, r".*(embedding|kernel|bias)", "S.epsilon"),
    Fault("fine_tuning", {"head_stddev": 0.1}, None, "head/kernel"),
    Fault("fine_tuning", {"batch": 32}, None, "", None, ("shape [32, 8]",)),
    Fault("skip_gram", {"rate": 1.01}, 1, "vectors|kernel|bias", "S.rate", ("1.01 times",)),
    Fault("skip_gram", {"staircase": False}, 2, "vectors|kernel|bias", "exponential_decay"),
]


@pytest.mark.parametrize("fault", MORE_FAULTS, ids=str)
def test_a_planted_fault_is_found(verifier, fault):
    fault.assert_is_found(verifier.verify(fault.job, **fault.settings))


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("fault", FAULTS[:6], ids=str)
def test_a_fault_is_found_with_other_seeds(verifier, fault, seed):
    outcome = verifier.verify(fault.job, seed, **fault.settings)
    assert outcome.verdict.value == "different"
    assert outcome.details["first_different_update"] == fault.update


@pytest.mark.parametrize("seed", range(1, 20))
@pytest.mark.parametrize("job", ["tagger", "fine_tuning", "skip_gram"])
def test_the_job_without_a_fault_matches(verifier, job, seed):
    faults.assert_matches(verifier.verify(job, seed))
