"""Making and checking the reference environment of `harness.verify`."""

import shlex
import shutil
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.errors import InputError
from harness.verify import environment

# Makes a real virtual environment, whose pip installs an empty TensorFlow.
INSTALLER = """
import pathlib, sys, venv
prefix = pathlib.Path(next(x for x in sys.argv[1:] if x.startswith("/")))
venv.create(prefix, symlinks=True)
print(*sys.argv[1:], file=open(pathlib.Path(__file__).with_name("calls"), "a"))
(next(prefix.glob("lib/*/site-packages")) / "pip.py").write_text('''
import os, pathlib, sys
if "FAILURE" in os.environ:
    sys.exit(os.environ["FAILURE"])
wanted = next(x for x in sys.argv if x.startswith("tensorflow==")).replace("*", "5")
home = pathlib.Path(__file__).parent
(home / (wanted.replace("==", "-") + ".dist-info")).mkdir()
(home / "tensorflow").mkdir()
(home / "tensorflow/__init__.py").write_text(os.environ.get("AT_IMPORT", ""))
pathlib.Path(sys.prefix, "asked").write_text(" ".join(sys.argv))
''')
"""


def program(path, source):
    path.write_text(source)
    path.chmod(0o755)
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    program(tmp_path / "micromamba", f"#!{sys.executable}{INSTALLER}")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    return tmp_path / "a cache/harness"


def folders(cache):
    return [x for x in cache.iterdir() if x.is_dir() and not x.is_symlink()]


def test_concurrent_calls_install_once(cache, tmp_path):
    with ThreadPoolExecutor() as pool:
        (python,) = set(pool.map(environment.provide, ["1.15"] * 3))
    assert python == cache / "tensorflow-1.15/bin/python"
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert "--override-channels --channel conda-forge python=3.7" in call
    assert "h5py<3 protobuf<3.21" in (python.parents[1] / "asked").read_text()


def test_uv_installs_a_patch_release(cache, tmp_path):
    (tmp_path / "micromamba").rename(tmp_path / "uv")
    assert environment.check(environment.provide("2.4.1")).tensorflow_version == "2.4.1"
    assert "--python 3.8" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("FAILURE", "No matching distribution", "PyPI.*--reference_python.*No matching"),
        ("AT_IMPORT", "raise OSError('no libc')", "cannot import.*no libc"),
    ],
)
def test_a_failed_or_killed_attempt_is_not_used(cache, monkeypatch, variable, value, words):
    (killed := cache / ".tensorflow-1.15-killed").mkdir(parents=True)
    (cache / "tensorflow-1.15").symlink_to("deleted")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"(?s){words}"):
        patch.setenv(variable, value)
        environment.provide()
    assert not folders(cache) and not killed.exists()
    assert environment.check(environment.provide()).tensorflow_version == "1.15.5"


def test_an_existing_environment_is_used_or_refused_but_never_replaced(cache, tmp_path):
    environment.provide("2.10")
    (tmp_path / "micromamba").unlink()
    assert environment.provide("2.10").exists()
    (cache / "tensorflow-2.1").symlink_to("tensorflow-2.10")
    with pytest.raises(InputError, match=r"tensorflow-2\.1 .* has 2\.10\.5.*Delete"):
        environment.provide("2.1")
    assert len(folders(cache)) == 1
    with pytest.raises(InputError, match=r"micromamba.*PATH.*--reference_python"):
        environment.provide("1.15")


@pytest.mark.parametrize("release", ["1.12", "2.16", "2", "", "../1.15", "1.15 --pre", "1.15\n"])
def test_other_releases_are_refused(cache, release):
    with pytest.raises(InputError, match=r"1\.13 to 1\.15"):
        environment.provide(release)
    assert not cache.exists()


def test_what_is_no_reference_is_refused(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    older = """#!/bin/sh\necho 'answer: {"python": [2, 7, 18]}'"""
    cases = {
        tmp_path / "absent": "No such file",
        tmp_path: "directory",
        Path(__file__): "Permission",
        Path(shutil.which("true")): "not a Python",
        program(tmp_path / "python2", older): "2.7.18",
        tmp_path / "bare/bin/python": "no TensorFlow",
    }
    for python, cause in cases.items():
        with pytest.raises(InputError, match=f"--reference_python: .*{python}.*{cause}"):
            environment.check(python)


def test_the_version_is_read_without_importing_where_that_is_possible(cache):
    python = environment.provide()
    (package,) = python.parents[1].glob("lib/*/site-packages/tensorflow")
    (package / "__init__.py").write_text("__version__ = '1.14.0'")
    assert environment.check(python).tensorflow_version == "1.15.5"
    (package.parent / "tensorflow_gpu-1.14.0.dist-info").mkdir()
    assert environment.check(python).tensorflow_version == "1.14.0"


def test_the_command_that_adds_packages(cache):
    python = environment.provide()
    for module, packages in [
        ("sklearn.metrics", ["scikit-learn"]),
        ("keras", ["keras<2.4"]),
        ("x; rm y", ["-r", "requirements.txt"]),
        (None, ["-r", "requirements.txt"]),
    ]:
        command = environment.how_to_add_packages(python, module).partition("run: ")[2]
        assert shlex.split(command) == [str(python), "-m", "pip", "install", *packages]


def test_the_real_tensorflow_1_15(old_python):
    found = environment.check(old_python)
    assert found.tensorflow_version.startswith("1.15.") and found.python_version.startswith("3.7.")
    assert "numpy==1." in (advice := environment.how_to_add_packages(old_python))
    assert "protobuf==3." in advice
