"""The flags of NVIDIA's `run_ner.py`, plus flags for custom data."""

from typing import Any

from harness.cli.flagset import FlagSet
from harness.models.bert import fine_tuning
from harness.models.bert.dialects import GOOGLE, NVIDIA, Dialect
from harness.models.bert.tag import nvidia

DEFAULTS: dict[Dialect, dict[str, Any]] = {
    GOOGLE: {},
    NVIDIA: {
        "train_batch_size": 64,
        "eval_batch_size": 16,
        "predict_batch_size": 16,
        "learning_rate": 5e-6,
        "num_train_epochs": 10.0,
        "keep_checkpoint_max": 1,
    },
}


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.bert_tag`."""
    flags.group("Data")
    for role in ("train", "eval", "predict"):
        flags.input_file(f"{role}_file", f"The {role} data: a CoNLL or .jsonl file.")
    flags.text(
        "text_columns",
        None,
        "The column or JSON key of the words, as a name or a number from 1. Default: tokens, or "
        "the first column.",
    )
    flags.text(
        "label_column",
        None,
        "The column or JSON key of the tags, as a name or a number from 1. Default: tags, or the "
        "last column.",
    )
    flags.text("labels", None, "The tags, comma-separated. Default: those in --train_file.")
    flags.text(
        "task_name",
        None,
        f"One of NVIDIA's tasks, read from --data_dir: {', '.join(nvidia.TASKS)}. It implies "
        "--dialect=nvidia.",
    )
    fine_tuning.define_task_flags(flags)
    fine_tuning.define_flags(flags, DEFAULTS)
    flags.ignored(("do_prepare",), "the data is tokenized automatically.")
