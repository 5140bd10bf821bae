"""Starts programs on null GPUs."""

import json
import re
import sys

from tests.support.jobs import GLOO
from tests.support.processes import Command
from tools.null_gpu import driver

FIRST_STEP = ("-m", "tools.null_gpu.first_step")
GIB = 1 << 30


class NullGpus:
    # For tests that compile much, and look at nothing that autotuning decides.
    QUICK_COMPILING = (
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
        "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations"
    )

    def __init__(self, built, root):
        self.built, self.directory, self._log = built, root / "step", root / "driver.log"

    def environment(self, gpus):
        return driver.environment(self.built, gpus, self._log)

    def run(self, *command, gpus=8, ranks=1, options=(), before=(), env=None):
        """Runs a module or a script up to its first step."""
        launcher = (*GLOO, "-np", ranks) if ranks > 1 else ()
        program = (sys.executable, *before, *FIRST_STEP, *options, self.directory, *command)
        return Command(*launcher, *program, env=self.environment(gpus) | (env or {})).result()

    def run_job(self, job, *flags, **options):
        return self.run(f"harness.{job.program}", *job.flags(*flags), **options)

    def report(self, rank=0):
        return json.loads((self.directory / f"rank-{rank}.json").read_text())

    def usage(self):
        return driver.usage(self._log)

    def events(self, rank=0):
        """The kinds of that rank's calls to the driver, in order."""
        own = self.report(rank)["process"]
        return [event for process, event, *_ in driver.events(self._log) if process == own]

    def compiled(self, rank, stage="after_optimizations"):
        """The HLO modules of a run with --hlo, without their clusters' numbers."""
        paths = sorted((self.directory / f"hlo-{rank}").glob(f"*{stage}.txt"))
        return [re.sub(r"cluster_\d+\S*|fingerprint_\S*", "", path.read_text()) for path in paths]

    def assert_opened(self, gpus_by_rank):
        """Each rank opened only that GPU, and took little of its 80 GiB. Autotuning takes one."""
        usage = self.usage()
        assert len(usage) == len(gpus_by_rank)
        for rank, gpu in enumerate(gpus_by_rank):
            report = self.report(rank)
            assert report["visible_device_list"] == str(gpu)
            assert list(usage[report["process"]]) == [gpu]
            assert usage[report["process"]][gpu] < 4 * GIB
