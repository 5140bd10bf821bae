"""The flags of Google's, NVIDIA's and ALBERT's `run_classifier.py`, plus flags for custom data."""

from typing import Any

from harness.cli.flagset import FlagSet
from harness.models.bert import fine_tuning
from harness.models.bert.classify import glue
from harness.models.bert.classify.labelled import MAX_LABELS
from harness.models.bert.dialects import ALBERT, GOOGLE, NVIDIA, Dialect

DEFAULTS: dict[Dialect, dict[str, Any]] = {
    GOOGLE: {},
    NVIDIA: {"optimizer_type": "lamb", "keep_checkpoint_max": 1},
    ALBERT: {"max_seq_length": 512, "num_train_steps": 1000, "num_warmup_steps": 0},
}


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.bert_classify`."""
    flags.group("Data")
    flags.text("task_name", None, f"A task to read from --data_dir: {', '.join(glue.TASKS)}.")
    for role in ("train", "eval", "predict"):
        flags.input_file(f"{role}_file", f"The {role} data: .tsv, .csv, .jsonl or TFRecords.")
    flags.text(
        "text_columns",
        None,
        "The name of the text column, or two comma-separated names for text pairs. Default: text.",
    )
    flags.text("label_column", None, "The name of the label column. Default: label.")
    flags.text("labels", None, "The class names, comma-separated. Default: those in --train_file.")
    flags.integer(
        "num_labels",
        None,
        "The number of classes, named 0, 1, 2 and so on. A value of 1 means --regression.",
        high=MAX_LABELS,
    )
    flags.switch("regression", False, "Treat the labels as numeric scores, not as classes.")
    flags.switch(
        "multi_label",
        None,
        "Allow any number of labels per text, separated by , or ; or |. Default: as the "
        "checkpoint was trained.",
    )
    fine_tuning.define_task_flags(flags)
    fine_tuning.define_flags(flags, DEFAULTS)
    flags.alias("train_step", "num_train_steps")
    flags.alias("warmup_step", "num_warmup_steps")
    flags.text("albert_hub_module_handle", None, "Not supported. Use --init_checkpoint.")
    flags.ignored(("doc_stride",), "only SQuAD splits long texts into windows.")
    flags.ignored(("threshold_to_export",), "use --eval_every_steps and --keep_best.")
    flags.ignored(("n_gpus",), "each Horovod rank uses one GPU.")
