"""What the report and the doctor say of slow ops, weight decay and a busy machine."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest

from harness.host import hardware, load
from harness.logs import trace
from tests.support.logs import finished, line, report, runs, strict_json, write
from tests.support.processes import Forked


@pytest.mark.parametrize(("slow", "words"), [(310, "3 ops take 93%"), (1, "try a larger batch")])
def test_a_profiles_slowest_ops_are_shown_and_blamed(tmp_path, slow, words):
    work = {"flops": 1, "peak_flops_per_second": 1}
    path = write(tmp_path, finished(timed=work, profile_steps="2:2"))
    lengths = [slow] * 3 + [1] * 70
    spans = [
        trace.Span(2, "cpu", f"op{n}", "Conv", sum(lengths[:n]), x) for n, x in enumerate(lengths)
    ]
    trace.write(tmp_path / "trace-2-2.json", spans)
    (run,) = runs(path)
    assert words in run["bottleneck"] and ("larger batch" in run["bottleneck"]) == (slow == 1)
    assert run["slowest_ops"]["op0 (Conv)"] == pytest.approx(slow / sum(lengths))
    assert "op2 (Conv)" in report(tmp_path).ok().printed
    (tmp_path / "trace-2-2.json").write_text('{"traceEvents": [1]}')
    assert runs(path)[0]["slowest_ops"] == {}


@pytest.mark.parametrize("parts", [{"l2_loss": 9.0}, {"cross_entropy": 1.0}, {"L2 loss": 9.0}])
def test_weight_decay_is_told_from_the_rest_of_the_loss(tmp_path, parts):
    path = write(tmp_path, [line(1, total_loss=10.0, **parts)])
    assert runs(path)[0]["weight_decay_loss"] == 9
    assert "Without weight decay 1 " in " ".join(report(tmp_path).ok().printed.split())


def test_output_paths_are_not_flags_that_differ(tmp_path):
    for name in "ab":
        places = dict.fromkeys(("output_dir", "results_dir", "dllog_path", "data_dir"), name)
        write(tmp_path / name, finished(**places))
    printed = report(tmp_path / "a", tmp_path / "b", "--json").ok().printed
    assert strict_json(printed)["differing_flags"] == ["data_dir"]


def test_a_jobs_own_ranks_and_cores_beyond_its_quota_are_not_other_work(monkeypatch):
    monkeypatch.setattr(hardware, "core_quota", lambda: None)
    ranks = [load.Usage({0: 10, 1: 10, 2: 10, 3: 0}, own=10, moment=10)] * 2
    assert load.share_of_others(ranks) == 0.25
    monkeypatch.setattr(hardware, "core_quota", lambda: 2)
    assert load.share_of_others(ranks) == 0


@contextlib.contextmanager
def busy_core():
    """Yields what keeps a child to that core too."""
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        os.sched_setaffinity(spinner.pid, core)
        try:
            yield functools.partial(os.sched_setaffinity, 0, core)
        finally:
            spinner.kill()


def test_the_report_and_the_doctor_notice_a_busy_machine(job):
    with busy_core() as pin:
        job.run("--num_train_steps=300", prepare=pin)
        Forked("harness.doctor", prepare=pin).result().says("note   Load", "'top' shows")
    (run,) = runs(job.out.path)
    assert run["other_work"] > 0.3 and "machine was busy" in run["bottleneck"]
