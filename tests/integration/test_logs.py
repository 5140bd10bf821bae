"""DLLogger, TensorBoard, the terminal and the Python API."""

import datetime
import io
import logging
import os
import pty
import re
import subprocess
import sys

import pytest

import harness
from harness import app
from harness.compat import tf
from harness.logs.clock import Clock
from harness.logs.console import QuietBackend
from tests.support.processes import Command


def scalars(directory, tag):
    events = [
        event
        for path in directory.glob("events.out.tfevents.*")
        for event in tf.train.summary_iterator(str(path))
    ]
    return {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == tag}


def test_records_hold_numbers_and_agree_with_the_other_outputs(trained):
    out = trained.out
    assert out.column("step") == list(range(1, 13))
    for update in out.updates():
        assert all(type(value) in (int, float) for value in update.values())
        assert update["total_loss"] == pytest.approx(update["mlm_loss"] + update["nsp_loss"])
        assert 0 <= update["input_wait"] < 4 / update["throughput_train"]
    epoch = out.updates()[:10]
    tokens = sum(4 * u["tokens_per_second"] / u["throughput_train"] for u in epoch)
    assert tokens == pytest.approx(sum(sum(x["input_mask"]) for x in trained.examples))
    timed = sum(4 / rate for rate in out.column("throughput_train")[5:])
    assert out.summary()["throughput_train"] == pytest.approx(7 * 4 / timed)

    (parameters,) = [record["data"] for record in out.log() if record.get("step") == "PARAMETER"]
    assert parameters.items() >= {"dialect": "nvidia", "global_batch": 4, "seed": 7}.items()
    assert list(scalars(out.path, "loss").values()) == out.column("total_loss")
    assert scalars(out / "eval", "loss") == {12: pytest.approx(out.results()["loss"])}
    assert {key: out.summary()[key] for key in out.results()} == pytest.approx(out.results())


def test_an_interval_is_averaged(trained):
    trained.run("--display_loss_steps=5", out="sparse")
    updates, losses = trained.output("sparse").updates(), trained.out.column("total_loss")
    assert [update["step"] for update in updates] == [1, 5, 10]
    assert updates[2]["avg_loss_step"] == pytest.approx(sum(losses[5:10]) / 5)


def test_a_run_too_short_to_time_says_so(job):
    result = job.run("--num_train_steps=3", "--do_eval", "--max_eval_steps=1")
    assert re.findall(r"(\w+) was too short", result.output) == ["Training", "Inference"]
    assert not job.out.summary().keys() & {"throughput_train", "throughput_val"}


def test_the_clock_leaves_out_warm_up_and_pauses():
    times = iter([0, 10, 11, 11, 50, 52])
    clock = Clock(warm_up_laps=1, now=lambda: next(times))
    assert (clock.lap(8), clock.lap(8)) == (10, 1)
    with clock.paused():
        pass
    assert clock.lap(8) == 2
    assert (clock.timing.throughput, clock.timing.all_seconds) == (16 / 3, 52)


def test_a_terminal_gets_a_progress_bar_and_no_noise(job):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "harness.bert_pretrain", *job.flags("--do_eval")]
    environ = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    environ |= {"TERM": "xterm", "COLUMNS": "80"}
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environ)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    loss = job.out.column("total_loss")[-1]
    assert re.search(rf"Training .* 12/12 steps  ETA .* loss {loss:.4f} .* sequences/s", text), text
    assert "Iteration:" not in text and "masked_lm_accuracy : " in text, text
    own = re.sub("INFO:tensorflow:(Total|Throughput) ", "", text)  # NVIDIA's scripts need these.
    assert not re.search("(?i)deprecat|warning|tensorflow|cuda", own), text


def test_a_file_gets_few_and_short_lines_unless_all_are_asked_for(job):
    flags = ("--num_train_steps=100", "--nouse_xla")
    quiet = job.run(*flags).says("INFO:tensorflow:Throughput Average (sentences/sec) = ").output
    lines = re.findall(".* Iteration: .*", quiet)
    assert 20 <= len(lines) < 50 and max(map(len, lines)) <= 132 and "\x1b" not in quiet
    assert re.findall(r"(\w+) : ", lines[2]) == ["throughput_train", "total_loss", "learning_rate"]
    assert f"total_loss : {job.out.column('total_loss')[2]:.3f}"[:-1] in lines[2]
    assert job.out.column("step") == list(range(1, 101))

    full = job.run(*flags, "--verbose_logging", out="full").output
    assert len(re.findall(" Iteration: .* mlm_loss : .* input_wait : ", full)) == 100


def test_after_the_first_lines_a_file_gets_one_every_few_seconds(capsys):
    backend, now = QuietBackend(str), datetime.datetime.now()
    backend.log(now, 0, "PARAMETER", {"seed": 1})
    for step in range(1, 31):
        backend.log(now, step, step, {"total_loss": 1 / 3, "other": 1, "attempt": 2})
    backend.log(now, 30, 30, {"eval_loss": 0.5})
    assert [line.partition(" - ")[2] for line in capsys.readouterr().out.splitlines()] == [
        *(f"{step} total_loss : 0.333333  attempt : 2 " for step in (*range(1, 21), 25, 30)),
        "30 eval_loss : 0.5 ",
    ]


@pytest.mark.ranks
def test_horovodrun_shows_no_half_lines(job):
    # With MPI where that is built: mpirun tags each write, whether or not it is a whole line.
    launch = ("horovodrun", "-np", 2, sys.executable, "-u", "-m", "harness", "bert_pretrain")
    result = Command(*launch, *job.flags("--do_eval", "--nouse_xla")).result().ok()
    for line in result.says("Iteration: 3 ", "Saved").output.splitlines():
        assert len(re.findall("<std(?:out|err)>:", line)) == 1 and line[-2:] != ">:", line


def test_under_a_launcher_print_writes_a_line_at_once(monkeypatch):
    class Writes(io.BytesIO):
        def write(self, data):
            written.append(bytes(data))

    written = []
    monkeypatch.setattr(logging.getLogger("harness"), "handlers", [logging.NullHandler()])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Writes(), write_through=True))
    monkeypatch.setattr(sys, "stderr", sys.stdout)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    app.start_logging()
    print("a", "line")
    assert written == [b"a line\n"]


def test_a_users_hook_sees_every_step_and_a_backend_every_record(job):
    class Hook(tf.train.SessionRunHook):
        def after_run(self, context, values):
            steps.append(context.session.run(tf.train.get_global_step()))

    class Backend:
        verbosity = 0

        def metadata(self, timestamp, elapsedtime, metric, metadata):
            pass

        def log(self, timestamp, elapsedtime, step, data):
            assert isinstance(timestamp, datetime.datetime) and elapsedtime >= 0
            records.append(step)

        def flush(self):
            records.append("flushed")

    steps, records = [], []
    flags = job.flags("--do_eval", "--num_train_steps=3", "--num_accumulation_steps=2")
    results = harness.run("bert_pretrain", flags, hooks=[Hook()], log_backends=[Backend()])
    assert steps == [0, 1, 1, 2, 2, 3]
    assert records[:4] == [1, 2, 3, ()] and records[-1] == "flushed"
    assert results == pytest.approx(job.out.results())
    with pytest.raises(harness.InputError, match="not a training program"):
        harness.run("freeze", [])
