"""The flags of NVIDIA's `run_ner.py`, and those for own files."""

from typing import Any

from harness.cli.flagset import EVALUATION_CHANNELS, TRAINING_CHANNELS, FlagSet
from harness.models.bert import fine_tuning
from harness.models.bert.dialects import GOOGLE, NVIDIA, Dialect
from harness.models.bert.tag import nvidia

DEFAULTS: dict[Dialect, dict[str, Any]] = {
    GOOGLE: {},
    NVIDIA: {
        **{"train_batch_size": 64, "eval_batch_size": 16, "predict_batch_size": 16},
        **{"learning_rate": 5e-6, "num_train_epochs": 10.0, "keep_checkpoint_max": 1},
    },
}


def define_flags(flags: FlagSet) -> None:
    flags.group("Data")
    for role in ("train", "eval", "predict"):
        flags.input_file(f"{role}_file", "A CoNLL file, or a .jsonl file.")
    flags.text(
        "text_columns",
        None,
        "The words' key or column, by name or counted from 1. Default: tokens, or the first.",
    )
    flags.text("label_column", None, "The same for the tags. Default: tags, or the last.")
    flags.text("labels", None, "The tags, as a comma list. Default: those of --train_file.")
    flags.text("task_name", None, f"One of {', '.join(nvidia.TASKS)}, in the nvidia dialect.")
    flags.text("data_dir", None, "The directory of that task's files.")
    flags.integer("eval_batch_size", 8, "Sequences in an evaluation batch.")
    flags.output("export_dir", None, "Write a SavedModel in a numbered subdirectory of this.")
    fine_tuning.define_flags(flags, [dialect.name for dialect in DEFAULTS])
    flags.channel(TRAINING_CHANNELS, "train_file", "data_dir")
    flags.channel(EVALUATION_CHANNELS, "eval_file")
    flags.channel(("test",), "predict_file")
    flags.ignored(("do_prepare",), "features are made when they are needed.")
