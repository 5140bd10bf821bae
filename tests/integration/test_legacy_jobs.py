"""Whole old jobs: Horovod, pipes, dllogger, stops, and the throughput log."""

import json
import re
import signal

import numpy as np
import pytest

from harness.data.formats import example, tfrecord
from tests.support.fifos import Feeder
from tests.support.jobs import GLOO, Output, read_checkpoint
from tests.support.old_code import SCRIPTS, legacy, printed, start, write
from tests.support.processes import python

BATCH = 8
RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=(2, BATCH, width)).astype(np.float32) for width in (3, 1))
TWO_RANKS = (*GLOO, "-np", "2")
ENDLESS = ("--last_step=1000000", "--pause=0.02")


@pytest.fixture
def job(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    return (SCRIPTS / "horovod_job.py", "--data=data.npz", "--model_dir=model")


def weights_after(steps, ranks):
    x, y = (np.concatenate(part[:ranks]).astype(float) for part in (X, Y))
    weights, velocity = np.ones((3, 1)), 0
    for _ in range(steps):
        velocity = 0.9 * velocity + 2 * x.T @ (x @ weights - y) / len(x)
        weights -= 0.01 * ranks * velocity
    return pytest.approx(weights.ravel(), abs=1e-5)


def records(path):
    return [json.loads(line.removeprefix("DLLL ")) for line in path.read_text().splitlines()]


def saved_step(result, directory, ranks):
    """Checks the checkpoint that a signal left."""
    (step,) = map(int, re.findall(r"SIGTERM: saved model/model.ckpt-(\d+)", result.output))
    saved = read_checkpoint(directory / f"model/model.ckpt-{step}")
    assert saved["global_step"] == step and "finished" not in result.output
    assert saved["dense/kernel"].ravel() == weights_after(step, ranks)
    return step


@pytest.mark.ranks
@pytest.mark.parametrize(
    "library",
    [
        "horovod.tensorflow",
        "smdistributed.dataparallel.tensorflow",
    ],
)
def test_a_horovod_script_trains_on_two_ranks(job, tmp_path, library):
    ours = ("--throughput_log=logs/dllog.json", "--throughput_every_steps=2")
    result = legacy(*ours, *job, f"--library={library}", cwd=tmp_path, launcher=TWO_RANKS).ok()
    first, second = printed(result, "weights")
    assert first == second and np.array(first) == weights_after(5, ranks=2)
    assert (
        read_checkpoint(tmp_path / "model/model.ckpt-5")["dense/kernel"].ravel().tolist() == first
    )

    logged = records(tmp_path / "logs/dllog.json")
    assert [record["step"] for record in logged] == [[2], [4], []]
    for data in (record["data"] for record in logged):
        assert data["throughput_train"] / data["steps_per_second"] == pytest.approx(2 * BATCH)


@pytest.mark.faults
def test_sigterm_saves_and_the_next_start_goes_on(job, tmp_path):
    smdistributed = "--library=smdistributed.dataparallel.tensorflow"
    with start(*job, smdistributed, *ENDLESS, cwd=tmp_path) as running:
        running.wait_for("stepped", 3)
        running.process.terminate()
        step = saved_step(running.result().fails(status=128 + signal.SIGTERM), tmp_path, ranks=1)

    ours = ("--checkpoint_on_sigterm", "--throughput_log=dllog.json", "--throughput_every_steps=2")
    result = legacy(*ours, *job, f"--last_step={step + 6}", "--pause=0.05", cwd=tmp_path).ok()
    assert result.says("finished").output.count("stepped") == 6
    assert np.array(printed(result, "weights")[0]) == weights_after(step + 6, ranks=1)
    speed = records(tmp_path / "dllog.json")[-1]["data"]["throughput_train"]
    assert 0 < speed < BATCH / 0.05
    report = python("harness.report", tmp_path, "--json").ok()
    assert str(speed)[:4] in report.output


@pytest.mark.ranks
@pytest.mark.faults
@pytest.mark.parametrize("target", [1, "launcher"])
def test_sigterm_stops_all_ranks_at_one_saved_step(job, tmp_path, target):
    arguments = (*job, *ENDLESS)
    with start(*arguments, cwd=tmp_path, launcher=TWO_RANKS) as running:
        running.wait_for("stepped", 6)
        (running.process if target == "launcher" else running.rank(target)).terminate()
        result = running.result()
    assert saved_step(result, tmp_path, ranks=2) >= 3
    assert result.status == 128 + signal.SIGTERM


ALONE_FIRST = """
    import horovod.tensorflow as hvd
    import tensorflow as tf
    hvd.init()
    weight = tf.get_variable("weight", [], initializer=tf.ones_initializer())
    train_op = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.25)).minimize(weight**2)
    saver = tf.train.Saver()
    if hvd.rank() == 0:
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            saver.save(session, "./start")
    with tf.Graph().as_default():
        tf.Session().run(hvd.broadcast(tf.timestamp(), 0, name="barrier"))
    with tf.Session() as session:
        saver.restore(session, "./start")
        session.run(train_op)
        print(f"weight {session.run(weight)}")
"""


@pytest.mark.ranks
def test_one_rank_may_use_the_training_graph_alone(tmp_path):
    script = write(tmp_path / "alone.py", ALONE_FIRST)
    assert printed(legacy(script, cwd=tmp_path, launcher=TWO_RANKS).ok(), "weight") == [0.5, 0.5]


HANDLING = """
    import faulthandler, multiprocessing, os, signal, sys, time
    import tensorflow as tf

    class Stop(tf.train.SessionRunHook):
        def after_run(self, context, values):
            # A pool ends its workers with SIGTERM, which must still work.
            if "own_handler" not in sys.argv:
                with multiprocessing.get_context("fork").Pool(1) as pool:
                    pool.apply(os.getpid), pool.apply_async(time.sleep, [600]), time.sleep(0.1)
            if context.session.run(tf.train.get_global_step()) == 2:
                os.kill(os.getpid(), getattr(signal, sys.argv[1]))

    def model_fn(features, mode):
        step = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=features, train_op=step)

    if "own_handler" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: print("its own handler"))
    faulthandler.register(signal.SIGUSR1)
    try:
        tf.estimator.Estimator(model_fn, "model").train(lambda: tf.zeros([]), [Stop()], max_steps=5)
        print("finished")
    except KeyboardInterrupt if "catches" in sys.argv else ():
        print("caught")
"""


@pytest.mark.faults
@pytest.mark.parametrize(
    ("ours", "theirs", "status", "phrases", "steps"),
    [
        ((), ["SIGINT"], 130, ["SIGINT: saved"], [0, 2]),
        ((), ["SIGINT", "catches"], 0, ["caught"], [0, 2]),
        ((), ["SIGTERM", "own_handler"], 0, ["its own handler", "finished"], [0, 5]),
        ((), ["SIGUSR1"], 0, ["most recent call first", "finished"], [0, 5]),
        (["--nocheckpoint_on_sigterm"], ["SIGTERM"], -signal.SIGTERM, [], [0]),
    ],
)
def test_a_script_keeps_its_own_way_with_a_signal(tmp_path, ours, theirs, status, phrases, steps):
    script = write(tmp_path / "handling.py", HANDLING)
    legacy(*ours, script, *theirs, cwd=tmp_path).fails(*phrases, status=status)
    assert Output(tmp_path / "model").steps() == steps


def test_a_script_reads_pipes_and_writes_dllogger(tmp_path):
    points = [(side * (1 + n / 16), -side * 1.0) for n in range(16) for side in (1, -1)]
    examples = (example.encode({"y": [int(x[0] > 0)]}, {"x": list(x)}) for x in points)
    content = b"".join(map(tfrecord.frame, examples))
    channels = {name: {"TrainingInputMode": "Pipe"} for name in ("train", "validation")}
    (tmp_path / "inputdataconfig.json").write_text(json.dumps(channels))
    with Feeder(tmp_path, "train", [content] * 3), Feeder(tmp_path, "validation", [content]):
        result = legacy(SCRIPTS / "pipe_job.py", tmp_path, cwd=tmp_path).ok()

    assert re.findall(r"DLL [-\d :.]+ - (.*)", result.output) == ["Final accuracy : 1.00 of 1"]
    metadata, *steps, last = records(tmp_path / "dllog.json")
    assert metadata["metric"] == "accuracy" and last["data"] == {"accuracy": 1.0}
    assert [record["step"] for record in steps] == [[n] for n in range(1, 13)]
    losses = [record["data"]["loss"] for record in steps]
    assert losses[0] == pytest.approx(8 * np.log(2)) and losses[-1] < losses[0] / 2


@pytest.mark.parametrize("flags", [(), ("--notune",)])
def test_the_update_reads_the_step_before_its_increment(tmp_path, flags):
    result = legacy(*flags, "-m", "tests.support.racing_code", cwd=tmp_path).ok()
    assert printed(result, "totals") == [{"session": 0 + 1 + 2, "estimator": 0 + 1 + 2}]
