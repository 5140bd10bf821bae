"""The combinations of batch size, precision, XLA and number of ranks that the benchmark tries."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from harness.cli.flagset import MAX_INTEGER, Flags, FlagSet
from harness.errors import InputError
from harness.host import hardware, launchers

T = TypeVar("T")

MAX_TRIALS = 256
PRECISIONS = ("float32", "bfloat16", "float16")
_XLA = {"off": False, "on": True}


def define_flags(flags: FlagSet) -> None:
    """Defines the flags that list the settings to try, and the number of steps in each trial."""
    flags.group("Settings to try (comma-separated lists)")
    flags.text(
        "batch_sizes",
        None,
        "Values to try for the program's --train_batch_size or --batch_size. Default: the "
        "program's own batch size, and twice that.",
    )
    flags.text(
        "precisions",
        None,
        f"Data types to try, out of {', '.join(PRECISIONS)}. Default: float32, and also float16 "
        "on a GPU, or bfloat16 on a CPU that supports it.",
    )
    flags.text("xla_modes", "off,on", "Whether to try without XLA (off), with XLA (on), or both.")
    flags.text(
        "rank_counts",
        None,
        "Numbers of ranks (processes) to try on this machine. Default: 1, and also 2 when "
        "training on a CPU with Horovod and at least 2 cores.",
    )
    flags.group("Each trial")
    flags.integer("timed_steps", 10, "Number of training steps to time.", low=2, high=100_000)
    flags.integer("untimed_steps", 3, "Number of warm-up steps, which are not timed.", high=100_000)


class Settings(NamedTuple):
    """The batch size, precision, XLA setting and number of ranks of one benchmark trial."""

    # None keeps the training program's own batch size.
    batch_size: int | None
    precision: str
    xla: bool
    ranks: int

    def flags(self) -> list[str]:
        """Returns the training flags that select this precision and XLA setting.

        The batch size is not included, because the name of its flag depends on the program.
        """
        mixed = ["--amp", f"--amp_dtype={self.precision}"]
        precision = ["--noamp"] if self.precision == "float32" else mixed
        return [*precision, *(["--use_xla", "--force_xla"] if self.xla else ["--nouse_xla"])]


@dataclass(frozen=True)
class Choices:
    """The values that the benchmark tries for each setting.

    An empty list stands for the default values, which depend on the batch size and device that the
    first trial reports.
    """

    batch_sizes: Sequence[int]
    precisions: Sequence[str]
    xla_modes: Sequence[bool]
    rank_counts: Sequence[int]

    @classmethod
    def read(cls, flags: Flags) -> "Choices":
        """Parses --batch_sizes, --precisions, --xla_modes and --rank_counts into the values to try.

        Raises:
            InputError: If a value is invalid, there are too many combinations, or several ranks are
                asked for without Horovod.
        """
        choices = cls(
            sorted(_listed(flags, "batch_sizes", _count, "whole numbers from 1")),
            _listed(flags, "precisions", _precision, ", ".join(PRECISIONS)),
            _listed(flags, "xla_modes", _XLA.get, "off and on"),
            sorted(_listed(flags, "rank_counts", _count, "whole numbers from 1")),
        )
        if max(choices.rank_counts, default=1) > 1 and not launchers.has_horovod():
            raise InputError(
                "--rank_counts above 1 needs Horovod. Run 'python -m harness.install_horovod'."
            )
        most = math.prod(len(values) or 2 for values in vars(choices).values())
        if most > MAX_TRIALS:
            raise InputError(
                f"the benchmark would run up to {most} trials, which is over the limit of "
                f"{MAX_TRIALS}. List fewer values in --batch_sizes, --precisions, --xla_modes or "
                "--rank_counts."
            )
        return choices

    @property
    def first(self) -> Settings:
        """The settings of the benchmark's first trial: the first value of each list.

        For an empty list it uses the program's own batch size, float32, or one rank. That trial
        reveals the batch size and the device, on which the other default values depend.
        """
        batch = self.batch_sizes[0] if self.batch_sizes else None
        precision, ranks = (*self.precisions, "float32")[0], (*self.rank_counts, 1)[0]
        return Settings(batch, precision, self.xla_modes[0], ranks)

    def all(self, batch_size: int, on_gpu: bool) -> list[Settings]:
        """Returns every combination of settings to time, beginning with that of the first trial.

        Args:
            batch_size: The batch size that the first trial used.
            on_gpu: Whether the first trial ran on a GPU.
        """
        faster = ["float16"] if on_gpu else ["bfloat16"] * hardware.has_bfloat16()
        can_share = not on_gpu and hardware.usable_cores() > 1 and launchers.has_horovod()
        combinations = itertools.product(
            self.batch_sizes or (batch_size, 2 * batch_size),
            self.precisions or ("float32", *faster),
            self.xla_modes,
            self.rank_counts or ((1, 2) if can_share else (1,)),
        )
        return list(itertools.starmap(Settings, combinations))


def _listed(flags: Flags, name: str, read: Callable[[str], T | None], expected: str) -> list[T]:
    """Returns the distinct items of a comma-separated flag, or an empty list if it is not set.

    Args:
        flags: The parsed flags.
        name: The flag's name.
        read: Converts one lower-cased item to its value, or returns None if the item is invalid.
        expected: Describes the valid items, for the `InputError` that an invalid one causes.
    """
    if (text := flags[name].value) is None:
        return []
    found = [read(word) for word in text.lower().replace(",", " ").split()]
    if not found or None in found:
        raise InputError(
            f"--{name}={text} is not valid. Pass a comma-separated list of {expected}."
        )
    return [value for value in dict.fromkeys(found) if value is not None]


def _count(word: str) -> int | None:
    is_valid = word.isdecimal() and len(word) < 11 and 0 < int(word) <= MAX_INTEGER
    return int(word) if is_valid else None


def _precision(word: str) -> str | None:
    return word if word in PRECISIONS else None
