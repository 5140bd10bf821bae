"""--mlflow_experiment, with a real local store."""

import json
import sys

import pytest

from tests.support.processes import Command
from tests.support.trackers import tracker_environment

READ = """
import json, mlflow
client = mlflow.MlflowClient()
for run in client.search_runs([client.get_experiment_by_name("bert").experiment_id]):
    history = client.get_metric_history(run.info.run_id, "total_loss")
    losses = sorted({(x.step, x.value) for x in history})
    print("run", json.dumps([run.info.run_name, run.info.status, run.data.to_dictionary(), losses]))
"""


def runs(job, env):
    lines = Command(sys.executable, "-c", READ, env=env, cwd=job.root).result().ok().output
    return [json.loads(line[4:]) for line in lines.splitlines() if line.startswith("run ")]


@pytest.mark.faults
def test_a_stopped_and_resumed_job_is_one_run(job):
    options = {"env": tracker_environment(job.root), "cwd": job.root}
    flags = (*job.endless, "--mlflow_experiment=bert")
    with job.start(*flags, **options) as running:
        running.wait_for(job.third_step)
        running.process.terminate()
        assert running.result().status == 143
    assert [status for _, status, _, _ in runs(job, options["env"])] == ["KILLED"]
    last = job.out.steps()[-1] + 3
    job.run(*flags, f"--num_train_steps={last}", "--do_eval", **options)

    ((name, status, data, losses),) = runs(job, options["env"])
    assert (name, status) == ("out", "FINISHED")
    logged = dict(enumerate(job.out.column("total_loss"), 1))
    assert len(logged) == last and set(logged.items()) <= set(map(tuple, losses))
    assert data["metrics"]["masked_lm_loss"] == pytest.approx(job.out.results()["masked_lm_loss"])
    assert data["params"]["num_train_steps"] == "1000000"
    assert (data["tags"]["num_train_steps"], data["tags"]["attempt"]) == (str(last), "2")


def test_a_store_that_cannot_be_opened_is_named_before_training(job):
    env = {**tracker_environment(job.root), "MLFLOW_TRACKING_URI": "nowhere://me:hunter22@host"}
    result = job.attempt("--mlflow_experiment=bert", env=env, cwd=job.root)
    assert "hunter22" not in result.fails("--mlflow_experiment", "MLFLOW_TRACKING_URI").output
    assert job.out.steps() == []
