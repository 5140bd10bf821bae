"""harness.verify catches small faults against TensorFlow 1.15, and passes the jobs without them.

tests/extended/test_more_verify_faults.py has further faults, and the other jobs' seeds.
"""

import pytest

from tests.support import faults
from tests.support.faults import Fault

pytestmark = pytest.mark.xdist_group("verify_faults")

# The bias before the batch norm has no gradient, and so shows no fault in its optimizer.
TRUNK = r"(stem/kernel|norm/(gamma|beta)|(inner|outer)/(kernel|bias))"
STATISTICS = r"norm/moving_.*"
RESIDUAL = r"(inner|outer)/kernel"

FAULTS = [
    Fault("convnet", {"rate": 0.101}, 1, TRUNK, "momentum.apply", ("learning_rate", "0.101")),
    Fault(
        "convnet",
        {"weight_decay": 0},
        1,
        r"\w+/kernel(/Momentum|/Adam)?",
        "S.weight_decay",
        ("on the reference 0.0001",),
    ),
    Fault("convnet", {"adam_epsilon": 1e-7}, 1, r"head/\w+", "adam.apply", ("Adam/epsilon",)),
    Fault("convnet", {"norm_momentum": 0.99}, 1, STATISTICS, "norm(hidden", ("233%",)),
    Fault("convnet", {"clips_each_tensor": True}, 1, None, "clip_by_norm"),
    Fault(
        "convnet", {"initializer_seed": 1}, None, "outer/kernel", None, ("draw of inner/kernel",)
    ),
    Fault("convnet", {"norm_epsilon": 1e-3}, 1, None, "norm(hidden", ("FusedBatchNorm",)),
    Fault("convnet", {"nesterov": False}, 1, TRUNK, "momentum.apply", ("ApplyMomentum",)),
    Fault("convnet", {"averages_weights": False}, 1, ".*Average", None, ("not under harness",)),
    Fault("convnet", {"frozen": "stem"}, 1, None, None, ("stem/kernel changes on the reference",)),
    Fault("convnet", {"initializer_scale": 1}, None, RESIDUAL, None, ("standard deviation 0.08",)),
    Fault("convnet", {"initializer_kind": "uniform"}, None, RESIDUAL, None, ("starts from",)),
    Fault("convnet", {"pixel_range": 256}, None, "", None, ("input images", "0.9961")),
    Fault("convnet", {"label_shift": 1}, None, "", None, ("input labels", "1 to 10")),
    Fault("convnet", {"label_lag": 1}, None, "", None, ("input labels", "out of step")),
    Fault("tagger", {"epsilon": 1e-7}, 1, r".*(embedding|kernel|lstm/bias)", "apply", ("epsilon",)),
    Fault("tagger", {"dropout": 0.11}, 1, None, "tf.nn.dropout"),
    # The warm-up's first rate is 0, so the first update changes no weight.
    Fault("fine_tuning", {"weight_decay": 0}, 2, "pooler/kernel", "S.weight_decay", ("decay",)),
    Fault("fine_tuning", {"restores": False}, None, "embedding"),
    Fault("fine_tuning", {"feature_shift": 0.0}, None, "", None, ("another range", "0 to 2")),
    Fault("skip_gram", {"step_offset": 1}, 2, "vectors|kernel|bias", "exponential_decay"),
    Fault("skip_gram", {"sums_losses": True}, 1, "vectors|kernel|bias", "minimize", ("32 times",)),
]


@pytest.fixture(scope="module")
def verifier(old_python, tmp_path_factory):
    with faults.verifier(old_python, tmp_path_factory.mktemp("faults")) as started:
        yield started


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_planted_fault_is_found(verifier, fault):
    fault.assert_is_found(verifier.verify(fault.job, **fault.settings))


@pytest.mark.parametrize(
    "job, seed",
    [("tagger", 0), ("fine_tuning", 0), ("skip_gram", 0), *(("convnet", x) for x in range(20))],
)
def test_the_job_without_a_fault_matches(verifier, job, seed):
    faults.assert_matches(verifier.verify(job, seed))
