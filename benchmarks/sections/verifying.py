"""`harness.verify` on public TF1 programs: its verdicts, and what it costs for BERT-Base."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import processes
from benchmarks.bench import Bench
from benchmarks.figures import Figure, single
from benchmarks.processes import Failure
from benchmarks.sections import bert_jobs
from benchmarks.sections.old_programs import failed
from benchmarks.tf1_programs.programs import PROGRAMS
from benchmarks.tf1_programs.workspace import Workspace

_SAMPLE_SECONDS = 0.05


def old_verified(setup: Bench) -> Iterator[Figure]:
    """Runs `harness.verify` on each program, against TensorFlow 1.15, and reports its result.

    A difference and its noise are those of the median weight, as shares of its variable's change.
    """
    space = Workspace.of(setup)
    for name in setup.chosen(PROGRAMS):
        try:
            result = space.verify(name)
        except Failure as error:
            yield failed(name, error)
            continue
        allowed = ("match", "inconclusive") if PROGRAMS[name].drifts else ("match",)
        yield single(f"{name}: {result['verdict']}", result["verdict"] in allowed, at_least=1)
        if updates := result.get("updates"):
            # A warm-up may start with a rate of 0.
            first = next((x for x in updates if x["allowed"]), updates[0])
            shares = {
                "difference in the first update": first["error"],
                "noise in the first update": first["noise"],
                "largest difference": max(x["error"] for x in updates),
                "largest noise": max(x["noise"] for x in updates),
                "largest difference in a loss": max(x["loss_error"] or 0 for x in updates),
            }
            yield from (single(f"{name}: {x}", y, form=".0e") for x, y in shares.items())
            compared = f"{name}: trained variables compared, of {result['trained_variables']}"
            yield single(compared, result["compared_variables"], form=".0f")


def verify_time(setup: Bench) -> list[Figure]:
    """Times `harness.verify` on Google's pretraining of BERT-Base, at batch 8 and length 128.

    The memory is the largest sum over all of its processes, sampled 20 times a second.
    """
    space, output = Workspace.of(setup), setup.directory()
    script = space.checkout(PROGRAMS["google_bert"].source) / "run_pretraining.py"
    command = [
        *processes.program("verify", reference_python=setup.original_python, output_dir=output),
        script,
        *bert_jobs.flags(setup, bert_jobs.random_records(setup)),
        *processes.as_flags(output_dir=setup.directory(), num_warmup_steps=0),
    ]
    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(processes.run, command), 0
        while not running.done():
            peak = max(peak, _bytes_of_descendants())
            time.sleep(_SAMPLE_SECONDS)
    print((finished := running.result()).output)
    # A sample may miss a short peak, which the kernel's count for the largest process does not.
    gigabytes = max(peak / 1e9, finished.megabytes / 1e3)
    return [
        single("Time, s", finished.seconds, under=300, form=".0f"),
        single("Peak memory, GB", gigabytes, under=8),
    ]


def _bytes_of_descendants() -> int:
    """Returns the resident memory of all the processes below this one."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total
