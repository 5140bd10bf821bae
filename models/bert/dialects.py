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
    """How one original BERT program, such as Google's or NVIDIA's, interprets the training flags.

    Attributes:
        name: The value of --dialect that selects these rules.
        batch_is_per_rank: Whether --train_batch_size is per Horovod rank, and not the total.
        rate_scales_with_ranks: Whether --learning_rate is multiplied by the number of ranks.
        continuous_decay: Whether Adam's learning rate decay starts higher, so that it meets the
            peak rate at the end of the warm-up.
        best_name: An extra checkpoint prefix for the best checkpoint, if the program wrote one.
        used_tf32: Whether the program ran with TensorFloat-32 by default.
    """

    name: str
    batch_is_per_rank: bool = False
    rate_scales_with_ranks: bool = False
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
    """The optimizer and learning rate schedule of a BERT job: linear warm-up, polynomial decay.

    Attributes:
        optimizer: "adam", "lamb" or "uncorrected_lamb", which is LAMB without bias correction.
        peak_rate: The learning rate that the warm-up rises towards.
        decay_from: The rate that the decay curve has at step 0. The curve applies after the
            warm-up.
        power: The exponent of the decay.
        warmup_steps: The length of the warm-up.
        total_steps: The step at which the decay ends.
        first_step: The step at which the warm-up begins.
    """

    optimizer: str
    peak_rate: float
    decay_from: float
    power: float
    warmup_steps: int
    total_steps: int
    first_step: int = 0

    @property
    def logged(self) -> dict[str, Any]:
        """The optimizer's name and peak learning rate, as a dict to record in the run's log.

        If the run ends during the warm-up, the dict also has the highest rate that is reached.
        """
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
    """Returns "input_mask" if --balance_tokens is on, or else None, for `Input.balanced_by`.

    The input pipeline uses that feature to give all ranks about as many non-padding tokens.
    """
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
    """Chooses the `Dialect`, which says whose flag conventions apply, and returns it.

    It also sets that dialect's defaults on the unset flags, and translates --use_fp16 to --amp or
    --manual_fp16. The nvidia dialect turns on --amp by default.

    Args:
        flags: The parsed flags, which are changed in place. --dialect decides, if it is given.
        config: The model's config. Without --dialect, an ALBERT config implies the albert dialect.
        likely: The dialect to use if neither --dialect nor `config` decides.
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
    """Returns the training batch size of each of `ranks` Horovod ranks.

    That is --train_batch_size itself if `dialect` follows NVIDIA's programs. Otherwise the flag is
    divided by `ranks`, and `InputError` is raised if that leaves a remainder.
    """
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
    """Returns the settings of the optimizer and learning rate schedule that the flags ask for.

    Args:
        flags: Supplies --optimizer_type, --learning_rate and --num_train_steps.
        dialect: Whose conventions to follow: those of Google's, NVIDIA's or ALBERT's program.
        ranks: The number of Horovod ranks, by which the nvidia dialect multiplies the rate.
        warmup: The number of warm-up steps.
    """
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
