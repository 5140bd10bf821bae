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
    flags.group("BERT")
    from_checkpoint.define_flags(flags)
    flags.choice(
        "dialect",
        None,
        [dialect.name for dialect in _DEFAULTS],
        "Whose meanings and defaults apply. Default: albert for that model, nvidia with "
        "--input_files_dir (--amp is then on), nvidia_early with --input_file and --horovod or "
        "--use_fp16, and otherwise google.",
    )
    flags.text("input_file", None, "Training records: a comma list of files or patterns.")
    flags.text("input_files_dir", None, "Training records: a comma list of directories.")
    flags.text("eval_files_dir", None, "Evaluation records. Default: those of --input_file.")
    flags.integer("max_seq_length", None, "Tokens in a record. Default: 128 (google) or 512.")
    flags.integer(
        "max_predictions_per_seq", None, "Masked slots in a record. Default: 80 (nvidia) or 20."
    )
    dialects.define_flags(flags)
    flags.integer("eval_batch_size", 8, "Sequences in an evaluation batch.")
    flags.integer(
        "num_warmup_steps",
        10000,
        "Updates over which the rate rises from 0. A run no longer "
        "than the default takes a tenth of its length.",
        low=0,
    )
    flags.number("warmup_proportion", None, "That share of the updates, in its place.", high=1)
    flags.integer("start_warmup_step", 0, "The step at which the warm-up begins.", low=0)
    flags.number("poly_power", None, "Power of the decay. Default: 0.5 for NVIDIA's LAMB, or 1.")
    flags.channel(TRAINING_CHANNELS, "input_files_dir", "input_file")
    flags.channel(EVALUATION_CHANNELS, "eval_files_dir")
    run_flags.define(flags)
    dialects.define_old_spellings(flags)
    flags.switch("report_loss", True, "Accepted; the loss is always logged.")
    flags.number("masked_lm_budget", 0, "Must be 0: masks are made with the records.")


def resolve_dialect(flags: Flags, config: BertConfig) -> Dialect:
    if flags.input_file and flags.input_files_dir:
        raise InputError("--input_file and --input_files_dir both name the records. Drop one.")
    if flags.masked_lm_budget:
        raise InputError(
            "--masked_lm_budget asks for masking while training, which the original never had. "
            "Drop it, and set harness.bert_data's --masked_lm_prob."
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
