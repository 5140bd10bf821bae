"""gs:// through the real gcsfs, against an emulator."""

import sys

import pytest

from tests.support.processes import Command, Forked
from tools.gcs_server import Server


@pytest.fixture
def gcs():
    server = Server("bucket")
    yield server
    server.stop()


def with_store(gcs, cache, script):
    head = "from harness.storage import inputs, remote; store = remote.store_of('gs://')\n"
    env = {**gcs.env, "XDG_CACHE_HOME": str(cache)}
    return Command(sys.executable, "-c", head + script, env=env).result()


def test_a_job_trains_resumes_on_another_host_and_freezes(job, gcs):
    gcs.put("job/config.json", job.config.read_bytes())
    gcs.put("job/job.flags", b"--bert_config_file=config.json --keep_checkpoint_max=1")
    for path in job.data.iterdir():
        gcs.put(f"train data/{path.name}", path.read_bytes())
    flags = (f"--flagfile={gcs.url('job/job.flags')}", f"--output_dir={gcs.url('run')}")
    flags += (
        f"--input_files_dir={gcs.url('train data')}",
        f"--dllog_path={gcs.url('logs/a.json')}",
    )
    for host, steps in (("first", 5), ("second", 7)):
        env = {**gcs.env, "XDG_CACHE_HOME": str(job.root / host)}
        result = job.run(*flags, f"--run_steps={steps}", env=env)
    result.says(f"Resuming from {gcs.url('run')}/model.ckpt-5")
    job.run(out="straight")
    assert gcs.get("run/model.ckpt-12.data-00000-of-00001") == job.output("straight").bits()
    assert gcs.get("logs/a.json").count(b'"PARAMETER"') == 2

    paths = (f"--checkpoint={gcs.url('run/model.ckpt-12')}", f"--output_file={gcs.url('a/m.pb')}")
    Forked("harness.freeze", *paths, env=env).result().ok()
    assert gcs.get("a/m.pb")


def test_only_what_is_asked_for_is_listed_and_downloaded(gcs, tmp_path):
    others = ("data/old/vocab.txt", "data/old/config.json", "data/logs//broken", "data//odd")
    for key in ("data/vocab.txt", "data/a/part.txt", *others):
        gcs.put(key, b"text")
    script = "print(open(inputs.local('gs://bucket/data/vocab.txt', '--vocab_file')).read())"
    with_store(gcs, tmp_path, script).ok().says("text")
    assert [path.name for path in tmp_path.rglob("*.txt")] == ["vocab.txt"]
    listings = [x for x in gcs.requests if x.endswith("prefix=data/") or "prefix=data/&" in x]
    assert listings and all("delimiter=/" in x for x in listings)
    with_store(gcs, tmp_path, "inputs.local('gs://bucket/data/a*/*.txt', '--input_file')").ok()
    assert [path.name for path in tmp_path.rglob("part.txt")] == ["part.txt"]


def test_a_403_is_not_retried(gcs, job):
    gcs.put("tokens/part-0", b"text")
    gcs.is_forbidden = True
    flag = f"--input_files_dir={gcs.url('tokens')}"
    job.attempt(flag, env=gcs.env).fails(gcs.url("tokens"), "Forbidden", "credentials")
    assert len(gcs.requests) == 1
