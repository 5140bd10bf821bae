"""Which GPUs each rank opens, and how the ranks communicate. See tools/null_gpu."""

import sys

import numpy as np
import pytest

from harness.cluster.horovod_backend import import_horovod
from tests.support.jobs import Job
from tests.support.old_code import SCRIPTS
from tests.support.processes import Command, forked_ranks, python


@pytest.mark.ranks
@pytest.mark.parametrize(("kind", "ranks"), [(Job, 2)])
def test_each_rank_builds_its_step_on_a_gpu_of_its_own(null_gpus, tmp_path, kind, ranks):
    result = null_gpus.run_job(kind(tmp_path), "--amp", "--use_xla", ranks=ranks).ok()
    null_gpus.assert_opened(range(ranks))
    assert ("built without NCCL" in result.output) != bool(import_horovod().nccl_built())


@pytest.mark.ranks
@pytest.mark.parametrize("ranks", [2])
def test_an_old_script_gets_the_gpu_of_its_local_rank(null_gpus, tmp_path, ranks):
    np.savez(tmp_path / "data.npz", x=np.ones((8, 4, 3), "f"), y=np.ones((8, 4, 1), "f"))
    script = (SCRIPTS / "horovod_job.py", f"--data={tmp_path}/data.npz", f"--model_dir={tmp_path}")
    null_gpus.run(*script, ranks=ranks, before=("-m", "harness.legacy")).ok()
    null_gpus.assert_opened(range(ranks))


def test_gpu_id_picks_one(null_gpus, job):
    null_gpus.run_job(job, "--gpu_id=5").ok()
    null_gpus.assert_opened([5])


def test_a_gpu_that_is_not_there_is_refused(null_gpus, job):
    null_gpus.run_job(job, "--gpu_id=2", gpus=2).fails("--gpu_id=2", "0 to 1")


def test_work_on_the_cpu_opens_no_gpu(null_gpus, job):
    env, model = null_gpus.environment(8), job.root / "model.pb"
    python("harness.bert_pretrain", *job.flags("--cpu"), env=env).ok().says("Computing on CPU")
    python("harness.freeze", f"--checkpoint={job.out}", f"--output_file={model}", env=env).ok()
    assert null_gpus.usage() == {}


@pytest.mark.ranks
def test_ranks_that_share_a_card_communicate_through_the_cpu(null_gpus, job):
    from tools.null_gpu.step_graph import StepGraph

    result = null_gpus.run_job(job, gpus=1, ranks=2, options=["--dump"]).ok()
    result.says("2 ranks share 1 GPU(s)")
    null_gpus.assert_opened([0, 0])
    step = StepGraph(null_gpus.directory)
    collectives = [node for node in step.graph.node if node.op == "HorovodAllreduce"]
    assert collectives and all("CPU" in node.device for node in collectives)
    assert "VarHandleOp" not in step.ops_on_cpu()


@pytest.mark.parametrize(("gpus", "ranks"), [(0, 2), (1, 1), (8, 2)])
def test_the_demo_starts_no_more_ranks_than_gpus(null_gpus, gpus, ranks):
    code = "from harness import demo; print('ranks', demo.count_ranks())"
    started = Command(sys.executable, "-c", code, env=null_gpus.environment(gpus))
    started.result().ok().says(f"ranks {ranks}")


STALL = """
import time
from harness.cluster.watchdog import Watchdog
with (watchdog := Watchdog(rank=0, timeout=1)).watching("starting"):
    watchdog.note("computing step 1", compiles={})
    watchdog.note_waiting()
    time.sleep(1.5)
    watchdog.note("computing step 2, which has a new shape")
    time.sleep(1.5)
"""


@pytest.mark.parametrize("compiles", [True, False])
def test_only_compiling_may_outlast_the_time_out(compiles):
    result = Command(sys.executable, "-c", STALL.format(compiles)).result()
    assert ("made no progress" in result.output) == bool(result.status) == (not compiles)


@pytest.mark.ranks
def test_a_gpus_sync_overlaps_its_micro_batch(job):
    result = forked_ranks(2, "tests.support.early_syncs", *job.flags())
    assert result.output.count("events: run" + " overlap run" * 5) == 2, result.output
    result.says("SIGTERM", "rank 1 stopped", "at step 6")
    assert job.out.steps() == [6]


@pytest.mark.ranks
def test_a_hook_on_the_chief_alone_makes_every_rank_sync_after_the_step(job):
    result = forked_ranks(2, "tests.support.early_syncs", *job.flags(), env={"CHIEF_HOOK": "1"})
    assert result.output.count("events: run wait") == 2 and " overlap" not in result.output
    result.says("SIGTERM", "rank 1 stopped", "at step 5")


@pytest.mark.ranks
def test_the_first_all_reduce_need_not_wait_for_the_last_gradient(null_gpus, job):
    from tools.null_gpu.step_graph import StepGraph

    job.configure(num_hidden_layers=4)
    null_gpus.run_job(job, "--amp", "--use_xla", ranks=2, options=["--dump"]).ok()
    step = StepGraph(null_gpus.directory)
    behind = [
        step.clusters_behind(node.name)
        for node in step.graph.node
        if node.op == "HorovodAllreduce" and "gradient_" in node.name
    ]
    assert min(behind, key=len) < max(behind, key=len)
    assert 3 <= len(set(map(frozenset, behind))) <= 8
    assert step.matmuls_outside_xla() == [] and step.values_in_cache_keys() == set()
