"""The programs as a newcomer meets them, from a checkout and from an install."""

import ast
import re
import shutil
import sys
import sysconfig
import zipfile

import pytest

from harness.cluster.horovod_build import toolchain
from harness.registry import PROGRAMS
from tests.support.jobs import Output
from tests.support.processes import ROOT, Command, python


def imports_of(*arguments):
    result = Command(sys.executable, "-X", "importtime", "-m", *arguments).result()
    return result, set(re.findall(r"\| +(\w+)", result.output))


def test_the_list_of_programs_is_complete():
    runnable = {p.stem for p in ROOT.glob("harness/*.py") if '== "__main__"' in p.read_text()}
    runnable |= {path.parent.name for path in ROOT.glob("harness/*/__main__.py")}
    assert runnable - {"__main__"} == PROGRAMS.keys()
    python("harness").ok().says(*(f"\n  {name} " for name in PROGRAMS))


@pytest.mark.parametrize("name", PROGRAMS)
def test_help_needs_no_tensorflow(name):
    result, imported = imports_of(f"harness.{name}", "--help")
    assert result.status == 0 and "absl" in imported and "tensorflow" not in imported


@pytest.mark.parametrize("name", ["launch", "report"])
def test_the_shared_command_line_needs_no_numpy(name):
    result, imported = imports_of(f"harness.{name}", "--help")
    assert result.status == 0 and "numpy" not in imported


def test_flags_and_records_are_checked_without_tensorflow(job):
    result, imported = imports_of("harness.bert_pretrain", *job.flags("--max_seq_length=9"))
    result.fails("--max_seq_length is 9")
    assert "tensorflow" not in imported


def code_of(path):
    """A module's source without its docstrings and comments, which may give examples."""
    module = ast.parse(path.read_text())
    for node in ast.walk(module):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(module)


def test_the_spine_knows_no_model():
    packages = [p for p in (ROOT / "harness").iterdir() if p.name not in ("models", "recipes")]
    # A program's --help may name models in its examples.
    spine = [
        path for package in packages for path in package.rglob("*.py") if path.stem != "__main__"
    ]
    assert len(spine) > 30
    # sentence-transformers has a sentence_bert_config.json, whatever the model.
    model = re.compile(r"(?<!sentence_)bert|masked_lm|resnet|convnet|mnist|\bssd|mask_rcnn")
    named = {
        path.relative_to(ROOT / "harness").as_posix(): set(names)
        for path in spine
        # These give old scripts TensorFlow's own names, such as that of its MNIST reader.
        if "contrib" not in path.parts and (names := model.findall(code_of(path).lower()))
    }
    assert named == {
        # These list the modules that old scripts import.
        "legacy/catalogue.py": {"mnist"},
        "verify/environment.py": {"bert"},
        # These compare the BERT programs with the scripts that they replace.
        "verify/doors/comparing.py": {"bert"},
        "verify/probe/doors.py": {"bert"},
    }


def test_doctor():
    result = python("harness.doctor", env={"PATH": "/nowhere"})
    result.fails("ok     TensorFlow", "0.28.1; Gloo yes", "FAULT  horovodrun", "Activate", status=1)


def test_a_missing_compiler_or_python_is_explained(tmp_path):
    flags = ("harness.install_horovod", f"--cache_dir={tmp_path}")
    python(*flags, env={"CXX": "no-such-compiler"}).fails("C++ compiler", "apt-get install g++")
    environ = {"PYTHON": "no-such-python", "VENV": str(tmp_path / "venv")}
    Command(ROOT / "run.sh", "setup", env=environ).result().fails("Python 3.10 to 3.13")


def test_the_wheel_cache_follows_mpi_and_nccl(tmp_path, monkeypatch):
    for name, text in {
        "bin/mpirun": "#!/bin/sh\necho 'mpirun (Open MPI) 4.1.4'",
        "bin/mpicxx": "",
        "bin/nvcc": f"#!/bin/sh\necho '#$ _HERE_={tmp_path}/cuda/bin' >&2",
        "cuda/bin/nvcc": "#!/bin/sh\necho 'release 12.8, sm_80 sm_90'",
        "site/nvidia/nccl/include/nccl.h": "#define NCCL_MAJOR 2\n#define NCCL_MINOR 21\n"
        "#define NCCL_PATCH 5\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("HOROVOD_BUILD_CUDA_CC_LIST", raising=False)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert toolchain.detect().nccl.cuda_home == tmp_path / "cuda"
    key = toolchain.detect().cache_key
    parts = "mpi_openmpi4.1.4-nccl_2.21.5-cuda_12.8-sm_80_90"
    assert re.fullmatch(rf"py3\.\d+-\w+-tensorflow_2[\d.]+-{parts}", key)


@pytest.mark.parametrize("origin", ["wheel"])
def test_an_install_runs_the_main_job_beside_a_users_own_modules(tmp_path, origin):
    source, venv, work = tmp_path / "source", tmp_path / "venv", tmp_path / "my work"
    for name in ("harness", "models", "flags"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if origin == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (["init"], ["add", "."], [*author, "commit", "--message=A copy"]):
            Command("git", *step, cwd=source).result().ok()
        wheel = f"git+file://{source}"
    else:
        python("build", "--outdir", tmp_path, source, cwd=tmp_path).ok()
        (wheel,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            assert {re.split("[-/]", name)[0] for name in archive.namelist()} == {"harness"}

    # The new environment borrows this one's TensorFlow and Horovod, but not its harness.
    python("venv", "--without-pip", venv).ok()
    python("pip", "--python", venv / "bin/python", "install", "--no-deps", wheel).ok()
    next(venv.glob("lib/*/site-packages")).joinpath("z.pth").write_text(
        sysconfig.get_path("purelib")
    )
    (work / "models").mkdir(parents=True)
    for name in ("models/__init__.py", "flags.py"):
        (work / name).write_text("raise SystemExit('a module of the user was imported')")
    demo = (venv / "bin/harness", "demo", "--num_train_steps=200", "--output_dir=a b")
    Command(*demo, cwd=work).result().ok().says(
        f"--flagfile={venv}", "ranks 2", "positional [MASK].\t"
    )
    out = Output(work / "a b/run")
    assert out.results()["masked_lm_loss"] < out.column("mlm_loss")[0] - 1.5
    assert (work / "a b/model.pb").exists()
