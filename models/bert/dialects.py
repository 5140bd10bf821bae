"""The dialects: what the shared training flags mean in each of the original programs."""

from dataclasses import dataclass
from typing import Any

from harness.cli.flagset import Flags, FlagSet, set_if_unset
from harness.errors import InputError
from harness.models.bert.config import AlbertConfig, BertConfig


@dataclass(frozen=True)
class Dialect:
    """One original's reading of the batch size, the learning rate and its decay."""

    name: str
    # Whether --train_batch_size is one rank's, or is split between the ranks.
    batch_is_per_rank: bool = False
    rate_scales_with_ranks: bool = False
    # Whether Adam's decay is raised to meet the end of the warm-up.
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
    """The optimizer and learning-rate schedule that the flags come to."""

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
        found = {"optimizer": self.optimizer, "effective_learning_rate": self.peak_rate}
        if (done := self.total_steps - self.first_step) < self.warmup_steps:
            found["highest_learning_rate"] = float(
                f"{self.peak_rate * (done - 1) / self.warmup_steps:.3g}"
            )
        return found


def define_flags(flags: FlagSet) -> None:
    flags.integer(
        "train_batch_size", 32, "Sequences in a micro-batch: of each rank (nvidia), or all."
    )
    flags.number("learning_rate", 5e-5, "Peak rate. The nvidia dialect multiplies it by the ranks.")
    flags.choice("optimizer_type", None, ("lamb", "adam", "adamw"), "Default: the dialect's.")
    flags.alias("optimizer", "optimizer_type")
    flags.switch(
        "balance_tokens",
        False,
        "Deal each global batch out so that the ranks get about equal real tokens. It is faster "
        "where padding is uneven, but changes which rank sees a record, and so the numbers.",
    )


def balanced_by(flags: Flags) -> str | None:
    """For `Input.balanced_by`."""
    return "input_mask" if flags.balance_tokens else None


def define_old_spellings(flags: FlagSet) -> None:
    flags.alias("save_checkpoint_steps", "save_checkpoints_steps")
    flags.group("Old flags")
    flags.switch("use_fp16", False, "Means --amp in the nvidia dialect, else --manual_fp16.")
    flags.ignored(
        ("use_tpu", "tpu_name", "tpu_zone", "gcp_project", "master", "num_tpu_cores"),
        "TPUs are not supported, so the job runs on CPUs or GPUs.",
    )
    flags.ignored(("iterations_per_loop",), "it only set the length of the TPU loop.")
    flags.ignored(("fastmath", "amp_fastmath"), "use --amp for tensor-core arithmetic.")


def resolve_flags(
    flags: Flags, config: BertConfig, likely: Dialect, defaults: dict[Dialect, dict[str, Any]]
) -> Dialect:
    """Finds the dialect, and gives its defaults to the flags that the user left unset."""
    likely = ALBERT if isinstance(config, AlbertConfig) else likely
    dialect = _BY_NAME.get(flags.dialect, likely)
    if flags.use_fp16:
        flags["amp" if dialect is NVIDIA or flags.amp else "manual_fp16"].parse("true")
    set_if_unset(flags, **defaults.get(dialect, {}))
    if dialect is NVIDIA and not flags.manual_fp16:
        set_if_unset(flags, amp=True)
    return dialect


def batch_per_rank(flags: Flags, dialect: Dialect, ranks: int) -> int:
    batch: int = flags.train_batch_size
    if dialect.batch_is_per_rank:
        return batch
    if batch % ranks:
        raise InputError(
            f"--train_batch_size={batch} is the batch of all ranks in the {dialect.name} dialect, "
            f"and cannot be split between {ranks}. Give a multiple of {ranks}."
        )
    return batch // ranks


def optimization(flags: Flags, dialect: Dialect, ranks: int, warmup: int) -> Optimization:
    total = flags.num_train_steps
    peak = decay_from = flags.learning_rate * (ranks if dialect.rate_scales_with_ranks else 1)
    if flags.optimizer_type == "lamb":
        name, power = ("uncorrected_lamb", 1.0) if dialect is ALBERT else ("lamb", 0.5)
        return Optimization(name, peak, peak, power, warmup, total)
    if dialect.continuous_decay and flags.do_train:
        if warmup == total:
            raise InputError(
                f"--num_warmup_steps={warmup} equals --num_train_steps, which leaves NVIDIA's "
                "Adam schedule undefined. Shorten the warm-up."
            )
        decay_from = peak / (1 - warmup / total)
    return Optimization("adam", peak, decay_from, 1.0, warmup, total)
