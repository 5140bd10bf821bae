"""The programs, and one line on each."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from harness.errors import InputError

if TYPE_CHECKING:  # Every program imports this one, and these would bring NumPy.
    from harness.bundle import Model
    from harness.cli.flagset import Flags

PROGRAMS = {
    "demo": "Make records, pretrain a tiny model, evaluate it, freeze it and run it",
    "bert_data": "Turn text into BERT or ALBERT pretraining TFRecords",
    "bert_pretrain": "Pretrain and evaluate BERT or ALBERT, alone or under horovodrun",
    "bert_classify": "Fine-tune BERT or ALBERT on a GLUE task or on your own labelled text",
    "bert_squad": "Fine-tune BERT on SQuAD 1.1 or 2.0, and answer questions",
    "resnet": "Train, evaluate and time ResNet, ResNeXt and SE-ResNeXt",
    "convnet": "Train small convolutional networks on MNIST and CIFAR-10",
    "ssd": "Train, evaluate and time SSD from a pipeline.config",
    "mask_rcnn": "Train and evaluate Mask R-CNN",
    "train": "Train your own model: a bundle, or a plain model_fn",
    "legacy": "Run an unmodified TF1 script, or --check what in it would not work",
    "weights": "Import, export, strip, show and compare checkpoints",
    "freeze": "Export a checkpoint as a GraphDef, SavedModel, ONNX or TFLite file",
    "predict": "Run such an export on images or text",
    "records": "Inspect TFRecord files, or make them from image folders, COCO or Pascal VOC",
    "report": "Show speed, where the time goes and curves, from DLLogger files",
    "benchmark": "Time a model with several settings, and recommend the fastest",
    "launch": "Run horovodrun, and restart the job when it fails",
    "sagemaker_job": "Run the program that a SageMaker job's hyperparameters name",
    "install_horovod": "Build and install Horovod for this TensorFlow",
    "doctor": "Report versions and devices, with a remedy for each fault",
}
# Those that `harness.run`, SageMaker and the benchmark can start.
TRAINING_PROGRAMS = (
    "bert_pretrain",
    "bert_classify",
    "bert_squad",
    "resnet",
    "convnet",
    "ssd",
    "mask_rcnn",
    "train",
)


def training_program(name: str) -> ModuleType:
    if name not in TRAINING_PROGRAMS:
        names = ", ".join(TRAINING_PROGRAMS)
        raise InputError(f"{name!r} is not a training program. Give one of {names}.")
    return importlib.import_module(f"harness.{name}")


def model_of(program: ModuleType, flags: "Flags") -> "Model":
    """A program has one bundle, or finds it from the flags."""
    model: Model = program.MODEL if hasattr(program, "MODEL") else program.model_of(flags)
    return model
