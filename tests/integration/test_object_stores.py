"""Jobs whose every path is on a real S3 server."""

import sys
import time
import uuid

import pytest

from tests.support.jobs import Output, read_examples
from tests.support.processes import PATIENCE, Command, Forked, python
from tools.s3_server import Server


@pytest.fixture
def s3(job, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = Server(f"bucket-{uuid.uuid4()}")
    server.put(job.config, "config.json")
    for path in job.data.iterdir():
        server.put(path, f"train data/{path.name}")
    yield server
    server.stop()


def start(job, s3, *extra, host="first"):
    """Another `host` has none of the first one's local files."""
    flags = (
        f"--bert_config_file={s3.url('config.json')}",
        f"--input_files_dir={s3.url('train data')}",
        f"--output_dir={s3.url('run')}",
        "--save_checkpoints_steps=4",
    )
    return job.start(*flags, *extra, env={**s3.env, "XDG_CACHE_HOME": str(job.root / host)})


def test_a_job_killed_in_an_upload_resumes_bit_equal_and_freezes(job, s3):
    s3.hold_upload("model.ckpt-8.data-00000-of-00001")
    with start(job, s3) as running:
        assert s3.is_holding.wait(PATIENCE), running.output()
    assert [key for key in s3.listed() if key.endswith(".index")] == ["run/model.ckpt-4.index"]
    start(job, s3, host="second").result().ok().says(f"Resuming from {s3.url('run')}/model.ckpt-4")
    job.run(out="straight")
    s3.fetch("run", job.root)
    assert job.output("run").bits() == job.output("straight").bits()

    paths = (f"--checkpoint={s3.url('run')}", f"--output_file={s3.url('export/model.pb')}")
    Forked("harness.freeze", *paths, env=s3.env).result().ok().says("model.ckpt-12")
    assert "export/model.pb" in s3.listed()


def test_a_job_outlives_the_servers_restart(job, s3):
    s3.hold_upload("model.ckpt-4.index")
    with start(job, s3) as running:
        assert s3.is_holding.wait(PATIENCE), running.output()
        s3.stop()
        running.wait_for("trying again")
        s3.start()
        running.result().ok()
    assert "run/model.ckpt-12.index" in s3.listed()


def test_a_missing_object_or_bucket_is_named(job, s3):
    start(job, s3, f"--input_files_dir={s3.url('none')}").result().fails(s3.url("none"))
    start(job, s3, "--output_dir=s3://no-such-bucket/run").result().fails("s3://no-such-bucket")


def test_a_listing_of_several_pages_is_read_whole(job, s3):
    keys = [f"many/part-{number:04}" for number in range(1001)]
    s3.fill(keys, b"x")
    script = f"from harness.storage import remote; url = {s3.url('many')!r}; "
    script += "print(len(remote.store_of(url).under(url)), 'objects')"
    Command(sys.executable, "-c", script, env=s3.env).result().ok().says("1001 objects")


def test_weights_flagfiles_and_logs_on_a_store(trained, s3):
    for path in trained.out.path.glob("model.ckpt-12.*"):
        s3.put(path, f"old/{path.name}")
    root = f"s3://{s3.bucket}"
    s3.fill(["job.flags"], b"--bert_config_file=config.json --nodo_train --do_eval")
    places = (f"--init_checkpoint={root}/old/model.ckpt-12", f"--dllog_path={root}/logs/run.json")
    flags = (f"--flagfile={root}/job.flags", *places)
    trained.run(*flags, out="scored", env=s3.env)
    assert trained.output("scored").results() == {**trained.out.results(), "global_step": 0}
    s3.fetch("logs", trained.root)
    assert "masked_lm_loss" in (trained.root / "logs/run.json").read_text()


def test_work_that_never_reached_the_store_outlives_the_next_attempt(job, s3):
    s3.hold_upload("model.ckpt-8.index")
    s3.fill(["run/other/model.ckpt-3.data-00000-of-00001"], b"another job's upload")
    with start(job, s3) as running:
        assert s3.is_holding.wait(PATIENCE), running.output()
    start(job, s3).result().ok().says("never uploaded", "first/harness/unsent")
    (kept,) = job.root.glob("first/harness/unsent/*")
    assert Output(kept).tensors(8)["global_step"] == 8
    assert s3.listed("run/other")


def test_texts_of_any_name_become_records_of_any_name(job, s3):
    s3.fill(["wiki/wiki_00", "wiki/wiki_01"], b"a b\nb a\n\na a\nb b\n\n")
    s3.fill(["vocab.txt"], b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    flags = (f"--input_file={s3.url('wiki/wiki_*')}", f"--vocab_file={s3.url('vocab.txt')}")

    def make(output):
        return Forked("harness.bert_data", *flags, f"--output_file={output}", env=s3.env).result()

    make(s3.url("made/train.tf_record")).ok()
    s3.fetch("made", job.root)
    assert {5, 6} < {
        n for x in read_examples(job.root / "made/train.tf_record") for n in x["input_ids"]
    }
    for incomplete in ("s3://", s3.url("")):
        make(incomplete).fails("--output_file", "is incomplete")


def with_store(s3, script, **env):
    head = (
        f"from harness.storage import remote; url = {s3.url('x')!r}; store = remote.store_of(url)\n"
    )
    return Command(sys.executable, "-c", head + script, env={**s3.env, **env}).result()


def test_a_late_failure_of_one_part_does_not_end_a_long_upload(job, s3):
    with (job.root / "large").open("wb") as file:
        file.truncate(120 << 20)
    parts = []

    def fault(environ):
        if "partNumber=" in environ["QUERY_STRING"]:
            parts.append(environ["QUERY_STRING"])
            if len(parts) == 3:
                time.sleep(1.5)
                return "503 Service Unavailable", "ServiceUnavailable"

    s3.fault = fault
    script = f"import pathlib; store.upload(pathlib.Path({str(job.root / 'large')!r}), url)"
    with_store(s3, script, HARNESS_STORAGE_PATIENCE_SECS="1").ok()
    assert "x" in s3.listed() and len(parts) == len(set(parts)) + 1


def test_the_retry_clock_starts_at_the_first_failure(s3):
    puts = []

    def fault(environ):
        puts.append(environ["REQUEST_METHOD"])
        if puts.count("PUT") == 1:
            time.sleep(1.5)
            return "400 Bad Request", "IncompleteBody"

    s3.fault = fault
    with_store(s3, "store.upload(b'content', url)", HARNESS_STORAGE_PATIENCE_SECS="1").ok()
    assert "x" in s3.listed()


def test_credentials_that_worked_may_fail_for_a_moment(s3):
    refusals = [("400 Bad Request", "ExpiredToken")] * 2
    s3.fault = lambda environ: environ["REQUEST_METHOD"] == "PUT" and refusals and refusals.pop()
    with_store(s3, "store.under(url); store.upload(b'content', url)").ok()
    assert not refusals and "x" in s3.listed()


def test_a_placeholder_never_reads_as_zeros(job, s3):
    script = f"""
from harness.storage import inputs, placeholders
path = inputs.local({s3.url("train data")!r}, "--data") + "/part-0"
assert placeholders.open_binary(path).read() == open({str(job.data / "part-0")!r}, "rb").read()
try:
    open(path, "rb")
except OSError:
    print("it fails")
"""
    with_store(s3, script, XDG_CACHE_HOME=str(job.root)).ok().says("it fails")


def test_a_diverged_run_goes_back_on_another_host(job, s3):
    flags = ("--num_train_steps=100", "--num_warmup_steps=0", "--keep_checkpoint_max=2")
    start(job, s3, *flags, "--run_steps=4").result().ok()
    start(
        job, s3, *flags, "--run_steps=12", "--learning_rate=3", "--optimizer_type=adam"
    ).result().ok()
    start(job, s3, *flags, "--run_steps=1", host="second").result().ok().says("back to", "(step 4)")
    indexes = [key for key in s3.listed("run/model") if key.endswith(".index")]
    assert indexes == ["run/model.ckpt-4.index", "run/model.ckpt-5.index"]


def test_a_rank_of_many_reads_little_more_than_it_trains_on(tmp_path):
    flags = ("read_bytes", "--quick", f"--output_dir={tmp_path}")
    python("benchmarks", *flags).ok().says("Every target is met")


def test_the_sharded_order_on_a_store_gives_the_batches_of_a_disk(job, s3):
    start(job, s3, "--data_order=sharded").result().ok()
    job.run("--data_order=sharded", out="local")
    s3.fetch("run", job.root)
    assert job.output("run").bits() == job.output("local").bits()
