"""What a run measures of itself: FLOPs, TIMING records and --profile_steps."""

import numpy as np
import pytest

from harness.errors import InputError
from harness.logs import trace
from tests.support.jobs import CONFIG
from tests.support.logs import runs, timings


def test_a_runs_timing_agrees_with_its_other_records_and_its_report(trained):
    (timing,), (evaluation,) = timings(trained.out, "train"), timings(trained.out, "eval")
    warm, closing = trained.out.updates()[5:], trained.out.summary()
    assert (timing["step"], timing["updates"], timing["all_reduce"]) == (12, 7, [0])
    assert timing["examples"] / timing["seconds"] == pytest.approx(closing["throughput_train"])
    assert timing["input_wait"] == [pytest.approx(sum(x["input_wait"] for x in warm))]
    median = np.median([4000 / x["throughput_train"] for x in warm])
    assert timing["latency_ms"]["p50"] == pytest.approx(median)
    assert timing["saving"] > 0 == timing["evaluation"]
    # The first layer alone does this much, since only the last one is pruned.
    tokens = sum(4 * x["tokens_per_second"] / x["throughput_train"] for x in warm)
    width = CONFIG["hidden_size"]
    layer = 6 * tokens * width * (4 * width + 2 * CONFIG["intermediate_size"])
    assert layer < timing["flops"] < 6 * layer

    (run,) = runs(trained.out)
    assert run["train"]["throughput"] == closing["throughput_train"]
    assert run["eval"]["latency_ms"] == evaluation["latency_ms"]
    assert sum(run["time_shares"].values()) == pytest.approx(1)
    assert {**run["scores"], "global_step": 12} == pytest.approx(trained.out.results())


def test_a_report_reads_the_records_of_nvidias_resnet(trained_resnet):
    (run,), closing = runs(trained_resnet.out), trained_resnet.out.summary()
    assert (run["unit"], run["last_step"]) == ("images", 12)
    assert run["train"]["throughput"] == closing["train_throughput"]
    assert run["eval"]["latency_ms"]["p90"] == closing["eval_latency_p90"]
    assert run["scores"] == {key: closing[key] for key in ("top1_accuracy", "top5_accuracy")}


def test_profiling_changes_no_weight(trained):
    result = trained.run("--profile_steps=11:20", out="traced")
    result.says("costliest ops of steps 11 to 12", "ms a step", "trace-11-12.json")
    out = trained.output("traced")
    assert out.bits() == trained.out.bits()
    events = [x for x in out.json("trace-11-12.json")["traceEvents"] if x["ph"] == "X"]
    assert {x["args"]["step"] for x in events} == {11, 12}
    assert any("MatMul" in x["name"] for x in events)


def test_profiling_an_evaluation_and_steps_that_never_come(trained):
    trained.run("--nodo_train", "--do_eval", "--profile_steps=2:3").says("trace-2-3.json")
    trained.run("--num_train_steps=13", "--profile_steps=2:3").says(
        "--profile_steps", "already at step 12"
    )
    trained.attempt("--profile_steps=13:14", out="new").fails("--profile_steps", "ends at step 12")


def test_steps_to_profile_are_checked(job):
    assert (trace.read_steps("3:5"), trace.read_steps("7")) == (range(3, 6), range(7, 8))
    for text in ("0:2", "5:3", "1:101", "a:b", "1:2:3", "-1:2", "3:"):
        with pytest.raises(InputError, match="as in 10:12"):
            trace.read_steps(text)
    job.attempt("--profile_steps=5:3").fails("--profile_steps=5:3 is not valid")


@pytest.mark.ranks
def test_ranks_account_for_their_all_reduces_as_they_go(job):
    flags = ("--num_train_steps=18", "--num_accumulation_steps=2", "--deterministic")
    job.attempt_ranks(2, *flags, "--profile_steps=3:3").ok().says("HorovodAllreduce")
    early, last = timings(job.out, "train")
    assert (early["step"], last["step"]) == (16, 18)
    for before, after in zip(early["all_reduce"], last["all_reduce"], strict=True):
        assert 0 < before < after
    assert runs(job.out)[0]["slowest_rank"]["rank"] == np.argmin(last["all_reduce"])
