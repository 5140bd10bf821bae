"""`python -m benchmarks` runs sections and saves their results. No test judges a speed."""

import importlib
import json
import re
import sys

import pytest

from benchmarks import __main__ as runner
from benchmarks import sections
from benchmarks.bench import PEERS
from benchmarks.figures import Figure, table
from tests.support.processes import Command, python


@pytest.mark.parametrize("section", ["overhead", "balance", "pipe", "save_pause"])
def test_a_section_without_peers_is_printed_and_saved(tmp_path, section):
    result = python("benchmarks", "--quick", f"--output_dir={tmp_path}", section).ok()
    saved = json.loads((tmp_path / f"{section}.json").read_text())
    assert saved["quick"] and saved["figures"]
    result.says((tmp_path / f"{section}.md").read_text().strip(), "mean nothing")


def test_an_unknown_section_is_refused():
    python("benchmarks", "bret").fails("unknown section", "bret", "old_scripts")


def test_a_section_without_its_data_is_skipped_and_a_failure_stops_no_other(tmp_path):
    flags = (f"--output_dir={tmp_path}", f"--checkpoints={tmp_path}/absent")
    result = python("benchmarks", *flags, "freeze_time", "mrpc")
    assert result.status == 1
    result.says("freeze_time failed", str(tmp_path / "freeze_time.log"), "Skipped", "--mrpc")


def test_the_gpu_sections_import_nothing_of_harness():
    code = (
        "import sys, benchmarks.__main__, benchmarks.sections.gpu; print('harness' in sys.modules)"
    )
    Command(sys.executable, "-c", code).result().ok().says("False")


def test_every_section_is_a_documented_function():
    for name, (module, _) in sections.SECTIONS.items():
        assert getattr(importlib.import_module(f"benchmarks.sections.{module}"), name).__doc__


def test_every_peer_script_that_is_named_exists():
    sources = "".join(path.read_text() for path in PEERS.parent.glob("[st]*/*.py"))
    named = re.findall(r'(?:PEERS / \(?|setup\.(?:torch|original)\()"(\w+\.py)"', sources)
    assert len(named) > 10 and all((PEERS / name).exists() for name in named)


def test_a_missed_target_is_marked():
    figures = [Figure("a", [1, 2, 9], at_least=3), Figure("b", [1], under=2), Figure("c", [1])]
    assert [figure.is_met for figure in figures] == [False, True, True]
    assert table(figures).count("missed") == 1 and "1 of 2" in table(figures)
    assert not Figure("d", [float("nan")], under=1).is_met


@pytest.mark.parametrize(("section", "status"), [("bert_parity", 1), ("bert", 0)])
def test_a_missed_target_fails_only_a_section_that_checks_results(
    tmp_path, monkeypatch, section, status
):
    monkeypatch.setattr(runner.processes, "in_child", lambda *_: [Figure("a", [2], under=1)])
    monkeypatch.setattr(sys, "argv", ["benchmarks", f"--output_dir={tmp_path}", section])
    assert runner.main() == status


def test_a_public_program_is_verified_and_runs_to_its_end(downloads, tmp_path):
    flags = (f"--output_dir={tmp_path}", f"--work_dir={downloads}", "--only=gcn")
    result = python("benchmarks", *flags, "old_verified", "old_finished").ok()
    result.says("gcn: match", "trained variables compared, of 4 | 4", "gcn: s")


def test_the_stand_ins_reach_a_script_and_import_no_tensorflow():
    code = "import pynvml, socket, sys; print('tensorflow' in sys.modules); socket.getaddrinfo()"
    env = {"PYTHONPATH": str(PEERS / "stand_ins")}
    Command(sys.executable, "-c", code, env=env).result().says("False", "no download")
