import os
import sys
from pathlib import Path

import hypothesis
import pytest

from harness.training import host
from tests.support.jobs import Job

host.prepare_process()
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("repeatable")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def golden():
    if not SHARED.is_dir():
        pytest.skip(f"the outputs of the original programs are in {SHARED}, which is absent")
    return SHARED / "golden/bert"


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
