"""The GPU jobs of BERT-Large and ResNet-50, and a function that stores a job's training step."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import processes, synthetic
from benchmarks.bench import FLAGFILES
from tools.null_gpu import driver, first_step

_LENGTH, _PREDICTIONS = 128, 20


def bert(scratch: Path, batch: int) -> list[str]:
    """Writes one batch of records, and returns the module and flags that pretrain BERT-Large.

    It is phase 1 of the LAMB recipe, without padding and without gradient accumulation.
    """
    vocabulary = json.loads((FLAGFILES / "bert_large.json").read_text())["vocab_size"]
    records = synthetic.records([_LENGTH] * batch, _LENGTH, _PREDICTIONS, vocabulary)
    (scratch / "records").write_bytes(records)
    return [
        *("harness.bert_pretrain", f"--flagfile={FLAGFILES / 'bert_large_lamb_phase1.flags'}"),
        *(f"--input_file={scratch / 'records'}", f"--output_dir={scratch / 'run'}", "--nohorovod"),
        *(f"--train_batch_size={batch}", "--num_accumulation_steps=1", "--init_loss_scale=128"),
    ]


def resnet(scratch: Path, batch: int) -> list[str]:
    """Writes one batch of records, and returns the module and flags that train ResNet-50."""
    (scratch / "train-00000-of-00001").write_bytes(synthetic.image_records(batch, 256, 256))
    return [
        *("harness.resnet", f"--flagfile={FLAGFILES / 'resnet50_imagenet.flags'}", "--mode=train"),
        *(f"--data_dir={scratch}", f"--results_dir={scratch / 'run'}", f"--batch_size={batch}"),
        *("--num_train_examples=1281167", "--xla"),
    ]


JOBS = {"bert": bert, "resnet": resnet}


def store_step(command: Sequence[str], directory: Path, null_driver: Path) -> None:
    """Runs a training program on a null GPU, and stores its step as StableHLO.

    Args:
        command: The program's module, and then its flags.
        directory: Where to store the step and its inputs.
        null_driver: The directory that `tools.null_gpu.driver.build` filled.
    """
    lowering = [sys.executable, "-m", "benchmarks.gpu.lowering", str(directory), *command]
    processes.run(lowering, driver.environment(null_driver, 1, Path(os.devnull)))
    shutil.rmtree(first_step.graph_directory(directory))
