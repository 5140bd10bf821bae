"""Diverged runs, failed writes, read-only runs and rival writers."""

import ctypes
import gzip
import http.server
import os
import resource
import signal
import threading

import pytest

from tests.extended.test_write_drill import check_failing_writes
from tests.support.jobs import make_examples, read_examples, write_examples
from tests.support.processes import Forked, python, wait_until

pytestmark = pytest.mark.faults

LONG = ("--num_train_steps=100", "--num_warmup_steps=0", "--keep_checkpoint_max=1")


@pytest.mark.parametrize(
    "slip",
    [
        ["--learning_rate=5e5"],
        ["--learning_rate=5e5", "--run_steps=1"],
        [
            "--learning_rate=3",
            "--optimizer_type=adam",
            "--run_steps=30",
            "--save_checkpoints_steps=1",
        ],
    ],
    ids=["to infinity", "by its only update", "finite"],
)
def test_after_a_mistyped_rate_the_corrected_command_goes_on_from_before(job, slip):
    for out in ("out", "straight"):
        job.run(*LONG, "--run_steps=10", out=out)
    job.attempt(*LONG, *slip).says("have diverged", "model.ckpt-10, which is kept")
    assert job.out.steps()[0] == 10 and len(job.out.steps()) == 2
    freezing = (f"--checkpoint={job.out}", f"--output_file={job.root / 'model.pb'}")
    Forked("harness.freeze", *freezing).result().says("saved after", "diverged")
    job.run(*LONG, "--run_steps=5").says("had diverged", f"goes back to {job.out}/model.ckpt-10")
    job.run(*LONG, "--run_steps=5", out="straight")
    assert job.out.steps() == [15] and job.out.bits() == job.output("straight").bits()
    assert list(job.out.path.glob("diverged/*/*.index"))


def test_the_same_command_goes_on_from_where_it_was_and_a_new_run_goes_back_to_the_start(job):
    slip = (*LONG, "--learning_rate=3", "--optimizer_type=adam", "--run_steps=4")
    job.run(*slip).says("goes back to the start")
    job.run(*slip, "--run_steps=2").says("(step 4)", "saved after", "diverged")
    job.run(*LONG, "--run_steps=3").says("goes back to the start", "from random weights")
    assert job.out.steps() == [3]


def test_a_log_that_cannot_be_written_does_not_end_training(trained):
    (trained.root / "events").write_text("a file where the directory should be")
    places = ("--dllog_path=/dev/full", f"--tensorboard_dir={trained.root / 'events'}")
    result = trained.run(*places, out="again").says(
        "/dev/full: No space left", "TensorBoard's events"
    )
    assert result.output.count("cannot write to /dev/full") == 1
    assert trained.output("again").bits() == trained.out.bits()


def close_the_terminal():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def test_a_hangup_saves(job):
    with job.start(*job.endless, prepare=close_the_terminal) as running:
        wait_until(
            lambda: (
                (job.out / "dllog.json").exists()
                and 'total_loss": ' in (job.out / "dllog.json").read_text()
            )
        )
        running.process.send_signal(signal.SIGHUP)
        running.result().says("SIGHUP to rank 0 stopped training", "which is saved")
    assert job.out.steps() == job.out.column("step")[-1:]


def obey_permissions():
    """Root gives up its right to write anywhere."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    ctypes.CDLL(None).capget(header, sets)
    sets[0] &= ~2
    sets[1] &= ~2
    ctypes.CDLL(None).capset(header, sets)


@pytest.mark.parametrize(
    ("name", "flags", "key"),
    [
        ("trained", ["--nodo_train", "--do_eval"], "masked_lm_loss"),
        ("trained_resnet", ["--mode=evaluate"], "top1_accuracy"),
        ("trained_classifier", ["--nodo_train", "--do_eval"], "eval_accuracy"),
    ],
)
def test_a_read_only_run_is_evaluated(request, name, flags, key):
    job = request.getfixturevalue(name)
    paths = [job.out.path, *job.out.path.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = job.out.snapshot()
    try:
        job.run(*flags, prepare=obey_permissions).says("is read-only", f"{key} : ")
        job.attempt(prepare=obey_permissions).fails("writable")
    finally:
        for path in paths:
            path.chmod(0o755)
    assert job.out.snapshot() == before


def small_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_full_tmpdir_is_named(job):
    write_examples(path := job.data / "part-0", make_examples(400))
    path.write_bytes(gzip.compress(path.read_bytes()))
    job.attempt(prepare=small_files).fails("cannot write a temporary file", "set TMPDIR", status=1)


@pytest.fixture
def make_records(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    flags = (
        "--input_file=texts",
        "--vocab_file=vocab.txt",
        "--output_file=r/part",
        "--dupe_factor=1",
    )
    return lambda *more, **options: Forked(
        "harness.bert_data", *flags, *more, cwd=tmp_path, **options
    )


def stall_once_begun():
    from harness.data.formats.shards import ShardWriter

    write = ShardWriter.write
    ShardWriter.write = lambda *given: (
        write(*given),
        print("begun", flush=True),
        wait_until(lambda: os.path.exists("go")),
    )


def test_a_second_record_job_with_the_same_output_is_refused(make_records, tmp_path):
    (tmp_path / "texts/a.txt").write_text("a a\na a\n\n" * 30)
    with make_records(prepare=stall_once_begun) as first:
        first.wait_for("begun")
        make_records().result().fails("another job", "writing r/part")
        (tmp_path / "go").touch()
        first.result().ok().says(
            f"Wrote {len(read_examples(wait_for_file(tmp_path / 'r/part')))} records"
        )


def wait_for_file(path):
    wait_until(path.exists)
    return path


def test_texts_are_found_in_any_case_and_others_are_named(make_records, tmp_path):
    for name, word in (("a.txt", "a"), ("B.TXT", "b"), ("wiki_00", "c")):
        (tmp_path / "texts" / name).write_text(f"{word} {word}\n{word}\n\n" * 9)
    make_records().result().fails("much other data", "wiki_00")
    (tmp_path / "texts/wiki_00").write_text("c")
    make_records().result().ok().says("1 file(s)", "not *.txt", "wiki_00")
    assert {5, 6} < {n for x in read_examples(tmp_path / "r/part") for n in x["input_ids"]}


class FailingHub(http.server.BaseHTTPRequestHandler):
    """It has a config and weights, and then the connection drops."""

    def do_HEAD(self):
        if not self.path.endswith(("/config.json", "/model.safetensors")):
            return
        self.send_response(200)
        for key, value in {
            "X-Repo-Commit": "0" * 40,
            "ETag": f'"{len(self.path)}"',
            "Content-Length": "2",
        }.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(b"{}")

    do_GET = do_HEAD


def test_a_lost_connection_is_not_taken_for_a_missing_file(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FailingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        result = python(
            "harness.weights", "import", "a/b", f"--output_dir={tmp_path / 'out'}", env=env
        )
        hub.shutdown()
    result.fails("preprocessor_config.json cannot be fetched", "the network", status=1)


@pytest.mark.parametrize("name", ["training", "records", "export"])
def test_a_sample_of_the_write_drill(tmp_path, name):
    check_failing_writes(tmp_path, name, sample=5, seed=1)
