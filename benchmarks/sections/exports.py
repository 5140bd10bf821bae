"""The exports of `harness.freeze`: their size, error, speed and portability, and its own cost."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes
from benchmarks.bench import PEERS, Bench
from benchmarks.figures import Figure, ratios, single
from benchmarks.processes import run_program
from benchmarks.sections import bert_jobs as jobs
from harness.export import manifest
from harness.host import process
from harness.registry import models

_LOAD_AND_RUN = """
import sys
from harness.host import process
process.prepare()
import numpy as np
from harness import registry
from harness.checkpoints import hub_cache, loading
from harness.export import inference
checkpoint = loading.locate(hub_cache.resolve(sys.argv[1], ""), "")
stated = checkpoint.describe()
serving = registry.models(stated.model)[0].serving(stated.config, stated.serving)
with inference.restored(serving, checkpoint, "") as model:
    model.run(serving.sample(1, np.random.default_rng(0)))
"""


def imported_resnet(setup: Bench) -> Path:
    """Imports the ResNet that `--resnet` names, and returns the directory of its checkpoint."""
    directory = setup.directory()
    run_program("weights", "import", setup.flags.resnet, output_dir=directory)
    return directory


def _freeze(setup: Bench, checkpoint: Path, *flags: str) -> Path:
    path = setup.directory() / "model"
    run_program("freeze", *flags, checkpoint=checkpoint, output_file=path)
    return path


def _manifest(export: Path) -> Any:
    return json.loads(manifest.path_of(export).read_text())


def _speeds(setup: Bench, exports: dict[str, Path], batch: dict[str, Any]) -> Iterator[Figure]:
    """Times the exports in turns, and yields the first one's latency and each one's speed."""
    process.prepare()
    from harness.export import comparison, predict

    with contextlib.ExitStack() as stack:
        opened = (predict.opened(path, manifest.read(path, "")) for path in exports.values())
        runs = list(map(stack.enter_context, opened))
        rounds = [[comparison.latency(run, batch) for run in runs] for _ in range(setup.rounds(5))]
    seconds, first = np.array(rounds), next(iter(exports))
    yield Figure(f"{first}: latency, ms", (1000 * seconds[:, 0]).tolist(), form=".1f")
    for name, speeds in zip(exports, (seconds[:, :1] / seconds).T, strict=True):
        yield Figure(f"{name}: speed against that", speeds.tolist())


def export_formats(setup: Bench) -> Iterator[Figure]:
    """Measures the size, error and speed at batch 1 of an imported ResNet in each export format."""
    scored = f"--validation_files={setup.data('photos')}"
    calibrated = ["--quantize", f"--calibration_files={setup.data('calibration_photos')}"]
    # For each mode: its flags, and the formats in which it is written.
    modes = {
        "float32": (["--validation_examples=16"], ["graphdef", "onnx", "tflite"]),
        "float16_weights": (["--float16_weights"], ["graphdef"]),
        "int8_weights": (["--quantize"], ["graphdef"]),
        "int8_calibrated": (calibrated, ["graphdef", "onnx", "onnx --nosymmetric", "tflite"]),
    }
    checkpoint, always = imported_resnet(setup), (scored, "--input_format=NHWC", "--max_error=1")
    exports = {
        f"{mode}, {kind}": _freeze(setup, checkpoint, *f"--format={kind}".split(), *always, *flags)
        for mode, (flags, kinds) in modes.items()
        for kind in kinds
    }
    full_size = _manifest(exports["float32, graphdef"])["size_bytes"]
    for name, content in zip(exports, map(_manifest, exports.values()), strict=True):
        yield single(f"{name}: MB", content["size_bytes"] / 1e6, form=".1f")
        yield single(f"{name}: smaller by", full_size / content["size_bytes"])
        yield single(f"{name}: relative error", content["error"]["relative"])
        yield single(f"{name}: same top-1, %", 100 * content["error"]["agreement"])
    image = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
    yield from _speeds(setup, exports, {"input": image})


def detector_exports(setup: Bench) -> Iterator[Figure]:
    """Measures a detector's mAP and speed as a GraphDef, and as TFLite in float and in int8."""
    run, scored = setup.data("detector_run"), setup.data("detector_records")
    calibrated = ("--quantize", f"--calibration_files={setup.data('detector_calibration')}")
    exports = {
        "GraphDef, float": _freeze(setup, run),
        "TFLite, float": _freeze(setup, run, "--format=tflite"),
        "TFLite, int8": _freeze(setup, run, "--format=tflite", *calibrated),
    }
    scores = []
    for name, path in exports.items():
        output = run_program("predict", scored, model=path).output
        scores.append([float(x) for x in re.findall(r"Precision.* = (\S+)", output)[:2]])
        yield single(f"{name}: mAP", scores[-1][0])
        yield single(f"{name}: mAP@0.5", scores[-1][1])
    yield single("The mAP@0.5 that int8 loses", scores[0][1] - scores[-1][1], under=0.01)
    image = np.random.default_rng(0).integers(256, size=(1, 480, 640, 3), dtype=np.uint8)
    *others, int8 = _speeds(setup, exports, {"image_tensor": image})
    yield from (*others, Figure(int8.name, int8.rounds, at_least=2))


def freeze_time(setup: Bench) -> Iterator[Figure]:
    """Times `harness.freeze` against a process that loads the checkpoint and runs one batch."""
    for name in setup.flags.checkpoints or ("hf://microsoft/resnet-50", jobs.PUBLISHED):
        load = [sys.executable, "-c", _LOAD_AND_RUN, name]
        freeze = processes.program("freeze", checkpoint=name, output_file=setup.scratch / "m.pb")
        processes.run(load)  # This first run downloads and converts a published model.
        seconds = [processes.run(x).seconds for _ in range(setup.rounds()) for x in (load, freeze)]
        loading, freezing = seconds[::2], seconds[1::2]
        yield Figure(f"{name}: loading, s", loading, form=".1f")
        yield Figure(f"{name}: freezing, s", freezing, form=".1f")
        yield Figure("Freezing over loading", ratios(freezing, loading), under=4, form=".1f")


def freeze_portability(setup: Bench) -> Iterator[Figure]:
    """Compares the outputs of frozen graphs in a bare TensorFlow 1.15 and in today's.

    Without `--graphs` it freezes BERT-Base and ResNet-50, and also measures the peak memory of
    freezing BERT-Base.
    """
    old_python = setup.original_python
    if not (graphs := {name: Path(name) for name in setup.flags.graphs or ()}):
        run, bert = setup.directory(), setup.scratch / "bert.pb"
        flags = jobs.flags(setup, jobs.random_records(setup, real=[100] * 4), batch=1)
        run_program("bert_pretrain", *flags, output_dir=run, num_train_steps=1)
        peak = run_program("freeze", checkpoint=run, output_file=bert).megabytes
        own = processes.run([sys.executable, "-c", "import tensorflow"]).megabytes
        weights = bert.stat().st_size / 1e6
        yield single("BERT-Base's weights, MB", weights, form=".0f")
        yield single("Peak memory of freezing them, MB", peak, form=".0f")
        yield single("Peak memory of importing TensorFlow, MB", own, form=".0f")
        yield single("Their difference over the weights", (peak - own) / weights, under=5)
        graphs = {"BERT-Base": bert, "ResNet-50": _freeze(setup, imported_resnet(setup))}
    inputs, found = setup.scratch / "inputs.npz", setup.scratch / "outputs.npz"
    for name, graph in graphs.items():
        content, outputs = _manifest(graph), []
        serving = models(content["model"])[0].serving(content["config"], content["serving"])
        np.savez(inputs, **serving.sample(2, np.random.default_rng(0)))
        nodes = [output["name"] for output in content["outputs"]]
        for python in (old_python, Path(sys.executable)):
            processes.run([python, "-I", PEERS / "bare_graph.py", graph, inputs, found, *nodes])
            outputs.append(dict(np.load(found)))
        old, new = serving.align(outputs[0], outputs[1], True) if serving.align else outputs
        gap = max(np.abs(value - new[key]).max() for key, value in old.items())
        yield single(f"{name}: largest difference between the two TensorFlows", gap, under=1e-4)
