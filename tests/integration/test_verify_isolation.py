"""A script that harness.verify runs sees the user's files and its own writes, and changes none."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from harness.verify.probe import isolation
from tests.support.old_code import legacy, write
from tests.support.processes import PATIENCE, ROOT, Command, Result
from tools.s3_server import Server

SCRIPTS = ROOT / "tests/support/isolated"
LEGACY = (sys.executable, "-m", "harness.legacy")
NOBODY = 65534
# Without Landlock, a write that is not redirected would reach the files, and the test would see it.
TIERS = ["overlay", "redirection"]

pytestmark = pytest.mark.xdist_group("isolation")


def contents(top):
    def describe(path):
        facts = path.lstat()
        return facts.st_mode, facts.st_mtime_ns, path.is_file() and path.read_bytes()

    return {path: describe(path) for path in [top, *top.rglob("*")]}


def isolated(tier, python, cwd, *arguments, env=None):
    """Runs a script, checks that `cwd` is as it was, and returns the result and the notes."""
    if tier == "overlay" and subprocess.run("unshare -rm true", shell=True).returncode:
        pytest.skip("this system allows no mount namespace")
    before = contents(cwd)
    # overlayfs takes a comma and a colon in its options for separators.
    scratch, shared = (tempfile.mkdtemp(prefix=x, dir=cwd.parent) for x in ("a, b:", "shared"))
    landlock = "yes" if tier == "landlock" else "no"
    command = [*python, SCRIPTS / "start.py", scratch, shared, landlock, *arguments]
    ended = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        preexec_fn=isolation.preexec_fn(scratch, shared, command) if tier == "overlay" else None,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    isolation.remove(scratch)
    assert contents(cwd) == before and not os.path.exists(scratch)
    notes = Path(shared, "notes.json")
    notes = " ".join(json.loads(notes.read_text())) if notes.exists() else ""
    if ended.returncode == 0:
        assert ("no overlay" in notes) == (tier != "overlay")
    return Result(ended.returncode, ended.stdout), notes


def make_files(top):
    for name in ("model/weights", "model/log", "model/eval/events", "data/deep/part"):
        write(top / name, "old")
    (top / "latest").symlink_to(top / "model")
    return top


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path / "files")


@pytest.fixture(scope="module")
def production(tmp_path_factory):
    top = write(tmp_path_factory.mktemp("isolation") / "production/log", "old").parent
    legacy(SCRIPTS / "tensorflow_job.py", "first", cwd=top).ok()
    return top


@pytest.mark.parametrize("tier", [*TIERS, "landlock"])
def test_python_sees_its_own_changes(tier, files):
    isolated(tier, [sys.executable], files, SCRIPTS / "python_job.py")[0].ok()


@pytest.mark.parametrize("tier", ["redirection", "landlock"])
def test_an_old_python_sees_its_own_changes(tier, old_python, files):
    isolated(tier, [old_python], files, SCRIPTS / "python_job.py")[0].ok()


@pytest.mark.parametrize("tier", TIERS)
def test_a_job_resumes_and_saves_on_the_new_tensorflow(tier, production):
    # No file system has this scheme, so any call that is not diverted fails.
    job = (SCRIPTS / "tensorflow_job.py", "again", "store://bucket")
    result, notes = isolated(tier, LEGACY, production, *job)
    result.ok()
    assert "store://bucket" in notes


@pytest.mark.parametrize("tier", TIERS)
def test_a_job_resumes_and_saves_on_the_old_tensorflow_and_in_s3(tier, production, old_python):
    server = Server("bucket")
    try:
        for path in filter(Path.is_file, production.rglob("*")):
            server.put(path, f"job/{path.relative_to(production)}")
        methods = []
        server.fault = lambda x: methods.append(x["REQUEST_METHOD"])
        env = {**server.env, "S3_USE_HTTPS": "0"}
        env["S3_ENDPOINT"] = env["AWS_ENDPOINT_URL"].partition("://")[2]
        job = (SCRIPTS / "tensorflow_job.py", "again", "s3://bucket/job", "stored")
        result, notes = isolated(tier, [old_python], production, *job, env=env)
        result.ok()
        assert set(methods) == {"GET", "HEAD"}
        assert "s3://bucket" in notes
    finally:
        server.stop()


def test_an_eager_job_resumes_and_exports(production):
    python = (*LEGACY, "--tf2")
    isolated("redirection", python, production, SCRIPTS / "eager_job.py")[0].ok()


@pytest.mark.parametrize("tier", [*TIERS, "landlock"])
def test_a_program_that_the_script_starts_changes_nothing(tier, files):
    source = "import os; print('status', os.system('rm -r model'), os.path.exists('model'))"
    result, notes = isolated(tier, [sys.executable], files, write(files / "job.py", source))
    if tier == "overlay":
        result.ok().says("status 0 False")
    elif "is refused" in notes:
        result.says("Permission denied", "True")
    else:
        assert result.status == 1
        result.says("may not start", "rm -r model", "unshare")


def test_a_container_that_may_not_mount_falls_to_redirection(files, tmp_path):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("taking a capability from root needs root and setpriv")
    source = """
        import os, sys
        from harness.verify.probe import isolation
        isolation.preexec_fn(*sys.argv[1:])()
        print(isolation.enter(*sys.argv[1:]))
        os.remove("model/weights")
    """
    python = ("setpriv", "--bounding-set=-sys_admin", sys.executable, "-c", textwrap.dedent(source))
    directories, env = (tmp_path / "scratch", tmp_path / "shared"), {"PYTHONPATH": str(ROOT)}
    Command(*python, *directories, cwd=files, env=env).result().ok().says("no overlay")
    assert (files / "model/weights").exists()


def test_a_script_may_not_run_where_writes_are_real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(isolation.IsolationError, match="writes are real"):
        isolation.enter(str(tmp_path / "scratch"), str(tmp_path))


AS_A_USER = """
    # The other user may be unable to read this Python, so all that the job needs is imported first.
    import ctypes, glob, multiprocessing.connection, multiprocessing.popen_fork, os, subprocess, sys
    from harness.verify.probe import isolation

    top, job = sys.argv[1], compile(open(sys.argv[2]).read(), sys.argv[2], "exec")
    # With a mount below it, a directory cannot be a lower layer.
    for name in ("/mounted", "/closed/mounted"):
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", top + name], check=True)
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # Makes /proc/self the user's own, as starting a program would.
    os.chdir(top + "/of_root/of_root/files")
    isolation.preexec_fn(top + "/own/scratch", top + "/own/shared")()
    print("notes", isolation.enter(top + "/own/scratch", top + "/own/shared"), os.getuid())
    exec(job, {})
    for path in (top + "/mounted/new", top + "/beside", top + "/own/shared/recording"):
        with open(path, "w") as file:
            file.write("new")
"""


def test_the_overlay_needs_no_privilege():
    if os.geteuid() or subprocess.run("unshare -m true", shell=True).returncode:
        pytest.skip("becoming another user, with a mount of the test's own, needs root")
    top = Path(tempfile.mkdtemp())
    try:
        files = make_files(top / "of_root/of_root/files")
        for name in ("mounted", "own", "closed", "closed/mounted"):
            (top / name).mkdir(0o700)
        beside = write(top / "beside", "old")
        for path in [top, top / "own", beside, files, *files.rglob("*")]:
            os.lchown(path, NOBODY, NOBODY)
        before = contents(files)
        script = write(top / "user.py", AS_A_USER)
        command = ["unshare", "-m", sys.executable, script, top, SCRIPTS / "python_job.py"]
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
        Result(ended.returncode, ended.stdout + ended.stderr).ok().says(f"notes [] {NOBODY}")
        assert contents(files) == before and beside.read_text() == "old"
        assert (top / "own/shared/recording").read_text() == "new"
    finally:
        shutil.rmtree(top)
