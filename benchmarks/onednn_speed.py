"""Work at batch 1 and on small images, by default and without oneDNN, capped at AVX2 and uncapped.

python -m benchmarks.onednn_speed COCO_RECORDS [ROUNDS]
"""

import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import common, contest, figures
from harness.export import manifest

_FLAGS = Path(__file__).parents[1] / "flags"
_SSD = f"--pipeline_config_path={_FLAGS / 'ssd320_coco.config'}"
_NO_WARM_START = "--config_override=train_config { fine_tune_checkpoint: '' }"
_TRAINING = {
    "ResNet-18 at 64 pixels, batch 32": (32, "resnet", "--arch=resnet18", "--image_size=64"),
    "ResNet-50": (1, "resnet"),
    "SSD": (1, "ssd", _SSD),
    "Mask R-CNN on ResNet-18 at 256x320": (
        1,
        "mask_rcnn",
        "--backbone=resnet18",
        "--image_size=256,320",
    ),
    "The convnet at batch 3, its smallest with oneDNN": (3, "convnet"),
}
Seconds = dict[str, float]


def _run(program: str, *flags: str) -> tuple[str, float]:
    began = time.perf_counter()
    output = common.run([sys.executable, "-m", f"harness.{program}", *flags])[0]
    return output, time.perf_counter() - began


def train(name: str) -> Seconds:
    batch, *command = _TRAINING[name]
    sweep = (f"--batch_sizes={batch}", "--precisions=float32", "--xla_modes=off", "--rank_counts=1")
    steps = f"--timed_steps={300 if 'convnet' in command else 6}"
    output = _run("benchmark", *sweep, steps, "--json", *map(str, command))[0]
    (trial,) = json.JSONDecoder().raw_decode(output, output.index("{"))[0]["trials"]
    return {f"{name}: a training step": batch / trial["train"]["throughput"]}


def evaluate(scratch: Path) -> Seconds:
    flags = ("--mode=inference_benchmark", "--batch_size=1", "--num_iter=40", "--warmup_steps=5")
    with tempfile.TemporaryDirectory(dir=scratch) as run:
        _run("resnet", *flags, f"--results_dir={run}", "--log_filename=dllog.json")
        logged = {
            k: x for line in common.logged(Path(run)) for k, x in line.get("data", {}).items()
        }
    return {"ResNet-50: evaluating an image": 1 / logged["eval_throughput"]}


def freeze(name: str, scratch: Path, *flags: str) -> Seconds:
    seconds = _run("freeze", *flags, f"--output_file={scratch / 'model.pb'}")[1]
    latency = json.loads(manifest.path_of(scratch / "model.pb").read_text())["latency_ms"]
    return {f"{name}: freezing": seconds, f"{name}: predicting": latency / 1000}


def compare(work: Callable[[], Seconds], isa: str, rounds: int) -> list[figures.Figure]:
    def under(**variables: str) -> Seconds:
        os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)
        os.environ.update(ONEDNN_MAX_CPU_ISA=isa, **variables)
        return work()

    sides: dict[str, Callable[[], Seconds]] = {
        "default": under,
        "off": lambda: under(TF_ENABLE_ONEDNN_OPTS="0"),
    }
    on, off = contest.alternate(sides, rounds).values()
    return [
        figures.Figure(
            f"{name}, {isa}: {on[0][name]:.3g} s, over the time without oneDNN",
            [ours[name] / plain[name] for ours, plain in zip(on, off, strict=True)],
            under=1.1,
        )
        for name in on[0]
    ]


def main(records: str, rounds: str = "3") -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        once = ("--train_only", "--num_train_steps=1", "--batch_size=1", _NO_WARM_START)
        places = (f"--model_dir={scratch / 'ssd'}", f"--dllog_path={scratch / 'log'}")
        _run("ssd", _SSD, f"--train_input_path={records}", *once, *places)
        works: list[Callable[[], Seconds]] = [
            *(functools.partial(train, name) for name in _TRAINING),
            lambda: evaluate(scratch),
            lambda: freeze(
                "ResNet-50 with int8 weights", scratch, "--model_name=resnet50", "--quantize"
            ),
            lambda: freeze("SSD", scratch, f"--checkpoint={scratch / 'ssd'}"),
        ]
        print(figures.table([]))
        for work in works:
            for isa in ("AVX2", "ALL"):
                for figure in compare(work, isa, int(rounds)):
                    print(figure.row(), flush=True)
    print(f"\n{common.machine()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
