import logging
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import hypothesis
import pytest

from harness.host import process
from harness.storage import files
from harness.verify import environment
from tests.support.detection_jobs import MaskRcnnJob, SsdJob
from tests.support.image_jobs import ConvnetJob, ResNetJob
from tests.support.jobs import Job
from tests.support.null_gpus import NullGpus
from tests.support.text_jobs import ClassifierJob, SquadJob
from tools.null_gpu import driver

process.prepare()
# The expected values are those of a CPU. Tests of the GPU path bring null GPUs of their own.
process.hide_gpus()
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

# Under nohup, or in the background of a script, these signals are ignored, and the programs that
# the tests signal would inherit that. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("repeatable")

SHARED = Path(__file__).parents[2] / "shared"
# Read now, since `_own_cache` gives the tests another one.
USERS_CACHE = files.cache_directory()


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"real data and the originals' outputs are in {SHARED}, which is absent")
    return SHARED


@pytest.fixture(scope="session")
def golden(shared):
    return shared / "golden/bert"


@pytest.fixture
def resnet(tmp_path):
    return ResNetJob(tmp_path)


@pytest.fixture
def convnet(tmp_path):
    return ConvnetJob(tmp_path)


@pytest.fixture(
    params=[Job, ResNetJob, SsdJob, MaskRcnnJob], ids=["bert", "resnet", "ssd", "mask_rcnn"]
)
def any_job(request, tmp_path):
    """For what the runner promises to every model."""
    return request.param(tmp_path)


@pytest.fixture(params=[Job, ResNetJob], ids=["bert", "resnet"])
def some_job(request, tmp_path):
    """For the costly tests of those promises. In tests/extended, it gives the detectors."""
    return request.param(tmp_path)


@pytest.fixture(scope="session")
def _trained_resnet(tmp_path_factory):
    job = ResNetJob(tmp_path_factory.mktemp("resnet"))
    job.run("--mode=train_and_evaluate", "--save_checkpoints_steps=4")
    return job


@pytest.fixture
def trained_resnet(_trained_resnet, tmp_path):
    return _trained_resnet.copy_to(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Imported weights must not land in the cache of whoever runs the tests."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def old_python():
    """A Python with TensorFlow 1.15. It takes minutes to install, so the user's cache keeps it."""
    # Importing today's TensorFlow has set this, and 1.15 would inherit it.
    os.environ.pop("TF2_BEHAVIOR", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(USERS_CACHE.parent))
        is_there = (USERS_CACHE / "tensorflow-1.15").exists()
        if not is_there and not any(map(shutil.which, environment.INSTALLERS)):
            pytest.skip("installing TensorFlow 1.15 needs micromamba, conda or uv")
        return environment.provide("1.15")


@pytest.fixture
def classifier(tmp_path):
    return ClassifierJob(tmp_path)


@pytest.fixture(scope="session")
def _trained_classifier(tmp_path_factory):
    job = ClassifierJob(tmp_path_factory.mktemp("classifier"))
    job.run("--do_eval", "--do_predict", "--save_checkpoints_steps=50")
    return job


@pytest.fixture
def trained_classifier(_trained_classifier, tmp_path):
    return _trained_classifier.copy_to(tmp_path)


@pytest.fixture
def ssd(tmp_path):
    return SsdJob(tmp_path)


@pytest.fixture
def mask_rcnn(tmp_path):
    return MaskRcnnJob(tmp_path)


@pytest.fixture
def squad(tmp_path):
    return SquadJob(tmp_path)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("trained"))
    job.run("--save_checkpoints_steps=4", "--do_eval")
    return job


@pytest.fixture
def trained(_trained, tmp_path):
    """A finished and evaluated run with checkpoints 4, 8 and 12, moved to a new directory."""
    return _trained.copy_to(tmp_path)


@pytest.fixture(scope="session")
def _null_driver(tmp_path_factory):
    return driver.build(tmp_path_factory.mktemp("null_driver"))


@pytest.fixture
def null_gpus(_null_driver, tmp_path):
    return NullGpus(_null_driver, tmp_path)


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def logged(caplog, monkeypatch):
    """What harness logs in this process."""
    monkeypatch.setattr(logging.getLogger("harness"), "propagate", True)
    return caplog
