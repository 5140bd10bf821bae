"""Dialects: how each original BERT program interprets the training flags that they all share.

Google's, NVIDIA's and ALBERT's programs use the same flag names with different meanings and
defaults. `--dialect` selects whose rules apply.
"""

from dataclasses import dataclass
from typing import Any

from harness.cli.flagset import Flags, FlagSet, set_if_unset
from harness.errors import InputError
from harness.models.bert.config import AlbertConfig, BertConfig


@dataclass(frozen=True)
class Dialect:
    """How one original BERT program interprets the batch size, learning rate and decay flags."""

    name: str
    # Whether --train_batch_size is per rank. Otherwise it is split between the ranks.
    batch_is_per_rank: bool = False
    rate_scales_with_ranks: bool = False
    # Whether Adam's decay starts higher, so that it meets the peak rate at the end of the warm-up.
    continuous_decay: bool = False
    best_name: str | None = None
    used_tf32: bool = False


GOOGLE = Dialect("google")
NVIDIA = Dialect("nvidia", True, True, True, used_tf32=True)
NVIDIA_EARLY = Dialect("nvidia_early", True)
ALBERT = Dialect("albert", best_name="model.ckpt-best")
_BY_NAME = {dialect.name: dialect for dialect in (GOOGLE, NVIDIA, NVIDIA_EARLY, ALBERT)}


@dataclass(frozen=True)
class Optimization:
    """The optimizer and learning rate schedule that result from the flags and the dialect."""

    # "adam", "lamb" or "uncorrected_lamb".
    optimizer: str
    peak_rate: float
    decay_from: float
    power: float
    warmup_steps: int
    total_steps: int
    first_step: int = 0

    @property
    def logged(self) -> dict[str, Any]:
        """The optimizer name and learning rates to record in the log and the manifest."""
        found = {"optimizer": self.optimizer, "effective_learning_rate": self.peak_rate}
        if (done := self.total_steps - self.first_step) < self.warmup_steps:
            found["highest_learning_rate"] = float(
                f"{self.peak_rate * (done - 1) / self.warmup_steps:.3g}"
            )
        return found


def define_flags(flags: FlagSet) -> None:
    """Defines the batch size and optimizer flags that all BERT training programs share."""
    flags.integer(
        "train_batch_size",
        32,
        "Sequences in a training batch, before gradient accumulation. It is per rank in the "
        "nvidia dialects, and otherwise the total over all ranks.",
    )
    flags.number(
        "learning_rate",
        5e-5,
        "The peak learning rate. The nvidia dialect multiplies it by the number of ranks.",
    )
    flags.choice(
        "optimizer_type",
        None,
        ("lamb", "adam", "adamw"),
        "The optimizer. The default depends on --dialect.",
    )
    flags.alias("optimizer", "optimizer_type")
    flags.switch(
        "balance_tokens",
        False,
        "Distribute each global batch so that all ranks get about the same number of non-padding "
        "tokens. This is faster when sequence lengths vary, but it changes which rank sees each "
        "record, and so the numerical results.",
    )


def balanced_by(flags: Flags) -> str | None:
    """Returns the feature by which --balance_tokens balances the ranks, or None if it is off."""
    return "input_mask" if flags.balance_tokens else None


def define_old_spellings(flags: FlagSet) -> None:
    """Defines the originals' obsolete flags, so that their command lines still parse."""
    flags.alias("save_checkpoint_steps", "save_checkpoints_steps")
    flags.group("Old flags")
    flags.switch(
        "use_fp16",
        False,
        "The same as --amp in the nvidia dialect, and as --manual_fp16 in the others.",
    )
    flags.ignored(
        ("use_tpu", "tpu_name", "tpu_zone", "gcp_project", "master", "num_tpu_cores"),
        "TPUs are not supported, so the job runs on CPUs or GPUs.",
    )
    flags.ignored(("iterations_per_loop",), "it only set the length of the TPU loop.")
    flags.ignored(("fastmath", "amp_fastmath"), "to use tensor cores, pass --amp.")


def resolve_flags(
    flags: Flags, config: BertConfig, likely: Dialect, defaults: dict[Dialect, dict[str, Any]]
) -> Dialect:
    """Chooses the dialect, applies its defaults to the flags that are unset, and returns it.

    Args:
        flags: The parsed flags, which are changed in place.
        config: The model's config. An ALBERT config implies the albert dialect.
        likely: The dialect that the other flags suggest. `--dialect` overrides it.
        defaults: Each dialect's default flag values.
    """
    likely = ALBERT if isinstance(config, AlbertConfig) else likely
    dialect = _BY_NAME.get(flags.dialect, likely)
    if flags.use_fp16:
        flags["amp" if dialect is NVIDIA or flags.amp else "manual_fp16"].parse("true")
    set_if_unset(flags, **defaults.get(dialect, {}))
    if dialect is NVIDIA and not flags.manual_fp16:
        set_if_unset(flags, amp=True)
    return dialect


def batch_per_rank(flags: Flags, dialect: Dialect, ranks: int) -> int:
    """Returns the training batch size of one rank, as the dialect reads --train_batch_size."""
    batch: int = flags.train_batch_size
    if dialect.batch_is_per_rank:
        return batch
    if batch % ranks:
        raise InputError(
            f"--train_batch_size={batch} is the total over all ranks in the {dialect.name} "
            f"dialect, and cannot be split between {ranks} ranks. Set it to a multiple of {ranks}."
        )
    return batch // ranks


def optimization(flags: Flags, dialect: Dialect, ranks: int, warmup: int) -> Optimization:
    """Returns the dialect's optimizer and learning rate schedule, with `warmup` warm-up steps."""
    total = flags.num_train_steps
    peak = decay_from = flags.learning_rate * (ranks if dialect.rate_scales_with_ranks else 1)
    if flags.optimizer_type == "lamb":
        name, power = ("uncorrected_lamb", 1.0) if dialect is ALBERT else ("lamb", 0.5)
        return Optimization(name, peak, peak, power, warmup, total)
    if dialect.continuous_decay and flags.do_train:
        if warmup == total:
            raise InputError(
                f"--num_warmup_steps={warmup} equals --num_train_steps, which makes NVIDIA's Adam "
                "learning rate schedule divide by zero. Set --num_warmup_steps below "
                "--num_train_steps."
            )
        decay_from = peak / (1 - warmup / total)
    return Optimization("adam", peak, decay_from, 1.0, warmup, total)
