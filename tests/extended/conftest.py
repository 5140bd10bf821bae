import pytest

from tests.support.detection_jobs import MaskRcnnJob, SsdJob


@pytest.fixture(params=[SsdJob, MaskRcnnJob], ids=["ssd", "mask_rcnn"])
def some_job(request, tmp_path):
    return request.param(tmp_path)
