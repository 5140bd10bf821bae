"""The flags of Google's and NVIDIA's `run_pretraining.py`, and what they mean in each."""

from dataclasses import dataclass

from harness.cli.flagset import Flags, FlagSet
from harness.errors import InputError


@dataclass(frozen=True)
class Dialect:
    name: str
    # Whether --train_batch_size is one rank's, or is split between the ranks.
    batch_is_per_rank: bool
    rate_scales_with_ranks: bool
    # Whether Adam's decay is raised to meet the end of the warm-up.
    continuous_decay: bool
    defaults: dict[str, object]


_LONG = {"max_seq_length": 512, "max_predictions_per_seq": 80}
_SHORT = {"max_seq_length": 128, "max_predictions_per_seq": 20}

GOOGLE = Dialect("google", False, False, False, {**_SHORT, "optimizer_type": "adam"})
NVIDIA = Dialect("nvidia", True, True, True, {**_LONG, "optimizer_type": "lamb", "amp": True})
NVIDIA_EARLY = Dialect("nvidia_early", True, False, False, {**_LONG, "optimizer_type": "adam"})
_DIALECTS = {dialect.name: dialect for dialect in (GOOGLE, NVIDIA, NVIDIA_EARLY)}


def define(flags: FlagSet) -> None:
    flags.group("BERT")
    flags.input_file("bert_config_file", "The model's JSON config.")
    flags.choice(
        "dialect",
        None,
        list(_DIALECTS),
        "Whose meanings and defaults apply. Default: nvidia with --input_files_dir (--amp is then "
        "on), nvidia_early with --input_file and --horovod or --use_fp16, and otherwise google.",
    )
    flags.text("input_file", None, "Training records: a comma list of files or patterns.")
    flags.text("input_files_dir", None, "Training records: a comma list of directories.")
    flags.text("eval_files_dir", None, "Evaluation records. Default: those of --input_file.")
    flags.integer("max_seq_length", None, "Tokens in a record. Default: 128 (google) or 512.")
    flags.integer(
        "max_predictions_per_seq", None, "Masked slots in a record. Default: 20 (google) or 80."
    )
    flags.integer(
        "train_batch_size", 32, "Sequences in a micro-batch: of all ranks (google), or of each."
    )
    flags.integer("eval_batch_size", 8, "Sequences in an evaluation batch.")
    flags.number("learning_rate", 5e-5, "Peak rate. The nvidia dialect multiplies it by the ranks.")
    flags.integer("num_warmup_steps", 10000, "Updates over which the rate rises from 0.", low=0)
    flags.choice("optimizer_type", None, ("lamb", "adam"), "Default: lamb (nvidia) or adam.")


def define_old_spellings(flags: FlagSet) -> None:
    flags.alias("save_checkpoint_steps", "save_checkpoints_steps")
    flags.alias("herring", "horovod")
    flags.group("Old flags")
    flags.switch("use_fp16", False, "Means --amp in the nvidia dialect, else --manual_fp16.")
    flags.switch("report_loss", True, "Accepted; the loss is always logged.")
    flags.ignored(
        ("use_tpu", "tpu_name", "tpu_zone", "gcp_project", "master", "num_tpu_cores"),
        "TPUs are not supported, so the job runs on CPUs or GPUs.",
    )
    flags.ignored(("iterations_per_loop",), "it only set the length of the TPU loop.")
    flags.ignored(("fastmath", "amp_fastmath"), "use --amp for tensor-core arithmetic.")


def settle_dialect(flags: Flags) -> Dialect:
    """Finds the dialect, and gives its defaults to the flags that the user left unset."""
    if flags.input_file and flags.input_files_dir:
        raise InputError("--input_file and --input_files_dir both name the records. Drop one.")
    if flags.dialect:
        dialect = _DIALECTS[flags.dialect]
    elif flags.input_file:
        dialect = NVIDIA_EARLY if flags.horovod or flags.use_fp16 else GOOGLE
    else:
        dialect = NVIDIA
    if flags.use_fp16:
        flags["amp" if dialect is NVIDIA or flags.amp else "manual_fp16"].parse("true")
    for name, value in dialect.defaults.items():
        if not flags[name].present and not (name == "amp" and flags.manual_fp16):
            flags[name].value = value
    return dialect
