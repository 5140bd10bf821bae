"""The speed of the full-size detectors, as a share of the matmul peak."""

import math
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import harness
from benchmarks import processes
from benchmarks.bench import FLAGFILES, Bench
from benchmarks.contestants import matmul_peak
from benchmarks.figures import Figure, by_name
from harness.host import process

_CONFIG = FLAGFILES / "ssd320_coco.config"
_BATCH_SIZES = {"ssd": 4, "mask_rcnn": 1}
# One more step comes first, and is not timed.
_TIMED_STEPS = 2
_BOTH = "target assignment and NMS together, %"
# For each kind of convolution, which of its tensors are the kernel and the output image.
_CONVOLUTIONS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "Conv2D": lambda op: (op.inputs[1], op.outputs[0]),
    "Conv2DBackpropInput": lambda op: (op.inputs[1], op.inputs[2]),
    "Conv2DBackpropFilter": lambda op: (op.outputs[0], op.inputs[2]),
}


def detection(setup: Bench) -> Iterator[Figure]:
    """Times the training and inference of SSD and Mask R-CNN, each round in new processes."""
    records, models, rounds = str(setup.data("coco")), setup.chosen(_BATCH_SIZES), []
    for _ in range(setup.rounds()):
        peak = processes.in_child(matmul_peak.measure_alone)
        rounds.append({"Matmul peak, GFLOP/s": peak})
        for model in models:
            found = processes.in_child(_measure, model, records, setup.directory(), peak)
            rounds[-1] |= {f"{model}: {name}": float(value) for name, value in found.items()}
    for name, values in by_name(rounds).items():
        yield Figure(name, values, under=10 if name.endswith(_BOTH) else None)


def _measure(model: str, records: str, run: Path, peak: float) -> dict[str, float]:
    """Returns one round's values for a model, given the matmul peak in GFLOP/s."""
    process.prepare()
    training, found = _train(model, records, run), {}
    latency, count, nms_seconds = _infer(run, 5 if model == "ssd" else 1)
    for work, (seconds, flops) in (("training", training), ("inference", (latency, count))):
        found[f"{work}, images/s"] = 1 / seconds
        found[f"{work}, GFLOP an image"] = flops / 1e9
        found[f"{work}, share of peak"] = flops / 1e9 / seconds / peak
    if model == "ssd":
        assigning, nms = _assignment_seconds(records) / training[0], nms_seconds / latency
        found["target assignment, % of training"] = 100 * assigning
        found["NMS, % of inference"] = 100 * nms
        found[_BOTH] = 100 * (assigning + nms)
    return found


def _flops_behind(ops: Iterable[Any]) -> Any:
    """Returns a tensor with the FLOPs of the convolutions and matmuls that these ops depend on."""
    from harness.compat import tf

    pending, seen, counts = list(ops), set(), []
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        pending += [*(x.op for x in op.inputs), *op.control_inputs]
        if op.type in _CONVOLUTIONS:
            kernel, image = _CONVOLUTIONS[op.type](op)
            counts.append(tf.size(image, out_type=tf.int64) * math.prod(kernel.shape[:3]))
        elif op.type == "MatMul":
            axis = 0 if op.get_attr("transpose_a") else 1
            inner = tf.shape(op.inputs[0], out_type=tf.int64)[axis]
            counts.append(tf.size(op.outputs[0], out_type=tf.int64) * inner)
    return 2 * tf.add_n(counts)


def _train(model: str, records: str, run: Path) -> tuple[float, float]:
    """Trains for a few steps in `run`, and returns the seconds and FLOPs for each image."""
    from harness.compat import tf

    batch, laps = _BATCH_SIZES[model], []

    class Timer(tf.train.SessionRunHook):
        """Notes the seconds and the FLOPs of each step."""

        def begin(self) -> None:
            self._flops = _flops_behind([tf.get_default_graph().get_operation_by_name("train_op")])

        def before_run(self, context: Any) -> Any:
            self._began = time.perf_counter()
            return tf.train.SessionRunArgs(self._flops)

        def after_run(self, context: Any, values: Any) -> None:
            laps.append((time.perf_counter() - self._began, values.results))

    flags = [
        f"--model_dir={run}",
        f"--dllog_path={run}/log",
        f"--num_train_steps={_TIMED_STEPS + 1}",
    ]
    if model == "ssd":
        flags += [f"--pipeline_config_path={_CONFIG}", f"--train_input_path={records}"]
        flags += ["--train_only", f"--batch_size={batch}"]
    else:
        flags += [f"--training_file_pattern={records}", f"--train_batch_size={batch}"]
        flags += ["--mode=train", "--checkpoint=hf://microsoft/resnet-50", "--use_batched_nms"]
    harness.run(model, [*flags, "--seed=1"], hooks=[Timer()])
    seconds, flops = np.mean(laps[1:], 0) / batch
    return seconds, flops


def _infer(run: Path, runs: int) -> tuple[float, float, float]:
    """Returns the median seconds and FLOPs of inference on an image, and its NMS's seconds."""
    from harness.checkpoints import loading
    from harness.compat import tf
    from harness.export import inference
    from harness.registry import models

    checkpoint = loading.locate(str(run), "the run")
    found, laps = checkpoint.describe(), []
    serving = models(found.model)[0].serving(found.config, found.serving)
    with inference.restored(serving, checkpoint, "the run") as model:
        flops = _flops_behind(output.op for output in model.outputs)
        feed = {model.inputs[0]: serving.sample(1, np.random.default_rng(0))["image_tensor"]}
        for _ in range(runs + 1):
            trace, began = tf.RunMetadata(), time.perf_counter()
            options = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
            _, count = model.session.run([model.outputs, flops], feed, options, trace)
            seconds = time.perf_counter() - began
            nodes = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
            nms = (x for x in nodes if re.search("Suppress|TopK", x.timeline_label))
            micros = sum(x.all_end_rel_micros for x in nms)
            laps.append((seconds, count, micros / 1e6))
    seconds, count, suppressing = np.median(laps[1:], 0)
    return seconds, count, suppressing


def _assignment_seconds(records: str) -> float:
    """Returns the mean seconds that SSD takes to match a record's boxes and build its targets."""
    from harness.compat import tf
    from harness.data.discovery import FilePatterns
    from harness.data.input import Input
    from harness.export import examples
    from harness.models.detection import objects
    from harness.models.detection.records import Layout
    from harness.models.ssd import inputs
    from harness.models.ssd.config import SsdConfig
    from harness.models.ssd.pipeline import Pipeline

    config, layout = SsdConfig.choose(Pipeline.read(str(_CONFIG), None), None), Layout(90)

    def decode(features: Any, key: Any) -> dict[str, Any]:
        found = objects.decode(features, layout)[1]
        with tf.control_dependencies(list(found)):
            began = tf.timestamp()
        with tf.control_dependencies([began]):
            made = inputs.targets(objects.Objects(*map(tf.identity, found)), config)
        with tf.control_dependencies(list(made.values())):
            return {"seconds": tf.timestamp() - began}

    wanted = Input(FilePatterns("the records", records), layout.schema(), 1, decode)
    return float(statistics.mean(x["seconds"][0] for x in examples.each_record(wanted, dict, 100)))
