"""Runs each ONNX export in a folder on a GPU, and compares it with ONNX Runtime on the CPU.

python -m benchmarks.gpu.onnx_exports DIRECTORY

It needs onnxruntime-gpu, or onnxruntime with onnxruntime-ep-webgpu.
"""

import collections
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

_BATCH, _FREE_SIDE = 2, 64


def _gpu_session(path: Path, profile: Path) -> Any:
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


def _sample(form: dict[str, Any], rng: np.random.Generator) -> Any:
    """0 and 1 are valid as ids, masks and positions alike."""
    shape = [side or (_FREE_SIDE if axis else _BATCH) for axis, side in enumerate(form["shape"])]
    is_index = form["dtype"].startswith("int")
    return rng.integers(2 if is_index else 256, size=shape).astype(form["dtype"])


def compare(path: Path) -> str:
    rng = np.random.default_rng(0)
    forms = json.loads(Path(f"{path}.json").read_text())["inputs"]
    batch = {form["name"]: _sample(form, rng) for form in forms}
    expected = onnxruntime.InferenceSession(path, None, ["CPUExecutionProvider"]).run(None, batch)
    with tempfile.TemporaryDirectory() as scratch:
        session = _gpu_session(path, Path(scratch, "profile"))
        found = session.run(None, batch)
        events = json.loads(Path(session.end_profiling()).read_text())
    providers = collections.Counter(x["args"]["provider"] for x in events if x["cat"] == "Node")
    # ONNX Runtime falls back to the CPU, which would then be compared with itself.
    if set(providers) <= {"CPUExecutionProvider"}:
        sys.exit(f"error: no node of {path} ran on a GPU. Check that ONNX Runtime can open one.")
    gaps = {
        output.name: f"{np.abs(np.float64(a) - b).max() / max(1, np.abs(b).max()):.2g}"
        for output, a, b in zip(session.get_outputs(), found, expected, strict=True)
    }
    return f"{path.name}: nodes {dict(providers)}; largest scaled differences {gaps}"


if __name__ == "__main__":
    for export in sorted(Path(sys.argv[1]).glob("*.onnx")):
        print(compare(export), flush=True)
