"""What a plain model_fn gets around its own train op: accumulation, float16 and resuming."""

import json
import sys
import zipfile

import numpy as np
import pytest

from tests.support.own_jobs import PlainJob
from tests.support.processes import horovodrun, python

CODE = "tests.support.plain_code"
WEIGHTS = ("table", "first", "second")
RACING = {"model": "model_fn", "input_fn": "input_fn"}


class Job(PlainJob):
    model = f"--model={CODE}:model_fn"

    def inputs(self):
        return (f"--input_fn={CODE}:in_order",)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def code(**names):
    return [f"--{flag}={CODE}:{name}" for flag, name in names.items()]


def params(**values):
    return f"--params={json.dumps(values)}"


def assert_same_weights(one, other, tolerance=1e-6):
    for name in WEIGHTS:
        np.testing.assert_allclose(one.tensors()[name], other.tensors()[name], atol=tolerance)


@pytest.mark.parametrize("optimizer", ["Adagrad", "Adam"])
def test_four_micro_batches_give_the_update_of_one_batch_four_times_the_size(job, optimizer):
    common = (params(optimizer=optimizer, parts=2), "--train_steps=6")
    job.run(*common, "--batch_size=32", out="whole")
    job.run(*common, "--batch_size=8", "--num_accumulation_steps=4")
    assert_same_weights(job.out, job.output("whole"), 1e-5)
    assert job.out.steps() == [6]
    assert job.out.column("total_loss") == pytest.approx(
        job.output("whole").column("total_loss"), abs=1e-5
    )


@pytest.mark.ranks
def test_accumulation_and_float16_on_two_ranks_equal_one(job):
    job.run("--train_steps=1", out="start")
    flags = (f"--init_checkpoint={job.root / 'start'}", "--train_steps=4", "--manual_fp16")
    job.run(*flags, "--batch_size=32", "--static_loss_scale=64", out="whole")
    job.attempt_ranks(2, *flags, "--num_accumulation_steps=2", "--init_loss_scale=1000000000").ok()
    assert job.out.steps() == [4] and job.out.tensors()["loss_scale"] < 1e9
    job.attempt_ranks(
        2, *flags, "--num_accumulation_steps=2", "--static_loss_scale=64", out="same"
    ).ok()
    assert_same_weights(job.output("same"), job.output("whole"), 2e-3)


def test_an_overflow_changes_nothing_but_the_loss_scale(job):
    # With one batch for ever, skipped batches leave no trace.
    flags = (params(optimizer="Adam"), "--batch_size=256", "--train_steps=3")
    float16 = (*flags, "--amp", "--amp_dtype=float16", "--save_summary_steps=1")
    job.run(*float16).says("float16 with loss scaling")
    scale = int(job.out.tensors()["current_loss_scale"])
    assert 1 < scale < 2**30 and job.out.column("step") == [1, 2, 3]
    job.run(*float16, f"--static_loss_scale={scale}", out="steady")
    found, steady = job.out.tensors(), job.output("steady").tensors()
    assert found["beta1_power"] == steady["beta1_power"] == pytest.approx(0.9**4)
    assert_same_weights(job.out, job.output("steady"), 1e-4)
    job.run(*flags, out="float32")
    wide = job.output("float32").column("total_loss")
    assert job.out.column("total_loss") != wide
    assert job.out.column("total_loss") == pytest.approx(wide, abs=5e-3)


def test_what_waits_for_a_skipped_write_still_has_a_value(job):
    flags = ("--manual_fp16", "--save_summary_steps=1", "--train_steps=2")
    job.run(*code(model="with_summaries_behind_writes"), *flags)
    assert job.out.tensors()["loss_scale"] < 2**30
    assert np.isfinite(job.out.column("total_loss")).all() and job.out.steps() == [2]


def test_callbacks_see_its_gradients(job):
    flags = (params(optimizer="GradientDescent"), "--train_steps=1")
    job.run(*flags, out="whole")
    job.run(*flags, *code(pre_allreduce_callbacks="halved"), out="half")
    job.run(*flags, *code(pre_allreduce_callbacks="halved", post_allreduce_callbacks="halved"))
    whole, half, quarter = (job.output(x).tensors()["second"] for x in ("whole", "half", "out"))
    assert np.abs(whole - half).max() > 1e-3
    np.testing.assert_allclose(whole - half, 2 * (half - quarter), atol=1e-6)


def resumed_is_whole(job, *flags, ranks=1):
    flags = (*flags, "--train_steps=30", "--save_checkpoints_steps=10")
    run = (
        job.run
        if ranks == 1
        else lambda *words, **out: job.attempt_ranks(ranks, *words, **out).ok()
    )
    first = run(*flags, out="whole")
    job.copy_run("whole", "out", last_step=10)
    run(*flags)
    return job.out.bits() == job.output("whole").bits(), first


@pytest.mark.parametrize("extra", [(), ("--num_accumulation_steps=3", "--manual_fp16")])
def test_it_resumes_bit_for_bit_with_shuffling_and_dropout(job, extra):
    flags = (*code(model="with_dropout", input_fn="shuffled"), params(parts=3), *extra)
    is_equal, first = resumed_is_whole(job, *flags)
    assert is_equal and "warning" not in first.output


@pytest.mark.ranks
def test_each_rank_resumes_its_own_state_and_gets_the_tables(job):
    assert resumed_is_whole(job, *code(model="with_dropout", input_fn="shuffled"), ranks=2)[0]
    job.run(*code(model="with_dropout", input_fn="shuffled"), "--train_steps=31").says(
        "begins again", "ranks has changed"
    )
    flags = code(model="with_table", eval_input_fn="once")
    job.attempt_ranks(2, *flags, "--train_steps=3", out="table").ok()
    job.attempt_ranks(2, *flags, "--train_steps=6", "--eval_every_steps=2", out="table").ok()
    assert job.output("table").results()["seen"] == 6
    assert [x["eval_seen"] for x in job.output("table").updates("eval_seen")] == [4, 6]


def test_dropout_draws_what_tensorflows_own_ops_would():
    from harness.compat import after_tracing, tf
    from harness.graph_edits import rules
    from harness.graph_edits.random_ops import SavedRandomOps

    def draws(is_adopted):
        with tf.Graph().as_default(), tf.Session() as session:
            tf.set_random_seed(3)
            size, random_ops = tf.placeholder(tf.int32, []), SavedRandomOps()
            with after_tracing(random_ops.edit_function if is_adopted else lambda *_: None):
                kinds = (tf.random_uniform, tf.random_normal, tf.truncated_normal)
                found = [tf.identity(kind([size, 3])) for kind in kinds]
                found.append(tf.identity(tf.random_uniform([size], 2, 99, tf.int64)))
                found.append(tf.cond(size > 2, lambda: tf.random_normal([size]), lambda: 0.0))
            if is_adopted:
                rules.apply(session.graph, [random_ops])
                random_ops.finish()
                random_ops.start(session, [])
            values = [session.run(found, {size: n}) for n in (5, 1, 300, 7)]
            counted = [state[0] for state in random_ops.states(session)] if is_adopted else []
            return np.concatenate([np.ravel(x) for run in values for x in run]), counted

    found, counted = draws(True)
    np.testing.assert_array_equal(found, draws(False)[0])
    assert len(counted) == 5 and all(counted)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"input_fn": "generated"}, "--input_fn cannot be saved"),
        ({"input_fn": "augmented"}, "state of its functions"),
        ({"model": "with_shuffle"}, "RandomShuffle cannot be saved"),
    ],
)
def test_the_log_says_what_a_resume_would_lack(job, names, words):
    job.run(*code(**names), "--train_steps=2").says(words)


@pytest.mark.parametrize(("name", "extra"), [("generated", ()), ("augmented", ("--replay_input",))])
def test_replaying_makes_up_for_it(job, name, extra):
    assert resumed_is_whole(job, *code(input_fn=name), *extra)[0]


def test_new_files_and_an_ended_input_are_read_from_their_start(job, tmp_path):
    (path := tmp_path / "day.txt").write_text("1\n2\n3\n" * 20)
    flags = (*code(input_fn="from_file"), params(file=str(path)))
    job.run(*flags, "--train_steps=2")
    assert "begins again" not in job.run(*flags, "--train_steps=3").output
    path.write_text("100\n101\n" * 3)
    job.run(*flags, "--train_steps=4").says("its files have changed")

    flags = (*code(input_fn="once"), "--batch_size=64")
    job.run(*flags, "--train_steps=4", out="passes")
    job.run(*flags, "--train_steps=99", out="passes").says("had ended", "ended at step 8")
    job.run(*flags, "--train_steps=99", out="passes").says("ended at step 12")


def test_a_damaged_or_newer_file_of_ranks(job):
    job.run("--train_steps=2")
    path = job.out / "model.ckpt-2.ranks"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("ranks.json", '{"version": 3}')
    job.attempt("--train_steps=3").fails("Upgrade harness")
    path.write_bytes(path.read_bytes()[:40])
    job.run("--train_steps=3", "--keep_checkpoint_max=1").says("ranks is damaged")
    assert not path.exists()


@pytest.mark.ranks
def test_evaluation_is_split_only_where_that_gives_the_same_results(job):
    flags = (*code(eval_input_fn="once"), "--batch_size=24", "--train_steps=3")
    job.run(*flags)
    alone = job.out.results()
    split = job.attempt_ranks(2, *flags, "--do_eval").ok()
    assert "Every rank evaluates" not in split.output
    assert job.out.results() == pytest.approx(alone)
    timing = [x["data"] for x in job.out.log() if x.get("step") == "TIMING"]
    assert timing[-1]["examples"] == timing[-2]["examples"] - 24  # Each rank's first is not timed.

    whole = job.attempt_ranks(2, *flags, *code(model="with_maximum"), "--do_eval").ok()
    whole.says("Every rank evaluates", "merely add")
    assert job.out.results()["most"] == pytest.approx(
        np.random.default_rng(0).normal(size=(256, 4)).max()
    )


@pytest.mark.ranks
def test_keras_metrics_are_added_up_by_name(job):
    pytest.importorskip("tf_keras")
    flags = job.flags(
        *code(model="with_heads_metrics", eval_input_fn="once"), "--tf1", "--train_steps=3"
    )
    python("harness.train", *flags).ok()
    alone = job.out.results()
    program = (sys.executable, "-m", "harness.train", *flags, "--do_eval")
    assert "Every rank" not in horovodrun("--gloo", "-np", 2, *program).result().ok().output
    assert job.out.results() == pytest.approx(alone, abs=1e-6) and len(alone) > 8


def test_an_estimator_warm_starts_what_it_names_into_other_partitions(job):
    job.run(params(parts=2), "--train_steps=5", out="old")
    flags, old = (*code(model="warm"), "--train_steps=1"), job.output("old").tensors()
    job.run(*flags, env={"WARM": str(job.root / "old")}).says("Warm-starting")
    moved = {name: np.abs(job.out.tensors()[name] - old[name]).max() for name in WEIGHTS}
    assert max(moved["table"], moved["first"]) <= 0.1 < moved["second"]  # Adagrad's step is less.
    job.attempt(*flags, out="other", env={"WARM": "nowhere"}).fails("warm_start_from", "nowhere")
    job.run(
        params(parts=5), f"--init_checkpoint={job.root / 'old'}", "--train_steps=1", out="all"
    ).says("7 loaded, 0 new, 0 unused")


def test_an_update_in_two_stages_is_not_accumulated(job):
    flags = (*code(model="in_two_stages"), "--train_steps=1")
    job.attempt(*flags, "--num_accumulation_steps=2").fails(
        "--num_accumulation_steps", "another gradient"
    )
    job.run(*flags, "--manual_fp16", "--init_loss_scale=8")


def test_a_full_disk_is_not_called_a_lack_of_memory(job):
    result = job.attempt(*code(model="with_full_disk"), "--train_steps=1")
    result.fails("/dev/full: No space left", status=1)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"serving_input_fn": "without_ids"}, "KeyError: 'ids'"),
        ({"serving_input_fn": "not_a_receiver"}, "returns a dict"),
        ({"serving_input_fn": "serving_input", "model": "with_python"}, "calls Python"),
        ({"serving_input_fn": "serving_input", "model": "with_other_names"}, "does not make"),
    ],
)
def test_an_export_that_cannot_work_is_refused_before_training(job, names, words):
    job.attempt(*code(**names), "--train_steps=1").fails("--serving_input_fn", words)
    assert not job.out.steps()


def test_the_update_reads_the_step_before_its_increment(job):
    names = (f"--{flag}=tests.support.racing_code:{name}" for flag, name in RACING.items())
    job.run(*names, "--train_steps=3")
    assert job.out.tensors()["total"] == 0 + 1 + 2
