"""Checks that oneDNN does not slow down work at batch 1 or on small images."""

import functools
import json
import os
from collections.abc import Callable, Iterator

from benchmarks import contest, processes
from benchmarks.bench import FLAGFILES, Bench
from benchmarks.figures import Figure, by_name, ratios
from benchmarks.processes import run_program
from harness.export import manifest

_SSD = f"--pipeline_config_path={FLAGFILES / 'ssd320_coco.config'}"
_NO_WARM_START = "--config_override=train_config { fine_tune_checkpoint: '' }"
_SMALL_MASK_RCNN = ("mask_rcnn", "--backbone=resnet18", "--image_size=256,320")
# For each training job: its batch size, and its program with any flags.
_TRAINING = {
    "ResNet-18 at 64 pixels, batch 32": (32, ("resnet", "--arch=resnet18", "--image_size=64")),
    "ResNet-50": (1, ("resnet",)),
    "SSD": (1, ("ssd", _SSD)),
    "Mask R-CNN on ResNet-18 at 256x320": (1, _SMALL_MASK_RCNN),
    "The convnet at batch 3, its smallest with oneDNN": (3, ("convnet",)),
}
Seconds = dict[str, float]


def onednn(setup: Bench) -> Iterator[Figure]:
    """Times training, evaluating and freezing by default, against `TF_ENABLE_ONEDNN_OPTS=0`.

    Each is timed with oneDNN limited to AVX2, and with all of the processor's instructions.
    """
    works = [functools.partial(_train, name) for name in _TRAINING]
    if not setup.quick:
        once = ("--train_only", "--num_train_steps=1", "--batch_size=1", _NO_WARM_START)
        places = (f"--model_dir={(ssd := setup.directory())}", f"--dllog_path={setup.scratch}/log")
        run_program("ssd", _SSD, *once, *places, train_input_path=setup.data("coco"))
        int8 = ("--model_name=resnet50", "--quantize")
        works += [
            functools.partial(_evaluate, setup),
            functools.partial(_freeze, setup, "ResNet-50 with int8 weights", *int8),
            functools.partial(_freeze, setup, "SSD", f"--checkpoint={ssd}"),
        ]
    for work in works[-1:] if setup.quick else works:
        for isa in ("AVX2", "ALL"):
            settings = {
                x: functools.partial(_with_onednn, work, isa, x) for x in ("default", "off")
            }
            on, off = map(by_name, contest.alternate(settings, setup.rounds()).values())
            for name in on:
                label = f"{name}, {isa}: {on[name][0]:.3g} s, over the time without oneDNN"
                yield Figure(label, ratios(on[name], off[name]), under=1.1)


def _with_onednn(work: Callable[[], Seconds], isa: str, setting: str) -> Seconds:
    os.environ["ONEDNN_MAX_CPU_ISA"] = isa
    os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
    if setting == "off":
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    return work()


def _train(name: str) -> Seconds:
    batch, command = _TRAINING[name]
    sweep = (f"--batch_sizes={batch}", "--precisions=float32", "--xla_modes=off", "--rank_counts=1")
    steps = f"--timed_steps={300 if 'convnet' in command else 6}"
    output = run_program("benchmark", *sweep, steps, "--json", *command).output
    (trial,) = json.JSONDecoder().raw_decode(output, output.index("{"))[0]["trials"]
    return {f"{name}: a training step": batch / trial["train"]["throughput"]}


def _evaluate(setup: Bench) -> Seconds:
    flags = ("--mode=inference_benchmark", "--batch_size=1", "--num_iter=40", "--warmup_steps=5")
    run_program("resnet", *flags, results_dir=(run := setup.directory()), log_filename="dllog.json")
    logged = {k: x for line in processes.logged(run) for k, x in line.get("data", {}).items()}
    return {"ResNet-50: evaluating an image": 1 / logged["eval_throughput"]}


def _freeze(setup: Bench, name: str, *flags: str) -> Seconds:
    seconds = run_program(
        "freeze", *flags, output_file=(path := setup.scratch / "model.pb")
    ).seconds
    latency = json.loads(manifest.path_of(path).read_text())["latency_ms"]
    return {f"{name}: freezing": seconds, f"{name}: predicting": latency / 1000}
