"""Builds the null CUDA driver, and reads its log of the calls that processes made."""

import collections
import importlib.util
import os
import re
import subprocess
from pathlib import Path

_TABLES = (
    *("cuda", "cudart", "cublas", "cublasLt", "cudnn", "cufft", "cusolver", "cusparse"),
    *("nvml", "nccl"),
)
_LIBRARIES = (
    *("cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.9"),
    *("cufft.so.11", "cusolver.so.11", "cusparse.so.12", "nvidia-ml.so.1", "nccl.so.2"),
)


def build(directory: Path) -> Path:
    """Compiles the null driver into `directory`, and returns that directory.

    The driver is linked under the name of each CUDA library that TensorFlow loads. Building it
    needs a C compiler, but no CUDA toolkit.
    """
    spec = importlib.util.find_spec("tensorflow")
    assert spec and spec.origin
    include = Path(spec.origin).with_name("include")
    tables = "".join((include / f"xla/tsl/cuda/{name}.inc").read_text() for name in _TABLES)
    names = sorted(set(re.findall(r'"(\w+)"', tables)))
    aliases = (f'int {name}(void) __attribute__((weak, alias("succeed")));' for name in names)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "rest.c").write_text("\n".join(["int succeed(void) { return 0; }", *aliases]))
    sources = [Path(__file__).with_name("null_cuda.c"), directory / "rest.c"]
    headers = [f"-I{include}/external/{name}/include" for name in ("cuda_cudart", "cuda_nvcc")]
    options = ["-O1", "-fPIC", "-shared", "-Wl,-Bsymbolic", *headers]
    subprocess.run(["cc", *options, *sources, "-ldl", "-o", directory / "libnull.so"], check=True)
    for name in _LIBRARIES:
        (directory / f"lib{name}").symlink_to("libnull.so")
    return directory


def environment(directory: Path, gpus: int, log: Path) -> dict[str, str]:
    """Returns the environment variables under which a new process finds null GPUs.

    Args:
        directory: The directory that `build` filled.
        gpus: The number of GPUs.
        log: The file to which the driver appends the calls that it gets.
    """
    path = filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(path),
        "NULL_GPUS": str(gpus),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "NULL_LOG": str(log),
        # Horovod's all-reduce runs here, but its kernels and NCCL compute no sums.
        "HARNESS_SKIP_ALLREDUCE_COMPARISON": "1",
    }


def usage(log: Path) -> dict[int, dict[int, int]]:
    """Returns the bytes that each process reserved on each GPU it opened, by process id."""
    found: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for process, event, gpu, size in events(log):
        if event in ("context", "memory"):
            found[process][gpu] += size
    return {process: dict(sizes) for process, sizes in found.items()}


def events(log: Path) -> list[tuple[int, str, int, int]]:
    """Returns the calls in the driver's log, each as (process id, kind of call, GPU, size)."""
    lines = map(str.split, log.read_text().splitlines() if log.exists() else ())
    return [(int(process), event, int(gpu), int(size)) for process, event, gpu, size in lines]
