"""Times our compiled GPU step against PyTorch, and runs ONNX exports on a GPU.

`gpu_dump` needs TensorFlow but no GPU. The other sections need a GPU, and nothing of this project
but the `benchmarks` folder.
"""

import collections
import contextlib
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import Bench, Skipped
from benchmarks.figures import Figure, ratios, single
from benchmarks.peers.gpu_step import READY
from benchmarks.processes import Failure

# Dense 16-bit FLOP/s on NVIDIA's data sheets, by the name that the driver gives.
_DATA_SHEETS = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "H200": 989e12, "A100": 312e12}
# The sizes that an ONNX export is fed for its batch, and for any other dimension of unknown size.
_BATCH, _UNKNOWN_SIZE = 2, 64


def gpu_dump(setup: Bench) -> Iterator[Figure]:
    """Stores the GPU steps of BERT-Large and ResNet-50 under `--gpu_steps`, for `gpu_compare`."""
    root = setup.data("gpu_steps")
    batch, precision = setup.flags.gpu_batch, setup.flags.gpu_precision
    from benchmarks.gpu import dump
    from tools.null_gpu import driver

    null_driver = driver.build(setup.directory())
    for model in setup.chosen(dump.JOBS):
        directory = root / f"{model}-{precision}"
        command = [*dump.JOBS[model](setup.directory(), batch), f"--amp_dtype={precision}"]
        dump.store_step([*command, "--seed=1"], directory, null_driver)
        job = {"model": model, "batch": batch, "precision": precision}
        (directory / "job.json").write_text(json.dumps(job))
        yield single(f"{directory}, MB", sum(x.stat().st_size for x in directory.iterdir()) / 1e6)


class _Step(subprocess.Popen[str]):
    """A running `peers/gpu_step.py`, which compiles at once and is timed when asked."""

    def __init__(self, kind: str, directory: Path) -> None:
        command = [sys.executable, "-m", "benchmarks.peers.gpu_step", kind, str(directory)]
        # Otherwise JAX would hold most of the GPU's memory while the others compile.
        memory = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.9"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(command, env={**memory, **os.environ}, text=True, **pipes)
        self._name = f"the {kind} step for {directory}"

    def wait_until_compiled(self) -> None:
        """Returns once the step is compiled, and raises `Failure` if the process ends first."""
        assert self.stdout is not None
        if f"{READY}\n" not in self.stdout:
            raise Failure(f"{self._name} did not compile. The section's log has the cause.")

    def measure(self) -> Any:
        """Times the step, and returns the results that the process prints as it ends."""
        output = self.communicate("\n")[0]
        if self.returncode:
            raise Failure(f"{self._name} failed to run. The section's log has the cause.")
        return json.loads(output.splitlines()[-1])


def gpu_compare(setup: Bench) -> Iterator[Figure]:
    """Times the stored steps, compiled by JAX's copy of XLA, against `torch.compile`.

    The steps compile at the same time, and are then timed one at a time.
    """
    root = setup.data("gpu_steps")
    if not (shutil.which("nvidia-smi") and all(map(importlib.util.find_spec, ("jax", "torch")))):
        raise Skipped("it needs an NVIDIA GPU, and JAX and PyTorch in this Python")
    if not (directories := sorted(path.parent for path in root.glob("*/job.json"))):
        raise Failure(f"--gpu_steps={root} holds no stored step. Run the section gpu_dump first.")
    with contextlib.ExitStack() as stack:

        def start(kind: str, directory: Path) -> _Step:
            stack.callback((step := _Step(kind, directory)).kill)
            return step

        ours, theirs = {x: start("harness", x) for x in directories}, {}
        for directory in directories:
            # PyTorch compiles by running a step, and the GPU may have memory for only one.
            theirs[directory] = start("pytorch", directory)
            theirs[directory].wait_until_compiled()
        for step in ours.values():
            step.wait_until_compiled()
        for x in directories:
            results = {"pytorch": theirs[x].measure(), "harness": ours[x].measure()}
            job = json.loads((x / "job.json").read_text())
            yield from _step_figures(job, results, *start("matmul", x).measure())


def _step_figures(job: Any, results: Any, card: str, matmul_rate: float) -> Iterator[Figure]:
    """Yields the figures of one stored step, given what each `_Step` measured."""
    name = f"{job['model']}, batch {job['batch']}, {job['precision']}"
    sheet = next((rate for known, rate in _DATA_SHEETS.items() if known in card), None)
    yield single(f"A large {job['precision']} matmul on the {card}, TFLOP/s", matmul_rate / 1e12)
    for kind, result in results.items():
        label, flops = f"{name}: {kind}", result["flops"] / statistics.median(result["seconds"])
        yield Figure(f"{label}, examples/s", [job["batch"] / x for x in result["seconds"]])
        yield Figure(f"{label}, loss", result["losses"])
        yield single(f"{label}, TFLOP/s", flops / 1e12)
        yield single(f"{label}, % of the large matmul", 100 * flops / matmul_rate)
        if sheet:
            target = 45 if (kind, job["model"]) == ("harness", "bert") else None
            yield single(f"{label}, % of the data sheet", 100 * flops / sheet, target)
    theirs, ours = ([statistics.median(results[x]["seconds"])] for x in ("pytorch", "harness"))
    yield Figure(f"{name}: speed against PyTorch", ratios(theirs, ours), 1)


def gpu_onnx(setup: Bench) -> Iterator[Figure]:
    """Runs each ONNX export in `--onnx_dir` on a GPU, and compares its outputs with the CPU's.

    It needs onnxruntime-gpu, or onnxruntime with onnxruntime-ep-webgpu.
    """
    for path in sorted(setup.data("onnx_dir").glob("*.onnx")):
        import onnxruntime

        session, rng = _gpu_session(path, setup.directory() / "profile"), np.random.default_rng(0)
        specs = json.loads(Path(f"{path}.json").read_text())["inputs"]
        batch = {spec["name"]: _sample(spec, rng) for spec in specs}
        on_cpu = onnxruntime.InferenceSession(path, None, ["CPUExecutionProvider"])
        expected, found = on_cpu.run(None, batch), session.run(None, batch)
        events = json.loads(Path(session.end_profiling()).read_text())
        providers = collections.Counter(x["args"]["provider"] for x in events if x["cat"] == "Node")
        # ONNX Runtime falls back to the CPU, which would then be compared with itself.
        if set(providers) <= {"CPUExecutionProvider"}:
            raise Failure(f"no node of {path} ran on a GPU. Check that ONNX Runtime finds a GPU.")
        for provider, count in providers.items():
            yield single(f"{path.name}: nodes run by {provider}", count, form=".0f")
        for output, a, b in zip(session.get_outputs(), found, expected, strict=True):
            gap = np.abs(np.float64(a) - b).max() / max(1, np.abs(b).max())
            yield single(f"{path.name}: largest scaled difference in {output.name}", gap)


def _gpu_session(path: Path, profile: Path) -> Any:
    """Returns a profiling ONNX Runtime session on CUDA if that is available, or else on WebGPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.log_severity_level = 3
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        return onnxruntime.InferenceSession(path, options, ["CUDAExecutionProvider"])
    import onnxruntime_ep_webgpu as webgpu

    if all(x.ep_name != webgpu.get_ep_name() for x in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == webgpu.get_ep_name()]
    options.add_provider_for_devices(devices[:1], {})
    return onnxruntime.InferenceSession(path, options)


def _sample(spec: dict[str, Any], rng: np.random.Generator) -> Any:
    """Returns a random input. Integers are 0 or 1, which are valid ids, masks and positions."""
    shape = [size or (_UNKNOWN_SIZE if axis else _BATCH) for axis, size in enumerate(spec["shape"])]
    is_index = spec["dtype"].startswith("int")
    return rng.integers(2 if is_index else 256, size=shape).astype(spec["dtype"])
