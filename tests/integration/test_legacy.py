"""How `harness.legacy` starts a script. None of this imports TensorFlow."""

import json
import signal
import sys

import pytest

from tests.support.old_code import legacy, start, write
from tests.support.processes import ROOT, Command

WHO_AM_I = """
    import json, sys
    import neighbour
    print(json.dumps([__name__, sys.argv[1:], "tensorflow" in sys.modules, sys.path[0]]))
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["my job/train.py"], ["--tf2", "--", "my job/train.py"]])
def test_a_script_starts_as_under_python(tmp_path, target):
    script = write(tmp_path / "my job/train.py", WHO_AM_I)
    write(tmp_path / "my job/neighbour.py", "")
    own = ["--help", "--tf2", "--check", "a b", "--flagfile=none", ""]
    result = legacy(*target, *own, cwd=tmp_path).fails(status=7)
    assert json.loads(result.output) == ["__main__", own, False, str(script.parent)]


def test_a_module_starts_as_under_python(tmp_path):
    write(tmp_path / "job/train.py", WHO_AM_I)
    write(tmp_path / "neighbour.py", "")
    result = legacy("--throughput_every_steps", 5, "-m", "job.train", "-m", cwd=tmp_path)
    assert json.loads(result.fails(status=7).output) == ["__main__", ["-m"], False, str(tmp_path)]


def test_a_traceback_shows_only_the_script(tmp_path):
    write(tmp_path / "train.py", "1 / 0")
    result = legacy("train.py", cwd=tmp_path).says("train.py", "ZeroDivisionError")
    assert result.status == 1 and result.output.count("File ") == 1


def test_without_the_flag_a_signal_is_the_scripts_own(tmp_path):
    write(tmp_path / "train.py", "import time; print('up', flush=True); time.sleep(200)")
    with start("train.py", cwd=tmp_path) as running:
        running.wait_for("up")
        running.process.terminate()
        assert running.result().status == -signal.SIGTERM


def test_child_processes_get_the_patches(tmp_path):
    source = """
        import multiprocessing, subprocess, sys
        from collections import Mapping

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=print, args=["spawned"])
            child.start()
            child.join()
            subprocess.run([sys.executable, "-c", "import numpy; print(numpy.int)"])
    """
    write(tmp_path / "train.py", source)
    legacy("train.py", cwd=tmp_path).ok().says("spawned", "<class 'int'>")


def test_the_users_sitecustomize_and_interpreter_options_still_apply(tmp_path):
    write(tmp_path / "site/sitecustomize.py", "print('customised')")
    write(tmp_path / "train.py", "import sys; print('optimised', sys.flags.optimize)")
    command = (sys.executable, "-O", "-m", "harness.legacy", "train.py")
    result = Command(*command, cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}/site:{ROOT}"}).result()
    assert result.ok().output.endswith("customised\ncustomised\noptimised 1\n")


def test_a_real_package_wins_over_its_stand_in(tmp_path):
    write(tmp_path / "train.py", "import dllogger; print(dllogger.init.__module__)")
    legacy("train.py", cwd=tmp_path).ok().says("harness.legacy.shims.dllogger")
    write(tmp_path / "packages/dllogger/__init__.py", "def init(): pass")
    result = legacy("train.py", cwd=tmp_path, packages=tmp_path / "packages")
    assert result.ok().output == "dllogger\n"


def test_a_module_from_an_old_protoc_loads(tmp_path):
    from google.protobuf import descriptor_pb2

    file = descriptor_pb2.FileDescriptorProto(name="job.proto", package="job")
    kinds = descriptor_pb2.FieldDescriptorProto
    file.message_type.add(name="Config").field.add(
        name="steps", number=1, type=kinds.TYPE_INT32, default_value="12"
    )
    source = f"""
        from google.protobuf import descriptor as _descriptor
        _b = lambda text: text.encode("latin1")
        DESCRIPTOR = _descriptor.FileDescriptor(
          name="job.proto", package="job", serialized_pb=_b({str(file.SerializeToString())[1:]}))
        _STEPS = _descriptor.FieldDescriptor(
          "steps", "job.Config.steps", 0, 1, 5, 1, 1, *[None] * 7)
    """
    write(tmp_path / "job_pb2.py", source)
    script = write(tmp_path / "train.py", "import job_pb2; print(job_pb2.Config().steps)")
    assert Command(sys.executable, script).result().says("created directly").status == 1
    assert legacy(script, cwd=tmp_path).ok().output == "12\n"


def test_importing_harness_turns_nothing_on():
    source = """
import collections, sys, harness, harness.legacy.activation, numpy
assert not hasattr(collections, "Mapping") and not hasattr(numpy, "asscalar")
assert "tensorflow" not in sys.modules
import dllogger
"""
    Command(sys.executable, "-c", source).result().says("No module named 'dllogger'")


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ([], ["no script", "-m MODULE"]),
        (["absent.py"], ["absent.py", "not a script", ".py file"]),
        (["."], [". is not a script"]),
        (["-m"], ["-m", "module's name"]),
        (["-m", "absent.train"], ["no module 'absent'", "PYTHONPATH"]),
        (["-m", "train.py"], ["module's name", "'train.py'", "without -m"]),
        (["train.sh"], ["shell script", "-m harness.legacy"]),
        (["python", "train.py"], ["interpreter", "'python'"]),
        (["job.ipynb"], ["notebook", "nbconvert"]),
        (["--batch_size=8", "train.py"], ["--batch_size=8", "not a flag"]),
        (["--throughput_every_steps=0", "train.py"], ["--throughput_every_steps"]),
        (["--throughput_log=job", "train.py"], ["--throughput_log=job", "not a local file"]),
        (["--throughput_log=train.py/log", "train.py"], ["--throughput_log"]),
        (
            ["--throughput_log", "train.py", "train.py"],
            ["--throughput_log=train.py", "not a DLLogger file"],
        ),
    ],
)
def test_a_bad_command_is_explained(tmp_path, arguments, phrases):
    for name in ("train.py", "job/__init__.py", "job.ipynb"):
        write(tmp_path / name, "print('it ran')")
    result = legacy(*arguments, cwd=tmp_path).fails(*phrases)
    assert "it ran" not in result.output


def test_python_does_not_go_on_without_a_patch_that_fails_as_it_starts(tmp_path):
    write(tmp_path / "broken/base64.py", "")  # As if a new Python had lost its names.
    write(
        tmp_path / "job.py",
        """
        import os, subprocess, sys
        os.environ["PYTHONPATH"] += ":broken"
        sys.exit(subprocess.run([sys.executable, "-c", "open('ran', 'w')"]).returncode)
        """,
    )
    legacy("job.py", cwd=tmp_path).fails("old script", "base64", status=1)
    assert not (tmp_path / "ran").exists()
