import os
from pathlib import Path

import pytest

from tests.support.detection_jobs import MaskRcnnJob, SsdJob


@pytest.fixture(params=[SsdJob, MaskRcnnJob], ids=["ssd", "mask_rcnn"])
def some_job(request, tmp_path):
    return request.param(tmp_path)


@pytest.fixture
def downloads():
    """The directory that keeps public code for the tests that fetch it, which take long."""
    if not (directory := os.getenv("OLD_PROGRAMS_DIR")):
        pytest.skip("it downloads public code: set OLD_PROGRAMS_DIR to a directory to keep that in")
    return Path(directory).absolute()
