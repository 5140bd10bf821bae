"""Estimator's own clusters, from TF_CONFIG, on two hosts."""

import contextlib
import json
import re

import pytest

from tests.support.hosts import Hosts
from tests.support.jobs import read_checkpoint
from tests.support.old_code import SCRIPTS, start
from tests.support.processes import wait_until
from tools.two_hosts import ADDRESSES

pytestmark = pytest.mark.ranks
HOSTS = {"chief": 0, "evaluator": 0, "worker": 1, "ps": 1}


@pytest.fixture
def starter(tmp_path):
    def prepare(jobs, *arguments):
        cluster = {job: [f"{ADDRESSES[HOSTS[job]]}:{2222 + n}"] for n, job in enumerate(jobs)}

        def start_task(job):
            config = json.dumps({"cluster": cluster, "task": {"type": job, "index": 0}})
            command = (SCRIPTS / "cluster_job.py", tmp_path / "model", *arguments)
            env, launcher = (
                {"TF_CONFIG": config, "no_proxy": ",".join(ADDRESSES)},
                hosts.on(HOSTS[job]),
            )
            return tasks.enter_context(start(*command, cwd=tmp_path, launcher=launcher, env=env))

        return start_task

    with Hosts(tmp_path) as hosts, contextlib.ExitStack() as tasks:
        yield prepare


def evaluated_steps(evaluator):
    return list(map(int, re.findall(r"Saving dict for global step (\d+)", evaluator.output())))


@pytest.mark.faults
def test_a_parameter_server_job_goes_on_after_a_worker_is_killed(starter, tmp_path):
    start_task = starter(["chief", "worker", "ps"], 10**6)
    _, chief, worker, evaluator = map(start_task, ("ps", "chief", "worker", "evaluator"))
    worker.wait_for("stepped", 3)
    worker.process.kill()
    chief.wait_for("stepped", chief.output().count("stepped") + 3)
    worker = start_task("worker")
    worker.wait_for("stepped", 3)
    before = max(evaluated_steps(evaluator), default=0)
    wait_until(lambda: max(evaluated_steps(evaluator), default=0) > before)
    (tmp_path / "model.stop").touch()
    steps = [
        task.result().ok().says("finished").output.count("stepped") for task in (chief, worker)
    ]
    last = max(tmp_path.glob("model/*.index"), key=lambda path: path.stat().st_mtime)
    saved = read_checkpoint(last.with_suffix(""))
    assert saved["global_step"] > steps[0] and saved["weight"] == pytest.approx(3, abs=1e-3)


@pytest.mark.faults
@pytest.mark.parametrize("with_server", [False, True])
def test_a_stopped_chief_saves_or_ends_if_its_server_is_gone(starter, monkeypatch, with_server):
    monkeypatch.setenv("SECONDS_FOR_SERVERS", "3" if with_server else "60")
    server, chief = map(starter(["chief", "ps"], 10**6), ("ps", "chief"))
    chief.wait_for("stepped", 3)
    if with_server:
        server.process.kill()
    chief.process.terminate()
    result = chief.result()
    assert result.says("do not answer" if with_server else "SIGTERM: saved").status == 143


def test_a_mirrored_strategy_keeps_two_hosts_in_step(starter, tmp_path):
    start_task = starter(["chief", "worker"], 8, "MultiWorkerMirroredStrategy")
    for task in list(map(start_task, ("chief", "worker"))):
        assert task.result().ok().output.count("stepped") == 8
    saved = read_checkpoint(tmp_path / "model/model.ckpt-8")
    assert saved["weight"] == pytest.approx(3 * (1 - 0.9**8), abs=1e-5)


def test_the_parameter_server_strategy_trains_and_is_evaluated(starter, tmp_path):
    start_task = starter(["chief", "ps", "evaluator"], 8, "ParameterServerStrategy")
    _, chief, evaluator = map(start_task, ("ps", "chief", "evaluator"))
    chief.result().ok()
    evaluator.result().ok().says("Saving dict for global step 8")
    saved = read_checkpoint(tmp_path / "model/model.ckpt-8")
    assert saved["weight"] == pytest.approx(3 * (1 - 0.9**8), abs=1e-5)
