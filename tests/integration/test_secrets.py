"""Dummy secrets in a run's flags and environment must reach no file and no message."""

import json
import sys

import pytest

from tests.support.jobs import GLOO
from tests.support.old_code import legacy, write
from tests.support.own_jobs import ModelJob, PlainJob
from tests.support.processes import ROOT, Command, Forked
from tests.support.trackers import tracker_environment

MARK = "DUMMY7391"
PLAIN = """
    from absl import flags
    from examples.plain_spirals import eval_input, model_fn, train_input
    flags.DEFINE_string("db_password", "default-DUMMY7391", "")
    flags.DEFINE_string("source", None, "")
    flags.DEFINE_string("account", None, "")

    def failing(features, labels, mode):
        raise ValueError(f"cannot log in as me with {flags.FLAGS.db_password}")
"""
MODEL = """
    import dataclasses
    from examples import spirals

    def define_flags(flags):
        spirals.define_flags(flags)
        flags.text("api_key", None, "")
        flags.text("customer", None, "")

    def plan(flags, ranks):
        job, stated = spirals.plan(flags, ranks), {"service": {"api_key": flags.api_key}}
        return dataclasses.replace(job, config={**job.config, **stated}, logged_settings=stated)

    MODEL = dataclasses.replace(spirals.MODEL, plan=plan, define_flags=define_flags)
"""


def assert_in_no_file(directory, *results, mark=MARK):
    paths = [x for x in directory.rglob("*") if x.is_file() and x.suffix not in (".py", ".pyc")]
    assert paths and [x for x in paths if mark.encode() in x.read_bytes()] == []
    assert [x.output for x in results if mark in x.output] == []


@pytest.mark.ranks
def test_no_secret_reaches_a_log_a_manifest_a_tracker_or_an_export(tmp_path):
    job = PlainJob(tmp_path)
    write(tmp_path / "secretive.py", PLAIN)
    params = json.dumps({"data": str(job.data), "hub": {"token": f"json-{MARK}"}})
    flags = job.flags(
        *("--model=secretive:model_fn", f"--params={params}", f"--account=variable-{MARK}"),
        *(f"--source=mysql://me:url-{MARK}@db/data", f"--export_dir={tmp_path / 'export'}"),
        *("--wandb_project=p", "--mlflow_experiment=e", "--run_steps=2"),
    )
    env = {
        **tracker_environment(tmp_path),
        "AWS_SECRET_ACCESS_KEY": f"variable-{MARK}",
        "PYTHONPATH": f"{tmp_path}:{ROOT}",
    }

    def start(*command):
        return Command(*command, env=env, cwd=tmp_path).result()

    train = (sys.executable, "-m", "harness.train", *flags)
    results = [
        start(
            *GLOO, "--output-filename=ranks", "-np", 2, *train, "--db_password", f"a-{MARK}"
        ).ok(),
        start(*train, f"--db_password=b-{MARK}").ok().says("Resuming"),
        start(*train, "--model=secretive:failing", "--verbose_logging").says("as me with ***"),
        start(*train, "--help").ok().says("--db_password (default: ***)"),
        Forked("harness.report", job.out, f"--html={tmp_path}/report.html", "--json").result().ok(),
    ]
    assert_in_no_file(tmp_path, *results)
    recorded = job.out.json()["flags"]
    assert (recorded["db_password"], recorded["source"]) == ("***", "mysql://me:***@db/data")
    assert json.loads(recorded["params"]) == {"data": str(job.data), "hub": {"token": "***"}}
    assert list(job.out.path.glob("wandb/offline-run-*/*.wandb"))


def test_a_models_config_is_masked_and_its_export_carries_no_flags(tmp_path):
    job, export = ModelJob(tmp_path), tmp_path / "export"
    write(tmp_path / "secretive.py", MODEL)
    flags = (
        "--model=secretive:MODEL",
        "--run_steps=2",
        f"--export_dir={export}",
        "--customer=Acme",
    )
    results = [
        job.run(*flags, f"--api_key={key}-{MARK}", prepare=job.with_path(tmp_path)) for key in "ab"
    ]
    frozen = ("harness.freeze", f"--checkpoint={job.out}", f"--output_file={export}/model.pb")
    assert job.out.steps() == [2, 4]
    assert_in_no_file(tmp_path, *results, Forked(*frozen).result().ok())
    assert job.out.json()["flags"]["customer"] == "Acme"
    assert_in_no_file(export, mark="Acme")


def test_secrets_that_an_earlier_release_recorded_are_not_passed_on(trained):
    for path in (trained.out / "manifest.json", trained.out / "model.ckpt-12.json"):
        content = json.loads(path.read_text())
        content.get("manifest", content)["flags"]["init_checkpoint"] = f"https://a:{MARK}@host/x"
        path.write_text(json.dumps(content))
    log = trained.out / "dllog.json"
    log.write_text(log.read_text().replace('"log_version"', f'"token": "{MARK}", "log_version"'))
    results = [
        Forked("harness.report", trained.out, "--json").result().ok().says('"token": "***"'),
        trained.run("--num_train_steps=13").says("changed since the checkpoint", "a:***@host"),
    ]
    assert not any(MARK in result.output for result in results)


def test_an_old_scripts_flags_are_masked_in_its_dllogger_records(tmp_path):
    source = """
        import sys, dllogger
        dllogger.init([dllogger.JSONStreamBackend(0, "log.json"), dllogger.StdOutBackend(0)])
        dllogger.log("PARAMETER", {"rate": 0.1, "db_password": sys.argv[1]})
    """
    result = legacy(write(tmp_path / "old.py", source), MARK, cwd=tmp_path).ok().says("rate : 0.1")
    assert_in_no_file(tmp_path, result)
