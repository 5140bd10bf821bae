"""Runs NVIDIA's own BERT and ResNet on 2 ranks, and builds their steps on each of 8 null GPUs.

python -m benchmarks.tf1_programs.ranks WORK_DIR [--repositories=DIR] [--gpus 0 8]
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.tf1_programs.bench import Bench
from benchmarks.tf1_programs.programs import PROGRAMS
from harness.compat import tf
from tools.null_gpu import driver

# What each gets beside its usual flags: on a CPU, and on GPUs.
_LAMB = "--horovod --optimizer_type=lamb --num_accumulation_steps=2 --nodo_eval"
_FLAGS = {
    "nvidia_bert": (_LAMB, f"{_LAMB} --amp --use_xla"),
    "nvidia_resnet": ("--mode=train", "--mode=train --amp --xla --data_format=NCHW"),
}
# BERT asks NVIDIA's management library which cores are near its GPU.
_NVML = """import os
nvmlInit = nvmlDeviceGetHandleByIndex = lambda *index: None
nvmlDeviceGetCpuAffinity = lambda *device: [sum(1 << n for n in os.sched_getaffinity(0))]
"""


def _run(bench: Bench, name: str, gpus: int) -> bool:
    program, scratch = PROGRAMS[name], bench.work / "ranks" / f"{name}-{gpus}"
    shutil.rmtree(scratch, ignore_errors=True)
    folder, env = bench.lay_out(program, True, scratch)
    (folder / "pynvml.py").write_text(_NVML)
    line = f"{program.commands[0]} {_FLAGS[name][bool(gpus)]}"
    command = shlex.split(line.replace("{data}", str(scratch / "data")))
    if gpus:
        for first in ("data/pretraining/part-0", "data/records/train-00000-of-00002"):
            for number in range(2, gpus):  # They want a file for each rank.
                shutil.copy(scratch / first, scratch / f"{first}-{number}")
        env |= driver.environment(driver.build(scratch), gpus, scratch / "driver.log")
        env["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # A null GPU's memory is the host's.
        env["PYTHONPATH"] += f":{Path(__file__).parents[2]}"
        command = [
            "-m",
            "tools.null_gpu.first_step",
            str(scratch),
            *(x for x in command if x != "--cpu"),
        ]
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--start-timeout=900"]
    whole = [*launcher, "-np", str(gpus or 2), sys.executable, "-m", "harness.legacy", *command]
    with (scratch / "log").open("w") as log:
        if subprocess.run(whole, cwd=folder, env=env, stdout=log, stderr=log).returncode:
            return False
    if gpus:
        usage = driver.usage(scratch / "driver.log")
        reports = (json.loads((scratch / f"rank-{n}.json").read_text()) for n in range(gpus))
        return [list(usage[x["process"]]) for x in reports] == [[n] for n in range(gpus)]
    saved = tf.train.load_checkpoint(str(folder / "run"))
    values = map(saved.get_tensor, saved.get_variable_to_shape_map())
    return saved.get_tensor("global_step") >= 6 and all(np.isfinite(x).all() for x in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--repositories", type=Path)
    parser.add_argument("--gpus", type=int, nargs="+", default=[0, 8], help="0 is 2 CPU ranks.")
    arguments = parser.parse_args()
    bench, results = Bench(arguments.work, arguments.repositories), []
    for gpus in arguments.gpus:
        for name in _FLAGS:
            results.append(_run(bench, name, gpus))
            where = f"{gpus} null GPUs, one a rank" if gpus else "2 ranks, to finite weights"
            print(f"{name} on {where}: {'yes' if results[-1] else 'no'}", flush=True)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
