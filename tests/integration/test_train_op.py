"""Updates and losses against an independent NumPy calculation."""

import numpy as np
import pytest

from harness.compat import tf
from harness.optim.schedules import WarmUpThenPolynomial
from tests.support import reference
from tests.support.jobs import (
    LENGTH,
    NO_DROPOUT,
    make_examples,
    only_weights,
    write_checkpoint,
    write_examples,
)

ORDER_FLAGS = {
    "reduce_each": "--noallreduce_post_accumulation",
    "post_accumulation": "--allreduce_post_accumulation",
    "clip_once": "--clip_after_accumulation",
}
PARTS, STEPS, RATE = 2, 2, 0.02


@pytest.fixture
def start(trained):
    """A job without dropout, and the weights that it starts from."""
    weights = only_weights(trained.out.tensors())
    write_checkpoint(trained.root / "start", weights)
    trained.configure(**NO_DROPOUT)
    return trained, weights


def flags_for(job, order, *extra, ranks=1):
    return job.flags(
        f"--init_checkpoint={job.root / 'start'}",
        f"--num_accumulation_steps={PARTS}",
        f"--num_train_steps={STEPS}",
        f"--learning_rate={RATE / ranks}",
        *("--num_warmup_steps=0", "--train_batch_size=2", ORDER_FLAGS[order], *extra),
        out=order,
    )


def assert_matches_numpy(job, weights, reports, order, lamb):
    by_ids = {tuple(features["input_ids"]): features for features in job.examples}
    batches = [
        [reference.as_batch([by_ids[tuple(ids)] for ids in batch]) for batch in ranks]
        for ranks in zip(*(report["batches"] for report in reports), strict=True)
    ]
    updates = [batches[first : first + PARTS] for first in range(0, len(batches), PARTS)]
    rates = [RATE * (1 - step / STEPS) ** (0.5 if lamb else 1) for step in range(STEPS)]
    expected, moments = reference.train(weights, updates, rates, order, lamb)
    found = job.output(order).tensors()
    for name in weights:
        np.testing.assert_allclose(found[f"{name}/adam_m"], moments[name], atol=2e-6, err_msg=name)
        # The key biases have a true gradient of 0, and the optimisers magnify its rounding.
        if not name.endswith("key/bias"):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-4, err_msg=name)
    return np.concatenate([moment.ravel() for moment in moments.values()])


@pytest.mark.parametrize(
    ("order", "optimizer", "xla"),
    [("reduce_each", "lamb", True), ("reduce_each", "adam", False), ("clip_once", "lamb", False)],
)
def test_accumulation_over_different_micro_batches(start, order, optimizer, xla):
    job, weights = start
    flags = flags_for(job, order, f"--optimizer_type={optimizer}", f"--force_xla={xla}")
    (reports,) = job.observe({"flags": flags})
    assert_matches_numpy(job, weights, reports, order, lamb=optimizer == "lamb")


@pytest.mark.ranks
def test_every_order_of_all_reduce_and_clipping_on_two_ranks(start):
    job, weights = start
    runs = job.observe(*({"flags": flags_for(job, o, ranks=2)} for o in ORDER_FLAGS), ranks=2)
    moments = [
        assert_matches_numpy(job, weights, reports, order, lamb=True)
        for order, reports in zip(ORDER_FLAGS, runs, strict=True)
    ]
    # The orders must differ on this data, or the comparison would not tell them apart.
    assert all(np.abs(moments[n] - moments[n - 1]).max() > 1e-3 for n in range(3))


def test_skipping_padding_changes_no_loss_even_on_odd_records(start):
    job, weights = start
    odd = make_examples(8, seed=5)
    odd[0]["input_mask"] = [0] * LENGTH
    odd[1]["input_mask"] = [0, 1] * (LENGTH // 2)
    odd[2].update(input_mask=[1] * 3 + [0] * (LENGTH - 3), masked_lm_positions=[15, 15, 0])
    odd[3].update(masked_lm_weights=[0.0, 0.5, 2.0])
    odd[4].update(input_mask=[1] * 2 + [0] * (LENGTH - 2), masked_lm_weights=[0.0] * 3)
    write_examples(job.root / "eval/part-0", odd)
    for size in (1, 8):
        flags = (f"--init_checkpoint={job.root / 'start'}", f"--eval_batch_size={size}")
        job.run(*flags, "--nodo_train", "--do_eval", out=f"eval{size}")
        batches = [reference.as_batch(odd[first : first + size]) for first in range(0, 8, size)]
        expected = np.mean([reference.loss(reference.single(weights), b) for b in batches])
        # Adding -10000 to every score of the first record leaves float32 three decimals.
        assert job.output(f"eval{size}").results()["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("decay_from", "power", "expected"),
    [
        (1e-4, 1.0, [0, 5e-5, 9e-5, 4.5e-5, 0]),
        (1e-4 / 0.9, 1.0, [0, 5e-5, 1e-4, 5e-5, 0]),
        (1e-4, 0.5, [0, 5e-5, 9.4868e-5, 6.7082e-5, 0]),
    ],
)
def test_schedules(decay_from, power, expected):
    schedule = WarmUpThenPolynomial(1e-4, 10, 100, decay_from, power)
    assert schedule(tf.constant([0, 5, 10, 55, 120])).numpy() == pytest.approx(expected, abs=1e-9)


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_is_applied(job):
    examples = make_examples(40)
    examples[11]["masked_lm_weights"] = [3e38, -3e38, 0.0]
    write_examples(job.data / "part-0", examples)
    job.attempt("--train_batch_size=1", "--num_train_steps=60").fails(
        "gradient of step", "not finite", "learning rate"
    )
    assert job.out.steps() == job.out.column("step")[-1:]
    assert all(np.isfinite(value).all() for value in job.out.tensors().values())
