"""The flags of Google's, NVIDIA's and ALBERT's `run_classifier.py`, and those for own files."""

from typing import Any

from harness.cli.flagset import EVALUATION_CHANNELS, TRAINING_CHANNELS, FlagSet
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
    flags.group("Data")
    flags.text("task_name", None, f"One of {', '.join(glue.TASKS)}.")
    flags.text("data_dir", None, "The directory of that task's files.")
    for role in ("train", "eval", "predict"):
        flags.input_file(f"{role}_file", "A .tsv, .csv or .jsonl file, or else TFRecords.")
    flags.text("text_columns", None, "In your own files: one name, or two. Default: text.")
    flags.text("label_column", None, "In your own files. Default: label.")
    flags.text("labels", None, "The classes, as a comma list. Default: those of --train_file.")
    flags.integer(
        "num_labels", None, "Means --labels=0,1,...; 1 means --regression.", high=MAX_LABELS
    )
    flags.switch("regression", False, "The labels are scores to predict.")
    flags.switch(
        "multi_label",
        None,
        "A text has any number of labels, with , ; or | between them. Default: as the checkpoint.",
    )
    flags.integer("eval_batch_size", 8, "Sequences in an evaluation batch.")
    flags.output("export_dir", None, "Write a SavedModel in a numbered subdirectory of this.")
    fine_tuning.define_flags(flags, [dialect.name for dialect in DEFAULTS])
    flags.channel(TRAINING_CHANNELS, "train_file", "data_dir")
    flags.channel(EVALUATION_CHANNELS, "eval_file")
    flags.channel(("test",), "predict_file")
    flags.alias("train_step", "num_train_steps")
    flags.alias("warmup_step", "num_warmup_steps")
    flags.text("albert_hub_module_handle", None, "Not supported; give --init_checkpoint.")
    flags.ignored(("doc_stride",), "a classifier has no windows.")
    flags.ignored(("threshold_to_export",), "use --eval_every_steps and --keep_best.")
    flags.ignored(("n_gpus",), "each rank takes one GPU.")
