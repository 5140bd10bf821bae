"""Stopping and starting again, in one process."""

import shutil

import numpy as np
import pytest

from tests.support.jobs import make_examples, only_weights, write_checkpoint, write_examples


@pytest.mark.parametrize(
    ("extra", "stops"),
    [
        (["--num_accumulation_steps=2", "--manual_fp16", "--init_loss_scale={scale}"], [9, 27]),
        (["--force_xla", "--deterministic", "--save_checkpoints_steps=1"], [5]),
    ],
    ids=["among overflows", "compiled"],
)
def test_a_run_stopped_in_a_faster_mode_ends_bit_equal(some_job, extra, stops):
    assert_ends_bit_equal(some_job, extra, stops)


def test_a_run_stopped_in_the_middle_of_updates_ends_bit_equal(any_job):
    assert_ends_bit_equal(any_job, ["--num_accumulation_steps=3"], [1, 7, 3, 17])


def assert_ends_bit_equal(job, extra, stops):
    extra = [flag.format(scale=job.overflowing_scale) for flag in extra]
    pieces = [{"flags": job.flags(*extra), "stop_after": count} for count in [*stops, None]]
    (straight,), *parts = job.observe({"flags": job.flags(*extra, out="straight")}, *pieces)
    assert job.out.bits() == job.output("straight").bits()
    assert job.out.column("total_loss") == job.output("straight").column("total_loss")
    assert [len(report["batches"]) for (report,) in parts[:-1]] == stops
    last = parts[-1][0]["batches"]
    assert 0 < len(last) < len(straight["batches"]) and last == straight["batches"][-len(last) :]


def test_a_seed_is_drawn_recorded_and_reused(job):
    job.observe({"flags": job.flags(seed=None), "stop_after": 5})
    seed = job.out.json()["seed"]
    job.run(seed=None).says(f"Seed {seed}")
    job.run(seed=seed, out="same")
    job.run(seed=None, out="other")
    assert job.output("same").bits() == job.out.bits() != job.output("other").bits()


def test_the_log_is_appended_to_and_repeated_steps_are_told_apart(trained):
    for path in trained.out.path.glob("model.ckpt-12.*"):
        path.unlink()
    with (trained.out / "dllog.json").open("a") as log:
        log.write('DLLL {"timestamp": "17')
    trained.run()
    steps = [(update["attempt"], update["step"]) for update in trained.out.updates()]
    assert steps == [(1, step) for step in range(1, 13)] + [(2, step) for step in range(9, 13)]
    starts = [r["data"]["start_step"] for r in trained.out.log() if r.get("step") == "PARAMETER"]
    assert starts == [0, 8]


def test_switching_accumulation_and_precision_works_and_is_reported(trained):
    half = ["--num_accumulation_steps=2", "--init_loss_scale=64"]
    trained.run(*half, "--manual_fp16", "--num_train_steps=13").says(
        "num_accumulation_steps 1 -> 2", "precision float32 -> float16", "loss_scale, which start"
    )
    trained.run(*half, "--amp", "--amp_dtype=float16", "--num_train_steps=14")
    trained.run("--num_train_steps=15").says("precision float16 -> float32")
    assert trained.out.column("step") == list(range(1, 16))


def test_a_changed_config_is_refused(trained):
    before = trained.out.snapshot()
    trained.configure(num_attention_heads=4)
    trained.attempt("--num_train_steps=20").fails("num_attention_heads 2 -> 4", "--init_checkpoint")
    assert trained.out.snapshot() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 5}, "has shape [8, 12]"),
        ({"num_hidden_layers": 1}, "layer_1/"),
        ({"num_hidden_layers": 3}, "layer_2/"),
    ],
)
def test_without_a_manifest_the_variables_reveal_a_changed_config(trained, change, message):
    for path in trained.out.path.glob("m*.json"):
        path.unlink()
    before = trained.out.snapshot()
    trained.configure(**change)
    trained.attempt("--num_train_steps=20").fails(message)
    assert trained.out.snapshot() == before


def test_changed_files_are_reported(trained):
    write_examples(trained.data / "part-2", make_examples(3))
    trained.run("--num_train_steps=13").says("no data position", "files have changed")


def test_output_dir_overrides_init_checkpoint_and_gives_both_steps(trained):
    result = trained.run(f"--init_checkpoint={trained.out}/model.ckpt-4", "--num_train_steps=13")
    result.says("(step 12) overrides --init_checkpoint", "model.ckpt-4 (step 4)")


def test_a_finished_job_changes_nothing(trained):
    before = trained.out.snapshot()
    trained.run("--do_eval").says("Training is complete")
    assert trained.out.snapshot() == before
    (trained.out / "eval_results.txt").unlink()
    trained.run("--do_eval")
    assert trained.out.results()["global_step"] == 12


def test_init_checkpoint_reports_what_it_loaded(trained):
    weights = only_weights(trained.out.tensors())
    encoder = {name: value for name, value in weights.items() if name.startswith("bert/")}
    write_checkpoint(trained.root / "start", {**encoder, "output_weights": np.ones((2, 8), "f")})
    flags = (f"--init_checkpoint={trained.root}/start.index", "--num_train_steps=1")
    trained.run(*flags, "--verbose_logging", out="new").says(
        "39 loaded, 7 new, 1 unused",
        "cls/predictions/output_bias",
        "Unused weights",
        ": output_weights",
        "bert/pooler/dense/bias:0, shape = (8,), *INIT_FROM_CKPT*",
    )
    # The first update has a rate of 0.
    found = trained.output("new").tensors(step=1)
    assert all(np.array_equal(found[name], value) for name, value in encoder.items())


def test_an_init_checkpoint_that_does_not_fit_is_refused(job):
    flag = f"--init_checkpoint={job.root / 'start'}"
    job.attempt(flag).fails("--init_checkpoint: there is no checkpoint")
    write_checkpoint(job.root / "start", {"resnet/kernel": np.ones(3, "f")})
    job.attempt(flag).fails("no variable", "resnet/kernel")
    write_checkpoint(job.root / "start", {"bert/pooler/dense/bias": np.ones(3, "f")})
    job.attempt(flag).fails("bert/pooler/dense/bias has shape [3]")


def test_random_weights_are_never_evaluated(job):
    job.attempt("--nodo_train", "--do_eval").fails("random weights", "--init_checkpoint")


def test_starting_again_from_nothing_is_announced(trained):
    for path in trained.out.path.glob("model.ckpt-*"):
        path.unlink()
    trained.run("--num_train_steps=1").says("earlier run", "no checkpoint")


def test_a_checkpoint_of_weights_alone_resumes_with_a_warning(trained):
    weights = only_weights(trained.out.tensors())
    shutil.rmtree(trained.out.path)
    trained.out.path.mkdir()
    write_checkpoint(trained.out / "model.ckpt-12", {**weights, "global_step": np.int64(12)})
    trained.run("--num_train_steps=13").says("adam_m", "start afresh")
    assert trained.out.column("step") == [13]
