"""Times one training step on a GPU, or a large matmul, for the section `gpu_compare`.

python -m benchmarks.peers.gpu_step {harness,pytorch,matmul} DIRECTORY

It compiles, prints `READY`, waits for a line of input, and then prints its timings as JSON.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

READY = "ready"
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


def main(kind: str, directory: Path) -> None:
    """Compiles and times the `kind` of step for the job that is stored in `directory`."""
    job = json.loads((directory / "job.json").read_text())
    step: Any = None
    if kind == "harness":
        from benchmarks.peers.jax_step import JaxStep

        step = JaxStep(directory)
    else:
        from benchmarks.peers import torch_steps

        if kind == "pytorch":
            step = torch_steps.TorchStep(job["model"], job["batch"], job["precision"])
    print(READY, flush=True)
    input()
    result = time_steps(step) if step else torch_steps.matmul_flops_per_second(job["precision"])
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
