"""Several real ranks under horovodrun."""

import shutil
import sys

import numpy as np
import pytest

from harness.cluster import horovod_backend
from harness.host import launchers
from tests.support.jobs import NO_DROPOUT, make_examples, write_examples
from tests.support.processes import Command

pytestmark = pytest.mark.ranks


def seen(reports):
    """All ranks' records, in the order of the stream."""
    steps = zip(*(report["batches"] for report in reports), strict=True)
    return [ids for batches in steps for batch in batches for ids in batch]


def test_two_ranks_match_one_at_twice_the_batch(job):
    job.configure(**NO_DROPOUT)
    shutil.rmtree(job.data)
    write_examples(job.data / "only", make_examples(50, masks=2))
    google = ["--dialect=google", "--train_batch_size=8", "--learning_rate=1e-3", "--do_eval"]
    nvidia = ["--optimizer_type=adam", "--do_eval"]
    pairs = job.observe(
        {"flags": job.flags(*google, out="google2")},
        {"flags": job.flags(*nvidia, "--learning_rate=5e-4", out="nvidia2")},
        ranks=2,
    )
    job.observed.says(
        "dialect nvidia, optimizer adam, effective learning rate 0.001, global batch 8"
    )
    job.run(*google, out="google1")
    job.run(*nvidia, "--learning_rate=1e-3", "--train_batch_size=8", out="nvidia1")
    for dialect, (chief, other) in zip(("google", "nvidia"), pairs, strict=True):
        one, two = job.output(f"{dialect}1"), job.output(f"{dialect}2")
        assert chief["weights"] == other["weights"] and not chief["batch_threads"]
        assert (chief["graph_seed"], other["graph_seed"]) == (7, 8)
        assert two.column("step") == list(range(1, 13))
        for name, value in two.tensors().items():
            np.testing.assert_allclose(value, one.tensors()[name], atol=1e-5, err_msg=name)
        tokens = [
            [u["tokens_per_second"] / u["throughput_train"] for u in o.updates()]
            for o in (one, two)
        ]
        assert tokens[0] == pytest.approx(tokens[1])


def test_two_hosts_give_the_bits_of_one_and_schedule_horovods_threads_as_batch_work(job):
    ((apart, _),) = job.observe({"flags": job.flags("--num_train_steps=4")}, ranks=2, apart=True)
    assert apart["batch_threads"] and "main" not in apart["batch_threads"]
    job.observe({"flags": job.flags("--num_train_steps=4", out="one_host")}, ranks=2)
    assert job.out.bits() == job.output("one_host").bits()


def test_balanced_ranks_share_the_same_records_evenly_and_resume_exactly(job):
    balanced = ("--balance_tokens", "--num_accumulation_steps=2")
    plain, straight, _, _ = job.observe(
        {"flags": job.flags("--num_accumulation_steps=2", out="plain")},
        {"flags": job.flags(*balanced, out="straight")},
        {"flags": job.flags(*balanced), "stop_after": 9},
        {"flags": job.flags(*balanced)},
        ranks=2,
    )

    def gap(reports):
        first, second = (np.count_nonzero(r["batches"], axis=(1, 2)) for r in reports)
        return np.abs(first - second).sum()

    assert sorted(seen(straight)) == sorted(seen(plain))
    assert gap(straight) < gap(plain) / 2
    assert job.out.bits() == job.output("straight").bits()


def test_resume_is_exact_and_survives_another_number_of_ranks(any_job):
    job = any_job
    flags = ("--num_accumulation_steps=2", "--save_checkpoints_steps=3", "--keep_checkpoint_max=0")
    straight, first, _ = job.observe(
        {"flags": job.flags(*flags, out="straight")},
        {"flags": job.flags(*flags), "stop_after": 9},
        {"flags": job.flags(*flags)},
        ranks=2,
    )
    assert [len(report["batches"]) for report in first] == [9, 9]
    assert job.out.bits() == job.output("straight").bits()

    for step in (9, 12):
        for path in job.out.path.glob(f"model.ckpt-{step}.*"):
            path.unlink()
    (alone,) = job.observe({"flags": job.flags(*flags)})
    update = 2 * len(alone[0]["batches"][0])
    job.observed.says("ranks 2 -> 1", f"global_batch {2 * update} -> {update}")
    if job.scales_its_rate:
        job.observed.says("effective_learning_rate 0.02 -> 0.01")
    assert len(seen(alone)) == 6 * update
    if not job.watches_augmented_data:  # Each rank draws its own flips and crops.
        assert seen(alone) == seen(straight)[6 * 2 * update :][: 6 * update]


def test_deterministic_makes_three_ranks_resume_exactly(job):
    job.configure(num_hidden_layers=1)
    job.observe(
        {"flags": job.flags("--deterministic", "--num_train_steps=30", out="straight")},
        {"flags": job.flags("--deterministic", "--num_train_steps=30"), "stop_after": 11},
        {"flags": job.flags("--deterministic", "--num_train_steps=30")},
        ranks=3,
    )
    assert job.out.bits() == job.output("straight").bits()


def test_ranks_with_no_shared_disk_and_uneven_data(job):
    shards = [make_examples(count, seed) for seed, count in enumerate((24, 8))]
    for rank, examples in enumerate(shards):
        write_examples(job.root / f"host{rank}/data/part-0", examples)
    flags = job.flags(f"--input_files_dir={job.root}/host{{rank}}/data", out="host{rank}/out")
    first, second, again = job.observe(
        {"flags": flags, "stop_after": 5},
        {"flags": [*flags, "--do_eval"]},
        {"flags": flags},
        ranks=2,
    )
    assert second[0]["weights"] == second[1]["weights"]
    assert (
        second[0]["results"] == second[1]["results"] and second[1]["results"]["global_step"] == 12
    )
    for rank, examples in enumerate(shards):
        expected = [features["input_ids"] for features in examples] * (48 // len(examples))
        assert sorted(seen([first[rank]]) + seen([second[rank]])) == sorted(expected)
    assert not (job.root / "host1/out").exists()
    assert [(report["batches"], report["error"]) for report in again] == [([], None)] * 2


def test_evaluation_equals_that_of_one_rank(trained):
    start = (f"--init_checkpoint={trained.out}", "--nodo_train", "--do_eval")
    trained.run(*start, "--max_eval_steps=1", out="first1")
    periodic = ("--eval_every_steps=4", "--do_eval")
    trained.observe(
        {"flags": trained.flags(*start, out="all2")},
        {"flags": trained.flags(*start, "--max_eval_steps=1", out="first2")},
        {"flags": trained.flags(*periodic, out="periodic")},
        ranks=2,
    )
    assert trained.output("all2").results() == {**trained.out.results(), "global_step": 0}
    assert trained.output("first2").results() == trained.output("first1").results()
    *_, last = trained.output("periodic").updates("eval_loss")
    assert last["eval_loss"] == pytest.approx(
        trained.output("periodic").results()["loss"], abs=1e-6
    )
    trained.observed.says("for Sentences = 21")


def test_an_overflow_on_one_rank_skips_the_update_on_all(job):
    examples = make_examples(16)
    write_examples(job.root / "data0/part-0", examples[:8])
    examples[8]["masked_lm_weights"] = [3e38, -3e38, 0.0]
    write_examples(job.root / "data1/part-0", examples[8:])
    flags = job.flags(
        *(f"--input_files_dir={job.root}/data{{rank}}", "--train_batch_size=1", "--amp"),
        *("--amp_dtype=float16", "--init_loss_scale=64", "--num_accumulation_steps=2"),
        *("--allreduce_post_accumulation", "--num_train_steps=7"),
    )
    ((chief, other),) = job.observe({"flags": flags}, ranks=2)
    overflows = seen([other]).count(examples[8]["input_ids"])
    assert overflows >= 2 and len(chief["batches"]) == 2 * (7 + overflows)
    assert job.out.tensors()["current_loss_scale"] == 64 / 2**overflows
    assert chief["weights"] == other["weights"]


def test_trouble_on_one_rank_ends_all_with_its_cause(job):
    examples = make_examples(400)
    write_examples(job.root / "data0/part-0", examples)
    examples[200]["input_ids"][0] = 99
    write_examples(job.root / "data1/part-0", examples)
    bad_data = (f"--input_files_dir={job.root}/data{{rank}}", "--num_train_steps=200")
    drift, flags, data = job.observe(
        {"flags": job.flags("--save_checkpoints_steps=3"), "spoil_after": 4, "spoil_with": 1e-6},
        {"flags": job.flags("--num_train_steps=1{rank}", out="flags")},
        {"flags": job.flags(*bad_data, out="data")},
        ranks=2,
    )
    for report in drift:
        assert "disagree" in report["error"] and "cls/predictions/output_bias" in report["error"]
    assert job.out.steps() == [3] and "set aside in" in drift[0]["error"]
    assert job.output("out/disagreed").tensors()["global_step"] == 6
    assert all("--num_train_steps 10 -> 11" in report["error"] for report in flags)
    assert all("on rank 1" in report["error"] and "holds 99" in report["error"] for report in data)
    assert job.output("data").steps() == [len(data[0]["batches"])]


def test_a_finished_job_exits_at_once_on_every_rank(trained):
    before = trained.out.snapshot()
    trained.start_ranks(2, "--do_eval").result().ok().says("Training is complete")
    assert trained.out.snapshot() == before


@pytest.mark.parametrize(
    ("given", "flops", "cycle"),
    [
        ({}, 0, "5"),
        ({}, 1e11, "20"),
        ({}, 1e13, "50"),
        ({}, None, None),
        ({"HOROVOD_CYCLE_TIME": "0.5"}, 1e11, "0.5"),
    ],
)
def test_horovod_polls_less_on_a_cpu_unless_told_otherwise(given, flops, cycle):
    environment = dict(given)
    horovod_backend.configure(environment, timeout=60, deterministic=False, cpu_flops=flops)
    assert environment.get("HOROVOD_CYCLE_TIME") == cycle


def test_a_launcher_that_horovod_cannot_join_is_refused(job):
    mpirun = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    job.attempt(env=mpirun).fails("started 2 ranks", "horovodrun")
    assert job.out.steps() == []


def test_without_horovod_one_process_works_and_several_are_refused(job):
    script = (
        "import runpy, sys; sys.modules['horovod'] = None; "
        "runpy.run_module('harness.bert_pretrain', run_name='__main__', alter_sys=True)"
    )
    command = (sys.executable, "-c", script, *job.flags("--horovod"))
    ranks = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}
    Command(*command, env=ranks).result().fails("started 4 ranks", "harness.install_horovod")
    Command(*command).result().ok()
    assert job.out.steps() == [12]


def test_a_slurm_batch_script_is_one_process_and_srun_is_not():
    batch = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8"}
    assert launchers.detect(batch).size == 1
    assert launchers.detect({**batch, "SLURM_STEP_NUM_TASKS": "8"}).size == 8


@pytest.mark.parametrize("extra", [[], ["--balance_tokens"]])
def test_the_sharded_order_resumes_exactly_and_on_another_number_of_ranks(job, extra):
    shutil.rmtree(job.data)
    write_examples(job.data / "only", examples := make_examples(200))
    flags = ("--data_order=sharded", "--num_accumulation_steps=2", *extra)
    _, first, second = job.observe(
        {"flags": job.flags(*flags, "--run_steps=7", out="straight")},
        {"flags": job.flags(*flags), "stop_after": 7},
        {"flags": job.flags(*flags[1:], "--run_steps=4")},
        ranks=2,
    )
    assert job.out.bits() == job.output("straight").bits()
    (alone,) = job.observe({"flags": job.flags("--num_train_steps=29")})
    # The stop fell in the middle of an update, whose first micro-batch was made again.
    epoch = seen(first)[:48] + seen(second) + seen(alone)
    assert sorted(epoch) == sorted(features["input_ids"] for features in examples)
