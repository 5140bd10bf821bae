"""Lists the built-in models and the programs, and imports them on demand."""

import importlib
from collections.abc import Iterable
from typing import NamedTuple

from harness.checkpoints.manifest import OWN_PREFIX
from harness.cli.flagset import FlagSet
from harness.errors import InputError
from harness.spec import Model


class Row(NamedTuple):
    """One entry of the table of built-in models: a model's name in checkpoints, and its module."""

    # The model's `Model.name`, which manifests store.
    stored_name: str
    # The module whose `MODEL` variable is the model.
    module: str


# The keys are the names that `harness.train --model` takes. A checkpoint with no manifest is tried
# against the models in this order, so a model whose variables include another's comes first.
MODELS = {
    "bert_tag": Row("bert.tag", "harness.models.bert.tag.spec"),
    "bert_classify": Row("bert.classify", "harness.models.bert.classify.spec"),
    "bert_squad": Row("bert.squad", "harness.models.bert.squad.spec"),
    "bert_pretrain": Row("bert.pretrain", "harness.models.bert.pretrain.spec"),
    "ssd": Row("ssd.detector", "harness.models.ssd.spec"),
    "mask_rcnn": Row("mask_rcnn.detector", "harness.models.mask_rcnn.spec"),
    "resnet": Row("resnet.classifier", "harness.models.resnet.spec"),
    "convnet": Row("convnet.classifier", "harness.models.convnet.spec"),
}
PROGRAMS = {
    "demo": "Make records, pretrain a tiny model, evaluate it, freeze it and run it",
    "bert_vocab": "Learn a WordPiece vocabulary, or a SentencePiece model, from text",
    "bert_data": "Turn text into BERT or ALBERT pretraining TFRecords",
    "bert_pretrain": "Pretrain and evaluate BERT or ALBERT, alone or under horovodrun",
    "bert_classify": "Fine-tune BERT or ALBERT on a GLUE task or on your own labelled text",
    "bert_squad": "Fine-tune BERT on SQuAD 1.1 or 2.0, and answer questions",
    "bert_tag": "Fine-tune BERT or ALBERT to tag named entities",
    "bert_features": "Write BERT's token features, or sentence embeddings, to a file",
    "resnet": "Train, evaluate and time ResNet, ResNeXt and SE-ResNeXt",
    "convnet": "Train small convolutional networks on MNIST and CIFAR-10",
    "ssd": "Train, evaluate and time SSD from a pipeline.config",
    "mask_rcnn": "Train and evaluate Mask R-CNN",
    "train": "Train your own model: a Model, or a plain model_fn",
    "legacy": "Run an unmodified TF1 script, or with --check list what in it would not work",
    "verify": "Check that a migrated job, or a new export, gives the old numbers",
    "weights": "Import, export, strip, show and compare checkpoints",
    "freeze": "Export a checkpoint as a GraphDef, SavedModel, ONNX or TFLite file",
    "predict": "Run an exported model on images or text",
    "records": "Inspect TFRecord files, or make them from image folders, COCO or Pascal VOC",
    "report": "Show speed, where the time goes and curves, from DLLogger files",
    "benchmark": "Time a model with several settings, and recommend the fastest",
    "launch": "Run horovodrun, and restart the job when it fails",
    "sagemaker_job": "Run the program that a SageMaker job's hyperparameters name",
    "install_horovod": "Build and install Horovod for this TensorFlow",
    "doctor": "Report versions and devices, with a remedy for each fault",
}
# The programs that `harness.run`, SageMaker and the benchmark can start.
TRAINING_PROGRAMS = tuple(name for name in PROGRAMS if name in (*MODELS, "train"))


def load(name: str) -> Model:
    """Imports and returns the built-in `Model` with this key in `MODELS`, such as "resnet"."""
    model: Model = importlib.import_module(MODELS[name].module).MODEL
    return model


def models(stored_name: str = "") -> list[Model]:
    """Imports and returns a list of built-in models: the one called `stored_name`, or else all.

    Args:
        stored_name: A model's name as a checkpoint or an export records it, such as
            "bert.pretrain". An empty name selects all models.

    Raises:
        InputError: If the name is that of a user's own model, or is unknown.
    """
    names = [name for name, row in MODELS.items() if stored_name in ("", row.stored_name)]
    if stored_name.startswith(OWN_PREFIX):
        raise InputError(
            f"the checkpoint is of a user's model ({stored_name}), but this program supports only "
            "the built-in models. To export it, run 'harness freeze --checkpoint=DIRECTORY'."
        )
    if not names:
        raise InputError(
            f"this release of harness has no model named {stored_name!r}, so a later release "
            "probably wrote the manifest that names it. Upgrade harness."
        )
    return list(map(load, names))


def define_export_flags(flags: FlagSet, of: Iterable[Model]) -> None:
    """Defines in `flags` the models' own options for `harness freeze`, such as --pooling.

    `of` lists the models. A group of flags that several of them share is defined only once.
    """
    for define in dict.fromkeys(group for model in of for group in model.export_flags):
        define(flags)


def program_flags(program: str) -> FlagSet:
    """Imports a program, such as "resnet", and returns a `FlagSet` of its flags at their defaults.

    These are the flags that `harness PROGRAM --help` lists. The program is not run.
    """
    module, flag_set = importlib.import_module(f"harness.{program}"), FlagSet()
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"harness.{program}.__main__")
    if hasattr(owner := getattr(module, "MODEL", module), "define_flags"):
        owner.define_flags(flag_set)
    flag_set.values.mark_as_parsed()
    if flag_set.define_rest:
        flag_set.define_rest(flag_set)
    return flag_set
