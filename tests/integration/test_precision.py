"""Mixed precision, loss scaling, and the configuration chosen for each kind of hardware."""

import numpy as np
import pytest

from tests.support.jobs import make_examples, write_examples


@pytest.mark.parametrize(
    ("flags", "state", "bound"),
    [
        (["--manual_fp16"], {"loss_scale", "good_steps", "bad_steps"}, 0.02),
        (["--amp", "--amp_dtype=float16"], {"current_loss_scale", "good_steps"}, 0.02),
        (["--amp", "--amp_dtype=bfloat16"], set(), 0.1),
    ],
)
def test_half_precision_follows_the_float32_curve(trained, flags, state, bound):
    trained.run(*flags, "--init_loss_scale=256", "--do_eval", out="half")
    half, full = trained.output("half"), trained.out
    assert (
        0 < np.abs(np.subtract(half.column("total_loss"), full.column("total_loss"))).max() < bound
    )
    assert half.results()["loss"] == pytest.approx(full.results()["loss"], abs=bound)
    assert half.tensors().keys() - full.tensors().keys() == state
    assert all(x.dtype == np.float32 for name, x in half.tensors().items() if "/" in name)


def test_overflows_lower_the_scale_and_do_not_count_as_steps(job):
    flags = job.flags("--amp", "--amp_dtype=float16", "--num_accumulation_steps=2")
    ((report,),) = job.observe({"flags": flags})
    scale = job.out.column("loss_scaler")[-1]
    assert job.out.column("step") == list(range(1, 13))
    assert isinstance(scale, int) and scale < 2**24
    assert len(report["batches"]) == 2 * (12 + 32 - np.log2(scale))


def test_overflows_that_no_scale_cures_end_the_run(job):
    hopeless = [{**x, "masked_lm_weights": [3e38, -3e38, 0.0]} for x in make_examples(4)]
    write_examples(job.root / "bad/part-0", hopeless)
    job.attempt("--manual_fp16", f"--input_files_dir={job.root / 'bad'}").fails("is not finite")
