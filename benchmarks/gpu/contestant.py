"""One side of the comparison. It compiles, says so, waits for a line, and then times its steps.

python -m benchmarks.gpu.contestant {harness,pytorch,product} DIRECTORY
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
            sys.exit(f"error: the step overflowed, so its time means nothing: {results}")
    return {"seconds": seconds[1:], "losses": losses, "flops": results["flops"]}


def main(side: str, directory: Path) -> None:
    job = json.loads((directory / "job.json").read_text())
    step: Any = None
    if side == "harness":
        from benchmarks.gpu.jax_step import JaxStep

        step = JaxStep(directory)
    else:
        from benchmarks.gpu import torch_steps

        if side == "pytorch":
            step = torch_steps.TorchStep(job["model"], job["batch"], job["precision"])
    print(READY, flush=True)
    input()
    result = time_steps(step) if step else torch_steps.product_flops_per_second(job["precision"])
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
