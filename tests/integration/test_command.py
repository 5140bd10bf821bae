"""The `harness` command, and its completion in real shells."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys

import pytest

from harness import __version__
from harness.__main__ import completions
from harness.registry import PROGRAMS
from tests.support.processes import PATIENCE, ROOT, Command, python


@pytest.fixture
def installed(tmp_path):
    """Variables under which `harness` is a console script like the one that pip writes."""
    (script := tmp_path / "bin/harness").parent.mkdir()
    script.write_text(f"#!{sys.executable}\nfrom harness.__main__ import main\nmain()\n")
    script.chmod(0o755)
    return {"PATH": f"{script.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}


def test_the_version_and_a_misspelt_program():
    assert python("harness", "--version").ok().output == f"harness {__version__}\n"
    python("harness", "freze", "--help").fails("'freze'", "harness freeze")
    python("harness", "--completion", "fish").fails("--completion", "bash", "zsh")


def test_a_program_gets_its_arguments_and_gives_its_exit_code(installed):
    Command("harness", "freeze", "--format", "a b", env=installed).result().fails("--format=a b")
    assert python("harness", "report", "-h").ok() == python("harness.report", "-h")


@pytest.mark.parametrize("options", [("-O", "-m"), ("-Om",)])
def test_pythons_own_options_are_kept(tmp_path, options):
    (script := tmp_path / "old.py").write_text("import sys; print(sys.flags.optimize, sys.argv[1])")
    command = Command(sys.executable, *options, "harness", "legacy", script, "--version")
    command.result().ok().says("1 --version")


def test_a_model_is_found_in_the_working_directory(installed, tmp_path):
    (tmp_path / "my_module.py").write_text("raise SystemExit('my_module was imported')")
    command = Command("harness", "train", "--model=my_module:fn", cwd=tmp_path, env=installed)
    command.result().says("my_module was imported")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("harness bert_p", ["bert_pretrain"]),
        ("harness --v", ["--version"]),
        ("harness --completion ", ["bash", "zsh"]),
        ("harness bert_pretrain --do_eval  --nodo_t", ["--nodo_train"]),
        ("harness train --input_f", ["--input_fn"]),
        ("harness freeze --format=tf", ["tflite"]),
        ("harness freeze --format tf", ["tflite"]),
        ("harness freeze --checkpoint=", []),
        ("harness report ", []),
        ("harness unknown --", []),
        ("", []),
    ],
)
def test_what_completes_a_line(line, expected):
    assert completions(line) == expected


def test_completion_needs_no_tensorflow():
    code = f"""
import sys
from harness.__main__ import completions
assert all("--help" in completions(f"harness {{name}} -") for name in {list(PROGRAMS)})
assert "tensorflow" not in sys.modules
"""
    Command(sys.executable, "-c", code).result().ok()


@pytest.mark.parametrize("shell", [("bash", "--norc"), ("zsh", "-f")], ids=["bash", "zsh"])
def test_tab_completes_programs_flags_values_and_paths(installed, tmp_path, shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"{shell[0]} is not installed")
    (tmp_path / "my_run.pb").touch()
    ours, theirs = pty.openpty()
    environ = {**os.environ, **installed, "HOME": str(tmp_path), "TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(["setsid", "-c", *shell], cwd=tmp_path, env=environ, **streams)

    def answer(keys):
        """Types a line, with Ctrl-A and `printf` before it, and returns what the line became."""
        os.write(ours, f"{keys}\x01printf '<%s>' \x05; echo; echo END$?\n".encode())
        return wait()

    def wait(shown=""):
        while "END0" not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 4096).decode(errors="replace")
        return " ".join(re.findall("<([^%<>]+)>", shown))

    try:
        os.write(ours, f'set -o emacs; eval "$(harness --completion {shell[0]})"'.encode())
        os.write(ours, b"; echo END$?\n")
        wait()
        assert answer("harness fre\t--output_fi\tmy_\t--format=tf\t--checkpoint=my_\t") == (
            "harness freeze --output_file my_run.pb --format=tflite --checkpoint=my_run.pb"
        )
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
