"""Synthetic records, child processes and summaries for the benchmarks."""

import io
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from PIL import Image

from harness.data.formats import example, tfrecord
from harness.host import hardware, launchers

BASE_CONFIG = Path(__file__).parents[1] / "flags/bert_base.json"
TINY_CONFIG = BASE_CONFIG.with_name("bert_tiny.json")
PRETRAIN = [sys.executable, "-m", "harness.bert_pretrain"]
RESNET = [sys.executable, "-m", "harness.resnet"]

SMALL_LENGTH, SMALL_PREDICTIONS, SMALL_VOCABULARY = 32, 5, 200

CACHE = Path.home() / ".cache/harness"
_ORIGINAL_PACKAGES = ("tensorflow==1.15.5", "bert-tensorflow==1.0.1", "protobuf<3.21")
_TORCH_PACKAGES = ("torch==2.13.0", "transformers", "sentence-transformers", "seqeval")


class Failure(SystemExit):
    """A timed program failed. Uncaught, it ends the benchmark with its message."""

    @classmethod
    def of(cls, command: Sequence[str | Path], output: str) -> "Failure":
        return cls(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")


def records(lengths: Sequence[int], length: int, predictions: int, vocabulary: int) -> bytes:
    """Framed pretraining records with the given numbers of real tokens, 15% of them masked."""
    rng, framed = random.Random(0), []
    for real in lengths:
        masked = min(predictions, max(1, round(0.15 * real)))
        padding, unused = [0] * (length - real), [0] * (predictions - masked)
        integers = {
            "input_ids": rng.choices(range(vocabulary), k=real) + padding,
            "input_mask": [1] * real + padding,
            "segment_ids": [int(2 * place >= real) for place in range(real)] + padding,
            "masked_lm_positions": sorted(rng.sample(range(1, real), masked)) + unused,
            "masked_lm_ids": rng.choices(range(vocabulary), k=masked) + unused,
            "next_sentence_labels": [rng.randrange(2)],
        }
        weights = {"masked_lm_weights": [1] * masked + unused}
        framed.append(tfrecord.frame(example.encode(integers, weights)))
    return b"".join(framed)


def small_records(count: int) -> bytes:
    lengths = random.Random(0).choices(range(8, SMALL_LENGTH + 1), k=count)
    return records(lengths, SMALL_LENGTH, SMALL_PREDICTIONS, SMALL_VOCABULARY)


def image_records(count: int, width: int, height: int) -> bytes:
    """Framed ImageNet-layout records: JPEGs of noise, in ten classes."""
    rng, framed = random.Random(count), []
    for _ in range(count):
        image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
        image.save(encoded := io.BytesIO(), "JPEG")
        label = {"image/class/label": [rng.randint(1, 10)]}
        payload = example.encode(label, {}, {"image/encoded": encoded.getvalue()})
        framed.append(tfrecord.frame(payload))
    return b"".join(framed)


def small_job(directory: Path) -> list[str]:
    """Flags for a one-layer model, with dropout, that reads `small_records`."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": SMALL_LENGTH}
    counts = {"vocab_size": SMALL_VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = directory / "small.json"
    config.write_text(json.dumps({**sizes, **counts}))
    return [
        f"--bert_config_file={config}",
        f"--max_seq_length={SMALL_LENGTH}",
        f"--max_predictions_per_seq={SMALL_PREDICTIONS}",
        "--do_train",
        "--train_batch_size=4",
        "--learning_rate=1e-3",
        "--num_warmup_steps=5",
        "--seed=1",
    ]


def run(command: Sequence[str | Path]) -> tuple[str, float]:
    """Returns the command's output and its peak resident memory in MB."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise Failure.of(command, text)
    return text, usage.ru_maxrss * 1024 / 1e6


def python_seconds(*arguments: str) -> float:
    """How long this Python takes with those arguments, from start to exit."""
    began = time.perf_counter()
    run([sys.executable, *arguments])
    return time.perf_counter() - began


def pin_to_core(first: int) -> None:
    """Keeps this rank to one core of its own, counted from `first` of the usable ones."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[first + launchers.detect().rank]})


def logged(directory: Path) -> list[dict[str, Any]]:
    """The complete records so far in a run's DLLogger file."""
    path = directory / "dllog.json"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line.removeprefix("DLLL ")) for line in lines]


def logged_steps(directory: Path) -> list[dict[str, Any]]:
    return [r for r in logged(directory) if r.get("step") and "total_loss" in r["data"]]


def original_environment() -> Path:
    """Installs TensorFlow 1.15 and Google's BERT once, on a Python 3.7 from conda-forge."""
    prefix = CACHE / "tensorflow-1.15"
    python = prefix / "bin/python"
    if not python.exists():
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            packages = " ".join(_ORIGINAL_PACKAGES)
            raise Failure(f"Install micromamba, or give --original_python: 3.7 with {packages}")
        create = [conda, "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge"]
        run([*create, "python=3.7", "pip"])
    run([python, "-m", "pip", "install", *_ORIGINAL_PACKAGES])
    return python


def torch_environment() -> Path:
    """Installs PyTorch and `transformers` once, apart from TensorFlow."""
    python = CACHE / "pytorch/bin/python"
    if not python.exists():
        run([sys.executable, "-m", "venv", python.parents[1]])
    run([python, "-m", "pip", "install", *_TORCH_PACKAGES])
    return python


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else "an unknown processor"
    version = metadata.version("tensorflow")
    return f"{hardware.usable_cores()} cores of {processor}; TensorFlow {version}"
