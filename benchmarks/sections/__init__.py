"""The benchmark's sections: functions that take a `Bench` and return a list of `Figure`s.

To add one, write the function and list it in `SECTIONS`. Each section runs in a new process, so
it may import TensorFlow and change the environment. It prints nothing. If the machine or the flags
do not allow it to run, it raises `Skipped`.
"""

import importlib
import os
import traceback
from pathlib import Path

from benchmarks.bench import Bench, Skipped
from benchmarks.figures import Figure
from benchmarks.processes import Failure

# For each section: the module that has a function of that name, and the section's title.
SECTIONS = {
    "old_scripts": ("old_programs", "Speed of TF1 programs under harness.legacy, against 1.15"),
    "old_verified": ("verifying", "The verdict of harness.verify on each of those programs"),
    "old_finished": ("old_programs", "Whether they run to their end under harness.legacy"),
    "old_exports": ("old_programs", "Outputs of their frozen checkpoints, against 1.15"),
    "verify_time": ("verifying", "The time and memory that harness.verify takes for BERT-Base"),
    "bert": ("bert", "BERT-Base pretraining at batch 8 with 128 real tokens"),
    "bert_512": ("bert", "BERT-Base pretraining at batch 4 and length 512, half of it padding"),
    "mrpc": ("bert", "BERT-Base fine-tuning on MRPC at batch 32 and length 128"),
    "amp": ("bert", "BERT-Base pretraining with --amp, against float32"),
    "overhead": ("bert", "The cost of hooks, logs and checks in a training step"),
    "bert_data": ("bert", "Creating pretraining records, against Google's program"),
    "resnet": ("resnet", "ResNet-50 training at batch 16 and 224 pixels"),
    "detection": ("detection", "Training and inference of the full-size SSD and Mask R-CNN"),
    "onednn": ("onednn", "Work on small batches and small images, with and without oneDNN"),
    "clicks": ("clicks", "Click models in one process, against an Estimator on TensorFlow 1.15"),
    "table_size": ("clicks", "A step on 2 ranks with a small and with a large embedding"),
    "ranks": ("ranks", "BERT-Base on 2 ranks, against 2 unrelated jobs"),
    "exchange": ("ranks", "The all-reduce of BERT-Base's gradients between 2 ranks of one host"),
    "overlap": ("ranks", "The share of the all-reduce between 2 hosts that computing hides"),
    "balance": ("ranks", "How evenly the real tokens are spread over 2 ranks"),
    "help_time": ("start_up", "The time to answer --help and a flag error"),
    "first_step": ("start_up", "The time from the command to the end of the first step"),
    "save_pause": ("long_runs", "How long saving BERT-Base holds up training"),
    "growth": ("long_runs", "Whether memory and start-up grow with the steps or the shards"),
    "read_bytes": ("reading", "The bytes that a rank reads for each byte that it trains on"),
    "pipe": ("reading", "The speed of PipeModeDataset, against TensorFlow's file reader"),
    "export_formats": ("exports", "Size, error and speed of a ResNet in every export format"),
    "detector_exports": ("exports", "Accuracy and speed of a detector's exports"),
    "freeze_time": ("exports", "The time to freeze a checkpoint, against the time to load it"),
    "freeze_portability": ("exports", "Frozen graphs in TensorFlow 1.15 and in today's"),
    "bert_parity": ("parity", "BERT's outputs, against transformers"),
    "resnet_parity": ("parity", "An imported ResNet's logits, against transformers"),
    "text_parity": ("parity", "Tagging, features and embeddings, against the usual programs"),
    "gpu_dump": ("gpu", "Stores the GPU steps of BERT-Large and ResNet-50; needs no GPU"),
    "gpu_compare": ("gpu", "The stored GPU steps, against torch.compile"),
    "gpu_onnx": ("gpu", "Outputs of ONNX exports on a GPU, against the CPU"),
}
# The sections that check results. Unlike a missed speed, a missed target there is a failure.
CHECKS = {
    *("old_verified", "old_finished", "old_exports"),
    *("bert_parity", "resnet_parity", "text_parity", "gpu_onnx"),
}


def run(name: str, setup: Bench, log: Path) -> list[Figure]:
    """Runs a section, and returns its figures. Call it in a process of its own.

    From then on, all that the process and its children print goes to the file `log`.

    Raises:
        Skipped: The machine or the flags do not allow the section to run.
        Failure: The section failed. The traceback is in `log`.
    """
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        module = importlib.import_module(f"{__name__}.{SECTIONS[name][0]}")
        return list(getattr(module, name)(setup))
    except Skipped:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and "." not in (error.name or "."):
            raise Skipped(f"it needs the Python package {error.name}") from None
        traceback.print_exc()
        raise Failure(str(error) or repr(error)) from None
