"""Times our compiled GPU step against PyTorch, and runs ONNX exports on a GPU.

`gpu_dump` needs TensorFlow but no GPU. The other sections need a GPU, and nothing of this project
but the `benchmarks` folder.
"""

import collections
import importlib.util
import json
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
from benchmarks.processes import Command, Failure

# Dense 16-bit FLOP/s on NVIDIA's data sheets, by the name that the driver gives.
_DATA_SHEETS = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "H200": 989e12, "A100": 312e12}
# The sizes that an ONNX export is fed for its batch, and for any other dimension of unknown size.
_BATCH, _UNKNOWN_SIZE = 2, 64
# The limits that `freeze` holds an export to, as a share of each output's largest value. Where
# activations are int8, another rounding moves one by a whole step.
_FLOAT_LIMIT, _INT8_LIMIT = 1e-4, 0.25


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


def gpu_compare(setup: Bench) -> Iterator[Figure]:
    """Times the stored steps, compiled by JAX's copy of XLA, against `torch.compile`.

    Each step has the GPU to itself even while it compiles, since both compilers choose kernels by
    timing them. The section's log lists the time of every kernel.
    """
    root = setup.data("gpu_steps")
    if not (shutil.which("nvidia-smi") and all(map(importlib.util.find_spec, ("jax", "torch")))):
        raise Skipped("it needs an NVIDIA GPU, and JAX and PyTorch in this Python")
    jobs = {x.parent: json.loads(x.read_text()) for x in sorted(root.glob("*/job.json"))}
    if not jobs:
        raise Failure(f"--gpu_steps={root} holds no stored step. Run the section gpu_dump first.")
    models = setup.chosen(sorted({job["model"] for job in jobs.values()}))
    for directory, job in jobs.items():
        if job["model"] in models:
            results = {kind: _measure(kind, directory, setup) for kind in ("harness", "pytorch")}
            yield from _step_figures(job, results, *_measure("matmul", directory, setup))


def _measure(kind: str, directory: Path, setup: Bench) -> Any:
    """Runs `peers/gpu_step.py` in a process of its own, and returns what it measured."""
    result = setup.directory() / "result.json"
    command: Command = [sys.executable, "-m", "benchmarks.peers.gpu_step", kind, directory, result]
    if subprocess.call(command):
        raise Failure(f"the {kind} step for {directory} failed. The section's log has the cause.")
    return json.loads(result.read_text())


def _step_figures(job: Any, results: Any, card: str, matmul_rate: float) -> Iterator[Figure]:
    """Yields the figures of one stored step, given what was measured of each kind of step."""
    name = f"{job['model']}, batch {job['batch']}, {job['precision']}"
    sheet = next((rate for known, rate in _DATA_SHEETS.items() if known in card), None)
    yield single(f"A large {job['precision']} matmul on the {card}, TFLOP/s", matmul_rate / 1e12)
    for kind, result in results.items():
        label, flops = f"{name}: {kind}", result["flops"] / statistics.median(result["seconds"])
        yield Figure(f"{label}, examples/s", [job["batch"] / x for x in result["seconds"]])
        yield Figure(f"{label}, loss", result["losses"])
        yield single(f"{label}, seconds to compile", result["compiling"], form=".0f")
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
        manifest = json.loads(Path(f"{path}.json").read_text())
        batch = {spec["name"]: _sample(spec, rng) for spec in manifest["inputs"]}
        on_cpu = onnxruntime.InferenceSession(path, None, ["CPUExecutionProvider"])
        expected, found = on_cpu.run(None, batch), session.run(None, batch)
        events = json.loads(Path(session.end_profiling()).read_text())
        providers = collections.Counter(x["args"]["provider"] for x in events if x["cat"] == "Node")
        # ONNX Runtime falls back to the CPU, which would then be compared with itself.
        if set(providers) <= {"CPUExecutionProvider"}:
            raise Failure(f"no node of {path} ran on a GPU. Check that ONNX Runtime finds a GPU.")
        for provider, count in providers.items():
            yield single(f"{path.name}: nodes run by {provider}", count, form=".0f")
        has_int8 = manifest["mode"] in ("int8_calibrated", "int8_trained")
        for output, a, b in zip(session.get_outputs(), found, expected, strict=True):
            gap = np.abs(np.float64(a) - b).max() / (np.abs(b).max() or 1)
            name = f"{path.name}: largest scaled difference in {output.name}"
            yield single(name, gap, under=_INT8_LIMIT if has_int8 else _FLOAT_LIMIT)


def _gpu_session(path: Path, profile: Path) -> Any:
    """Returns a profiling ONNX Runtime session on CUDA if that is available, or else on WebGPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.log_severity_level = 3
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        cuda = ("CUDAExecutionProvider", {"use_tf32": 0})
        return onnxruntime.InferenceSession(path, options, [cuda])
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
