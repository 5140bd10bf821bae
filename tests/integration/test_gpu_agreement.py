"""Checks that ranks on GPUs compute the same update under XLA's defaults. See tools/null_gpu."""

import re
import sys

import numpy as np
import pytest

from harness.cluster.allreduce_check import WAIVER_VARIABLE
from harness.cluster.horovod_backend import import_horovod
from tests.support.jobs import GLOO, Job
from tests.support.old_code import SCRIPTS, legacy, write
from tests.support.own_jobs import ModelJob, PlainJob
from tests.support.processes import Command

pytestmark = pytest.mark.ranks
needs_nccl = pytest.mark.skipif(
    not import_horovod().nccl_built(), reason="Horovod was built without NCCL, which needs nvcc"
)

CODE = "tests.support.norm_code"
AUTOTUNED = "--xla_gpu_experimental_enable_fusion_autotuner=true"
MATMUL = r" dot\(|cublas"
OLD_LARS = """
    import horovod.tensorflow as hvd
    import tensorflow as tf
    hvd.init()
    x = tf.random_normal([4, 256])
    weights = [tf.get_variable(f"weight_{rows}", [rows]) for rows in range(8, 136, 8)]
    x = tf.tanh(x * tf.reduce_sum(tf.concat(weights, 0) ** 2))
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1))
    pairs = optimizer.compute_gradients(tf.reduce_mean(x @ tf.get_variable("last", [256, 1])))
    train_op = optimizer.apply_gradients([(g * tf.norm(w) / tf.norm(g), w) for g, w in pairs])
    config = tf.ConfigProto(graph_options={"optimizer_options": {"global_jit_level": 1}})
    config.gpu_options.visible_device_list = str(hvd.local_rank())
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        session.run(train_op)
"""


def lamb(root):
    return ("harness.train", *ModelJob(root).flags(f"--model={CODE}:MODEL", "--optimizer=lamb")), ()


def lars(root):
    return ("harness.train", *ModelJob(root).flags(f"--model={CODE}:MODEL", "--clip=1")), ()


def bert(root):
    """Returns a job that clips the averaged gradient and applies LAMB, for tests/extended."""
    job, flags = Job(root), ("--num_accumulation_steps=2", "--clip_after_accumulation")
    job.configure(num_hidden_layers=1)
    return ("harness.bert_pretrain", *job.flags("--optimizer_type=lamb", *flags)), ()


def old_script(root):
    return (write(root / "old.py", OLD_LARS),), ("-m", "harness.legacy")


def compiled_updates(null_gpus, root, case, xla_flags=""):
    """Returns, for each of 2 ranks, the optimized HLO of the clusters that compute a norm."""
    command, before = case(root)
    env = {"NULL_CONDITIONS": "1", "XLA_FLAGS": xla_flags}
    null_gpus.run(*command, ranks=2, options=["--runs=3", "--hlo"], before=before, env=env).ok()
    # The clusters with matmuls are those of the batch, and each rank compiles its own shapes.
    updates = [
        sorted(x for x in null_gpus.compiled(n) if "sqrt(" in x and not re.search(MATMUL, x))
        for n in (0, 1)
    ]
    assert all(sum(x.count(" reduce(") for x in modules) >= 3 for modules in updates)
    return updates


@pytest.mark.parametrize("case", [lamb, lars, old_script])
def test_two_ranks_compile_the_same_update(null_gpus, tmp_path, case):
    first, second = compiled_updates(null_gpus, tmp_path, case)
    assert first == second
    assert "graph" in null_gpus.events()  # CUDA graphs are on.


def test_with_its_reductions_autotuned_they_would_not(null_gpus, tmp_path):
    first, second = compiled_updates(null_gpus, tmp_path, lamb, AUTOTUNED)
    assert first != second


def test_a_users_update_leaves_to_xla_nothing_that_depends_on_timing(null_gpus, tmp_path):
    from tools.null_gpu.step_graph import StepGraph, cluster_of, producer

    flags = (f"--model={CODE}:whitened", "--input_fn=tests.support.plain_code:in_order")
    null_gpus.run_job(PlainJob(tmp_path), *flags, ranks=2, options=["--dump"]).ok()
    for rank in (0, 1):
        step = StepGraph(null_gpus.directory, rank)
        nodes = {node.name: node for node in step.graph.node}
        (scatter,) = (node for node in nodes.values() if "Scatter" in node.op)
        indices, values = (nodes[producer(name)] for name in scatter.input[1:3])
        assert (indices.op, values.op, cluster_of(values)) == ("Unique", "UnsortedSegmentSum", None)
        assert {cluster_of(x) for x in nodes.values() if x.op in ("L2Loss", "Sqrt")} == {None}
        assert "gram" in step.matmuls_outside_xla() and len(step.matmuls_outside_xla()) == 2


def test_merging_rows_changes_no_sum():
    from harness.compat import tf
    from harness.graph_edits import equal_updates

    with tf.Graph().as_default():
        table = tf.get_variable("table", initializer=np.zeros((3, 2), "f"))
        rows = tf.placeholder(tf.int32, [3])
        op = tf.scatter_sub(table, rows, [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]).op
        scatter = next(x for x in op.graph.get_operations() if "Scatter" in x.type)
        equal_updates._merge_rows_first(scatter)
        with tf.Session() as session:
            session.run(table.initializer)
            assert session.run([scatter.inputs[1], scatter], {rows: [2, 0, 2]})[0].tolist() == [
                2,
                0,
            ]
            assert session.run(table).tolist() == [[-3, -4], [0, 0], [-6, -8]]


FAULTS = {
    "wrong_sums": ({WAIVER_VARIABLE: ""}, 2, "wrong sums", "harness.install_horovod"),
    "no_kernel": ({"NULL_LAUNCH_ERROR": "209"}, 2, "cannot launch its CUDA kernel", "nvcc"),
    "nccl": ({"NULL_NCCL_ERROR": "1"}, 1, "ncclCommInitRank failed", "NCCL_DEBUG=WARN"),
}


@needs_nccl
def test_horovods_gpu_calls_run_and_the_first_is_a_fused_all_reduce(null_gpus, tmp_path):
    null_gpus.run_job(ModelJob(tmp_path), "--nouse_xla", ranks=2, options=["--runs=1"]).ok()
    for rank in (0, 1):
        calls = [x for x in null_gpus.events(rank) if x not in ("context", "memory")]
        assert calls[:4] == ["launch", "allreduce", "launch", "broadcast"]
        assert calls.count("allreduce") > 1


@needs_nccl
@pytest.mark.parametrize("fault", FAULTS)
def test_an_all_reduce_that_does_not_work_ends_the_job_before_it_trains(null_gpus, job, fault):
    env, status, *phrases = FAULTS[fault]
    null_gpus.run_job(job, ranks=2, env=env).fails(*phrases, status=status)
    assert not (job.out / "manifest.json").exists()


@needs_nccl
@pytest.mark.parametrize("fault", ["wrong_sums", "no_kernel"])
def test_it_ends_an_old_script_too(null_gpus, tmp_path, fault):
    env, status, *phrases = FAULTS[fault]
    np.savez(tmp_path / "data.npz", x=np.ones((2, 4, 3), "f"), y=np.ones((2, 4, 1), "f"))
    script = (SCRIPTS / "horovod_job.py", f"--data={tmp_path}/data.npz", f"--model_dir={tmp_path}")
    result = null_gpus.run(*script, ranks=2, before=("-m", "harness.legacy"), env=env)
    result.fails(*phrases, status=status)


EAGER = """
    import horovod.tensorflow as hvd
    import tensorflow as tf
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
    print("mean", float(tf.function(hvd.allreduce)(tf.constant(float(hvd.rank())))))
"""


@needs_nccl
def test_and_a_script_without_sessions(null_gpus, tmp_path):
    script, options = write(tmp_path / "eager.py", EAGER), {"launcher": (*GLOO, "-np", 2)}
    assert legacy("--tf2", script, cwd=tmp_path, **options).ok().output.count("mean 0.5") == 2
    env = {**null_gpus.environment(2), WAIVER_VARIABLE: ""}
    result = legacy("--tf2", script, cwd=tmp_path, env=env, **options).fails("wrong sums")
    assert "mean" not in result.output


@needs_nccl
def test_a_run_names_gpus_that_srun_hides_from_each_other(null_gpus, job, free_port):
    step = {"STEP_NUM_TASKS": 2, "NODEID": 0, "STEP_NODELIST": "a", "STEP_TASKS_PER_NODE": 2}
    env = {**null_gpus.environment(2), "HOROVOD_GLOO_RENDEZVOUS_PORT": free_port}
    tasks = [
        Command(
            *(sys.executable, "-m", "harness.bert_pretrain", *job.flags()),
            env={f"SLURM_{k}": str(x) for k, x in {**step, "PROCID": n, "LOCALID": n}.items()}
            | {**env, "CUDA_VISIBLE_DEVICES": str(n), "NULL_NCCL_ERROR": "1"},
        )
        for n in range(2)
    ]
    with tasks[0], tasks[1]:
        result = tasks[0].result().fails("warning: Slurm shows each task only one GPU", status=1)
    assert re.search("error: .*ncclCommInitRank.*--gpus-per-node=2", result.output)
