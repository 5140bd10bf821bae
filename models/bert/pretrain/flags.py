"""The flags of Google's, NVIDIA's and ALBERT's `run_pretraining.py`."""

from typing import Any

from harness.cli.flagset import EVALUATION_CHANNELS, TRAINING_CHANNELS, Flags, FlagSet, set_if_unset
from harness.errors import InputError
from harness.models.bert import dialects, from_checkpoint
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import ALBERT, GOOGLE, NVIDIA, NVIDIA_EARLY, Dialect
from harness.training import run_flags, warm_up

_LONG = {"max_seq_length": 512, "max_predictions_per_seq": 80}
_DEFAULTS: dict[Dialect, dict[str, Any]] = {
    GOOGLE: {"max_seq_length": 128, "max_predictions_per_seq": 20},
    NVIDIA: {**_LONG, "optimizer_type": "lamb"},
    NVIDIA_EARLY: _LONG,
    ALBERT: {
        "max_seq_length": 512,
        "max_predictions_per_seq": 20,
        "optimizer_type": "lamb",
        "do_train": True,
        "train_batch_size": 4096,
        "eval_batch_size": 64,
        "learning_rate": 0.00176,
        "num_train_steps": 125000,
        "num_warmup_steps": 3125,
        "save_checkpoints_steps": 5000,
    },
}


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.bert_pretrain`."""
    flags.group("BERT")
    from_checkpoint.define_flags(flags)
    flags.choice(
        "dialect",
        None,
        [dialect.name for dialect in _DEFAULTS],
        "Which original program's flag meanings and defaults apply. Default: albert for an ALBERT "
        "config; nvidia with --input_files_dir (which turns on --amp); nvidia_early with "
        "--input_file plus --horovod or --use_fp16; otherwise google.",
    )
    flags.text("input_file", None, "Training TFRecords: comma-separated files or glob patterns.")
    flags.text("input_files_dir", None, "Training TFRecords: comma-separated directories.")
    flags.text("eval_files_dir", None, "Evaluation TFRecords. Default: those of --input_file.")
    flags.integer("max_seq_length", None, "Tokens in a record. Default: 128 (google) or 512.")
    flags.integer(
        "max_predictions_per_seq",
        None,
        "The most masked tokens in a record. Default: 80 (nvidia) or 20.",
    )
    dialects.define_flags(flags)
    flags.integer("eval_batch_size", 8, "Sequences in an evaluation batch.")
    flags.integer(
        "num_warmup_steps",
        10000,
        "Steps over which the learning rate rises from 0. If this is unset and the run is no "
        "longer than the default, the warm-up is a tenth of the run.",
        low=0,
    )
    flags.number(
        "warmup_proportion",
        None,
        "The warm-up as a fraction of the training steps, in place of --num_warmup_steps.",
        high=1,
    )
    flags.integer("start_warmup_step", 0, "The step at which the warm-up begins.", low=0)
    flags.number(
        "poly_power",
        None,
        "The power of the polynomial learning rate decay. Default: 0.5 for NVIDIA's LAMB, "
        "otherwise 1.",
    )
    flags.channel(TRAINING_CHANNELS, "input_files_dir", "input_file")
    flags.channel(EVALUATION_CHANNELS, "eval_files_dir")
    run_flags.define(flags)
    dialects.define_old_spellings(flags)
    flags.switch("report_loss", True, "Ignored. The loss is always logged.")
    flags.number("masked_lm_budget", 0, "Must be 0. Tokens are masked when records are created.")


def resolve_dialect(flags: Flags, config: BertConfig) -> Dialect:
    """Returns the `Dialect`: whether Google's, NVIDIA's or ALBERT's flag conventions apply.

    Without --dialect, it is inferred from the other flags and from whether `config` is an ALBERT's.
    This function also changes `flags`: unset ones get the dialect's defaults, and
    --num_warmup_steps is fitted to the length of the run. Conflicting flags raise `InputError`.
    """
    if flags.input_file and flags.input_files_dir:
        raise InputError("--input_file and --input_files_dir are both given. Pass only one.")
    if flags.masked_lm_budget:
        raise InputError(
            "--masked_lm_budget asks for masking during training, which neither ALBERT's code nor "
            "harness implements. Remove the flag, and set --masked_lm_prob when you create the "
            "records with harness.bert_data."
        )
    likely = NVIDIA
    if flags.input_file:
        likely = NVIDIA_EARLY if flags.horovod or flags.herring or flags.use_fp16 else GOOGLE
    dialect = dialects.resolve_flags(flags, config, likely, _DEFAULTS)
    steps = flags.num_train_steps - flags.start_warmup_step
    if flags.warmup_proportion is None:
        warm_up.fit_to_run(flags, "num_warmup_steps", steps)
    else:
        set_if_unset(flags, num_warmup_steps=int(flags.warmup_proportion * steps))
    return dialect
