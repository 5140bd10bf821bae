"""The programs, and one line on each."""

import importlib
from types import ModuleType

from harness.errors import InputError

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


def training_program(name: str) -> ModuleType:
    module = importlib.import_module(f"harness.{name}") if name in PROGRAMS else None
    if module is None or not hasattr(module, "MODEL"):
        raise InputError(f"{name!r} is not a training program. 'python -m harness' lists them.")
    return module
