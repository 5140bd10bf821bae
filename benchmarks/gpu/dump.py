"""Stores the GPU steps of BERT-Large and ResNet-50 for `benchmarks.gpu.compare`. It needs no GPU.

python -m benchmarks.gpu.dump DIRECTORY [--precision {float16,bfloat16}]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import common
from tools.null_gpu import driver, first_step

_FLAGS = Path(__file__).parents[2] / "flags"
_LENGTH, _PREDICTIONS = 128, 20


def bert(scratch: Path, batch: int) -> list[str]:
    """Phase 1 of the LAMB recipe, without padding, and with an update in every step."""
    vocabulary = json.loads((_FLAGS / "bert_large.json").read_text())["vocab_size"]
    records = common.records([_LENGTH] * batch, _LENGTH, _PREDICTIONS, vocabulary)
    (scratch / "records").write_bytes(records)
    return [
        *("harness.bert_pretrain", f"--flagfile={_FLAGS / 'bert_large_lamb_phase1.flags'}"),
        *(f"--input_file={scratch / 'records'}", f"--output_dir={scratch / 'run'}", "--nohorovod"),
        *(f"--train_batch_size={batch}", "--num_accumulation_steps=1", "--init_loss_scale=128"),
    ]


def resnet(scratch: Path, batch: int) -> list[str]:
    (scratch / "train-00000-of-00001").write_bytes(common.image_records(batch, 256, 256))
    return [
        *("harness.resnet", f"--flagfile={_FLAGS / 'resnet50_imagenet.flags'}", "--mode=train"),
        *(f"--data_dir={scratch}", f"--results_dir={scratch / 'run'}", f"--batch_size={batch}"),
        *("--num_train_examples=1281167", "--xla"),
    ]


def store_step(command: Sequence[str], directory: Path, null_driver: Path) -> None:
    """`command` is a training program's module and flags."""
    lowering = [sys.executable, "-m", "benchmarks.gpu.lowering", str(directory), *command]
    environment = {**os.environ, **driver.environment(null_driver, 1, Path(os.devnull))}
    done = subprocess.run(lowering, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise common.Failure.of(lowering, done.stdout + done.stderr)
    shutil.rmtree(first_step.graph_directory(directory))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.dump", description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--precision", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--bert_batch", type=int, default=256, help="0 leaves it out")
    parser.add_argument("--resnet_batch", type=int, default=256, help="0 leaves it out")
    given = parser.parse_args()
    for model, batch in ((bert, given.bert_batch), (resnet, given.resnet_batch)):
        if not batch:
            continue
        directory = given.directory / f"{model.__name__}-{given.precision}"
        with tempfile.TemporaryDirectory() as name:
            flags = [*model(Path(name), batch), f"--amp_dtype={given.precision}", "--seed=1"]
            store_step(flags, directory, driver.build(Path(name, "driver")))
        job = {"model": model.__name__, "batch": batch, "precision": given.precision}
        (directory / "job.json").write_text(json.dumps(job))
        megabytes = sum(path.stat().st_size for path in directory.iterdir()) / 1e6
        print(f"{directory}: {megabytes:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
