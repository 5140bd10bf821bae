"""The GPU sections of the benchmarks run on a host that has neither harness nor TensorFlow."""

import sys

from tests.support.processes import Command


def test_the_gpu_sections_import_without_harness_and_tensorflow():
    source = (
        "import sys; sys.modules.update(harness=None, tensorflow=None); "
        "import benchmarks.__main__, benchmarks.sections.gpu, benchmarks.peers.gpu_step"
    )
    Command(sys.executable, "-c", source).result().ok()
