"""Times one training step on a GPU, or a large matmul, for the section `gpu_compare`.

python -m benchmarks.peers.gpu_step {harness,pytorch,matmul} DIRECTORY RESULT.json

After timing a step, it profiles a few more, and prints the time of each kernel.
"""

import collections
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

_ROUNDS, _STEPS = 5, 10


def time_steps(step: Any) -> dict[str, Any]:
    """Returns the seconds of a step and the loss in each round, and the FLOPs of a step."""
    step.start()
    seconds, losses = [], []
    for _ in range(1 + _ROUNDS):
        began = time.perf_counter()
        for _ in range(_STEPS):
            step()
        results = step.results()
        seconds.append((time.perf_counter() - began) / _STEPS)
        losses.append(results["loss"])
        if not (results["applied"] and math.isfinite(results["loss"])):
            sys.exit(f"error: the step overflowed, so its time is not that of an update: {results}")
    return {"seconds": seconds[1:], "losses": losses, "flops": results["flops"]}


def print_kernels(step: Any) -> None:
    """Prints the milliseconds and the launches of each GPU kernel in a step, longest first."""
    seconds = collections.defaultdict(list)
    for name, duration in step.profile(_STEPS):
        seconds[name].append(duration)
    for name, found in sorted(seconds.items(), key=lambda item: -sum(item[1])):
        print(f"{1000 * sum(found) / _STEPS:9.4f} ms {len(found) / _STEPS:6.1f} launches  {name}")


def measure(kind: str, directory: Path) -> Any:
    """Compiles and times the `kind` of step for the job that is stored in `directory`."""
    job, began = json.loads((directory / "job.json").read_text()), time.perf_counter()
    step: Any
    if kind == "harness":
        from benchmarks.peers.jax_step import JaxStep

        step = JaxStep(directory)
    else:
        from benchmarks.peers import torch_steps

        if kind == "matmul":
            return torch_steps.matmul_flops_per_second(job["precision"])
        step = torch_steps.TorchStep(job["model"], job["batch"], job["precision"])
    result = {"compiling": time.perf_counter() - began, **time_steps(step)}
    print(f"The {kind} step for {directory}: {result}", flush=True)
    print_kernels(step)
    return result


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(measure(sys.argv[1], Path(sys.argv[2]))))
