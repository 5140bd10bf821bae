"""Training and inference of both full-size detectors, as a share of the matrix-multiply peak.

python -m benchmarks.detection_speed COCO_RECORDS [--rounds=3]

Only the convolutions and products that a step really runs are counted.
"""

import argparse
import json
import math
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import harness
from benchmarks import common
from benchmarks.figures import report_rounds
from harness.host import process

CONFIG = Path(__file__).parents[1] / "flags/ssd320_coco.config"
# (batch, timed steps). One more step comes first, and is not timed.
SIZES = {"ssd": (4, 2), "mask_rcnn": (1, 2)}
# For each kind of convolution, which of its tensors are the kernel and the output image.
_CONVOLUTIONS: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "Conv2D": lambda op: (op.inputs[1], op.outputs[0]),
    "Conv2DBackpropInput": lambda op: (op.inputs[1], op.inputs[2]),
    "Conv2DBackpropFilter": lambda op: (op.outputs[0], op.inputs[2]),
}


def flops_behind(ends: Iterable[Any]) -> Any:
    from harness.compat import tf

    pending, seen, counts = list(ends), set(), []
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        pending += [*(x.op for x in op.inputs), *op.control_inputs]
        if op.type in _CONVOLUTIONS:
            kernel, image = _CONVOLUTIONS[op.type](op)
            counts.append(tf.size(image, out_type=tf.int64) * math.prod(kernel.shape[:3]))
        elif op.type == "MatMul":
            inner = tf.shape(op.inputs[0], out_type=tf.int64)[
                0 if op.get_attr("transpose_a") else 1
            ]
            counts.append(tf.size(op.outputs[0], out_type=tf.int64) * inner)
    return 2 * tf.add_n(counts)


def train(model: str, records: str, directory: str) -> tuple[float, float]:
    """Seconds and FLOPs an image. The weights are left in `directory`."""
    from harness.compat import tf

    (batch, steps), laps = SIZES[model], []

    class Timer(tf.train.SessionRunHook):
        def begin(self) -> None:
            self._flops = flops_behind([tf.get_default_graph().get_operation_by_name("train_op")])

        def before_run(self, context: Any) -> Any:
            self._began = time.perf_counter()
            return tf.train.SessionRunArgs(self._flops)

        def after_run(self, context: Any, values: Any) -> None:
            laps.append((time.perf_counter() - self._began, values.results))

    flags = [
        f"--model_dir={directory}",
        f"--dllog_path={directory}/log",
        f"--num_train_steps={steps + 1}",
    ]
    if model == "ssd":
        flags += [
            f"--pipeline_config_path={CONFIG}",
            f"--train_input_path={records}",
            "--train_only",
        ]
        flags += [f"--batch_size={batch}"]
    else:
        flags += [
            f"--training_file_pattern={records}",
            "--mode=train",
            f"--train_batch_size={batch}",
        ]
        flags += ["--checkpoint=hf://microsoft/resnet-50", "--use_batched_nms"]
    harness.run(model, [*flags, "--seed=1"], hooks=[Timer()])
    seconds, flops = np.mean(laps[1:], 0) / batch
    return seconds, flops


def infer(directory: str, runs: int) -> tuple[float, float, float]:
    """Seconds and FLOPs for one image, and the seconds of those that suppression takes."""
    from harness.checkpoints import loading
    from harness.compat import tf
    from harness.export import inference
    from harness.registry import models

    checkpoint = loading.locate(directory, "the run")
    found, laps = checkpoint.describe(), []
    serving = models(found.model)[0].serving(found.config, found.serving)
    with inference.restored(serving, checkpoint, "the run") as model:
        flops = flops_behind(output.op for output in model.outputs)
        feed = {model.inputs[0]: serving.sample(1, np.random.default_rng(0))["image_tensor"]}
        for _ in range(runs + 1):
            trace, began = tf.RunMetadata(), time.perf_counter()
            options = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
            _, count = model.session.run([model.outputs, flops], feed, options, trace)
            seconds = time.perf_counter() - began
            nodes = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
            micros = sum(
                x.all_end_rel_micros for x in nodes if re.search("Suppress|TopK", x.timeline_label)
            )
            laps.append((seconds, count, micros / 1e6))
    seconds, count, suppressing = np.median(laps[1:], 0)
    return seconds, count, suppressing


def assignment_seconds(records: str) -> float:
    """SSD's matching and targets, for the mean record."""
    from harness.compat import tf
    from harness.data.discovery import FilePatterns
    from harness.data.input import Input
    from harness.export import examples
    from harness.models.detection import objects
    from harness.models.detection.records import Layout
    from harness.models.ssd import inputs
    from harness.models.ssd.config import SsdConfig
    from harness.models.ssd.pipeline import Pipeline

    config, layout = SsdConfig.choose(Pipeline.read(str(CONFIG), None), None), Layout(90)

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


def measure(model: str, records: str) -> dict[str, float]:
    process.prepare()
    with tempfile.TemporaryDirectory() as directory:
        seconds, flops = train(model, records, directory)
        latency, inference_flops, suppressing = infer(directory, 5 if model == "ssd" else 1)
    found = {
        "training, images/s": 1 / seconds,
        "training, GFLOP an image": flops / 1e9,
        "inference, images/s": 1 / latency,
        "inference, GFLOP an image": inference_flops / 1e9,
    }
    if model == "ssd":
        assigning, suppressing = (
            100 * assignment_seconds(records) / seconds,
            100 * suppressing / latency,
        )
        found["target assignment, % of training"] = assigning
        found["NMS, % of inference"] = suppressing
        found["those two together (target under 10)"] = assigning + suppressing
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=SIZES, help="Measure this once, in this process.")
    arguments = parser.parse_args()
    if arguments.only:
        print("FIGURES", json.dumps(measure(arguments.only, arguments.records)))
        return

    def one_round(number: int) -> dict[str, float]:
        peak = float(common.run([sys.executable, "-m", "benchmarks.matmul_peak"])[0])
        figures = {"matrix-multiply peak, GFLOP/s": peak}
        for model in SIZES:
            command = [sys.executable, "-m", "benchmarks.detection_speed", arguments.records]
            found = json.loads(
                re.findall("FIGURES (.*)", common.run([*command, f"--only={model}"])[0])[0]
            )
            for work in ("training", "inference"):
                rate = found[f"{work}, images/s"] * found[f"{work}, GFLOP an image"]
                found[f"{work}, share of peak"] = rate / peak
            figures.update({f"{model}: {name}": value for name, value in found.items()})
        return figures

    report_rounds(one_round, arguments.rounds)


if __name__ == "__main__":
    main()
