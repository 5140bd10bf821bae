"""Runs a program on the null GPUs, up to the first run of its model.

python -m tools.null_gpu.first_step [OPTIONS] DIRECTORY MODULE_OR_SCRIPT [ARGUMENTS]

TensorFlow places, rewrites, clusters and instantiates that step. Each process then leaves a report
in DIRECTORY, waits for those of the other ranks, and exits.
"""

import argparse
import ctypes
import functools
import importlib.abc
import importlib.machinery
import json
import os
import re
import runpy
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

MATMUL_OR_CONV = re.compile("MatMul|Conv2D|Depthwise|Einsum")

# Takes the session and the step's targets and fetches, and returns entries for the report.
Visitor = Callable[[Any, list[Any]], dict[str, Any]]


def run_until_step(
    command: Sequence[str], directory: Path, visit: Visitor | None = None, dumps: bool = False
) -> NoReturn:
    """Runs a program in this process until its first model step, writes a report, and exits.

    The model step is the first `Session.run` that needs a matmul or a convolution. TensorFlow
    prepares that step for the GPU, but does not run it.

    Args:
        command: The program's module or script, and then its arguments.
        directory: Where to write the report, as `rank-N.json`.
        visit: A function to call once the step is prepared. Its result is added to the report.
        dumps: Whether to leave the step's graphs in `directory`, for `StepGraph`.
    """
    # Each rank empties its directories before the step, while the others may be writing to theirs.
    graphs = graph_directory(directory, _rank())
    graphs.mkdir(parents=True, exist_ok=True)
    if dumps:
        _append("TF_XLA_FLAGS", " ", "--tf_xla_clustering_debug")
        _append("TF_CPP_VMODULE", ",", "encapsulate_subgraphs_pass=1")
        os.environ.update(TF_DUMP_GRAPH_PREFIX=str(graphs), TF_DUMP_GRAPH_FMT="BIN")

    def patch_session(module: Any) -> None:
        run = module.BaseSession._call_tf_sessionrun

        def intercept(session: Any, options: Any, feeds: Any, fetches: Any, *rest: Any) -> Any:
            graph = session.graph
            ops = list(map(graph._get_operation_by_tf_operation, rest[0]))
            tensors = list(map(graph._get_tensor_by_tf_output, fetches))
            behind = {op.type for op in _ancestors(ops + [x.op for x in tensors])}
            if not any(map(MATMUL_OR_CONV.search, behind)):
                return run(session, options, feeds, fetches, *rest)
            module.BaseSession._call_tf_sessionrun = run
            for earlier in [*graphs.iterdir(), *_hlo_directory(directory).glob("*")]:
                earlier.unlink()
            step = module.config_pb2.CallableOptions(
                feed=[graph._get_tensor_by_tf_output(x).name for x in feeds],
                target=[op.name for op in ops],
                fetch=[x.name for x in tensors],
            )
            session._make_callable_from_options(step)
            report = {"visible_device_list": session._config.gpu_options.visible_device_list}
            _finish(directory, {**report, **(visit(session, ops + tensors) if visit else {})})

        module.BaseSession._call_tf_sessionrun = intercept

    def patch_manager(module: Any) -> None:
        """Makes every variable count as initialized, since null kernels cannot tell."""
        manager = module.SessionManager
        manager._model_ready = manager._model_ready_for_local_init = lambda *_: (True, None)

    _after_import("tensorflow.python.client.session", patch_session)
    _after_import("tensorflow.python.training.session_manager", patch_manager)
    sys.argv = list(command)
    if command[0].endswith(".py"):
        runpy.run_path(command[0], run_name="__main__")
    else:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    sys.exit(f"error: {command[0]} ended before any Session.run with a matmul or a convolution.")


def graph_directory(directory: Path, rank: int = 0) -> Path:
    """Returns the directory into which TensorFlow dumps the graphs of one rank's step."""
    return directory / f"graphs-{rank}"


def _hlo_directory(directory: Path) -> Path:
    return directory / f"hlo-{_rank()}"


def _rank() -> int:
    return int(os.environ.get("HOROVOD_RANK", 0))


def _append(variable: str, separator: str, value: str) -> None:
    os.environ[variable] = separator.join(filter(None, [os.environ.get(variable), value]))


def _ancestors(ops: list[Any]) -> Iterator[Any]:
    seen = set()
    while ops:
        if (op := ops.pop()) not in seen:
            seen.add(op)
            ops += [*(x.op for x in op.inputs), *op.control_inputs]
            yield op


def _finish(directory: Path, report: dict[str, Any]) -> NoReturn:
    """Writes this rank's report, waits for those of the other ranks, and exits."""
    rank, ranks = _rank(), int(os.environ.get("HOROVOD_SIZE", 1))
    (directory / f"rank-{rank}.json").write_text(json.dumps({"process": os.getpid(), **report}))
    while len(list(directory.glob("rank-*.json"))) < ranks:
        time.sleep(0.05)
    sys.stdout.flush()
    os._exit(0)  # The program would go on to judge values that were never computed.


def _after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Calls `patch` on the module `name` once something imports it.

    Importing it here would take from the program the choice of when and how TensorFlow is loaded.
    """

    class Finder(importlib.abc.MetaPathFinder):
        """Wraps the loader of that one module."""

        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            if wanted != name:
                return None
            spec: Any = importlib.machinery.PathFinder.find_spec(wanted, path)
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch
            return spec

    sys.meta_path.insert(0, Finder())


class _HeapFigures(ctypes.Structure):
    """The `mallinfo2` struct, in which glibc reports how much memory is allocated."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def _heap_bytes() -> int:
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _HeapFigures
    counts = read().counts
    return int(counts[4] + counts[7])  # In mapped blocks, and in the arenas.


def _repeat(session: Any, step: list[Any], runs: int) -> dict[str, Any]:
    """Runs the step `runs` times, and returns the heap's size after each run, for the report."""
    heap = []
    for number in range(runs):
        print(f"run {number}", file=sys.stderr, flush=True)
        session.run(step)
        heap.append(_heap_bytes())
    return {"heap_bytes": heap}


def main() -> None:
    """Runs the program on the command line up to its first model step."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--dump", action="store_true", help="keep the step's graphs in DIRECTORY/graphs-RANK"
    )
    parser.add_argument(
        "--runs", type=int, default=0, help="compile the step and run it RUNS times"
    )
    parser.add_argument(
        "--hlo", action="store_true", help="keep the step's HLO in DIRECTORY/hlo-RANK"
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if given.hlo:
        _append("XLA_FLAGS", " ", f"--xla_dump_to={_hlo_directory(given.directory)}")
    run_until_step(
        given.command, given.directory, functools.partial(_repeat, runs=given.runs), given.dump
    )


if __name__ == "__main__":
    main()
