"""The combinations of batch size, precision, XLA and ranks that a sweep tries."""

import itertools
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
    flags.group("What to try (comma lists)")
    flags.text(
        "batch_sizes", None, "Values of the program's batch flag. Default: its own, and twice that."
    )
    flags.text(
        "precisions",
        None,
        f"Of {', '.join(PRECISIONS)}. Default: float32, and the type that this device is fast in.",
    )
    flags.text("xla_modes", "off,on", "Of off and on.")
    flags.text("rank_counts", None, "Default: 1, and 2 if Horovod and 2 cores are there for a CPU.")
    flags.group("Each trial")
    flags.integer("timed_steps", 10, "Updates to time.", low=2, high=100_000)
    flags.integer("untimed_steps", 3, "Updates before those, for compiling.", high=100_000)


class Settings(NamedTuple):
    """One combination to time."""

    # None is the program's own.
    batch_size: int | None
    precision: str
    xla: bool
    ranks: int

    def flags(self) -> list[str]:
        """All but the batch, whose flag only the program knows."""
        mixed = ["--amp", f"--amp_dtype={self.precision}"]
        precision = ["--noamp"] if self.precision == "float32" else mixed
        return [*precision, *(["--use_xla", "--force_xla"] if self.xla else ["--nouse_xla"])]


@dataclass(frozen=True)
class Choices:
    """The values to try for each setting.

    Those that are empty get their defaults from what the first trial finds.
    """

    batch_sizes: Sequence[int]
    precisions: Sequence[str]
    xla_modes: Sequence[bool]
    rank_counts: Sequence[int]

    @classmethod
    def read(cls, flags: Flags) -> "Choices":
        choices = cls(
            sorted(_listed(flags, "batch_sizes", _count, "whole numbers from 1")),
            _listed(flags, "precisions", _precision, ", ".join(PRECISIONS)),
            _listed(flags, "xla_modes", _XLA.get, "off and on"),
            sorted(_listed(flags, "rank_counts", _count, "whole numbers from 1")),
        )
        if max(choices.rank_counts, default=1) > 1 and not launchers.has_horovod():
            raise InputError(
                "--rank_counts needs Horovod. Run 'python -m harness.install_horovod'."
            )
        most = 1
        for values in vars(choices).values():
            most *= len(values) or 2
        if most > MAX_TRIALS:
            raise InputError(
                f"{most} trials are over the limit of {MAX_TRIALS}. Shorten the lists."
            )
        return choices

    @property
    def first(self) -> Settings:
        batch = self.batch_sizes[0] if self.batch_sizes else None
        precision, ranks = (*self.precisions, "float32")[0], (*self.rank_counts, 1)[0]
        return Settings(batch, precision, self.xla_modes[0], ranks)

    def all(self, batch_size: int, on_gpu: bool) -> list[Settings]:
        """They begin with `first`, whose batch and device these are."""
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
    if (text := flags[name].value) is None:
        return []
    found = [read(word) for word in text.lower().replace(",", " ").split()]
    if not found or None in found:
        raise InputError(f"--{name}={text} is not valid. Give a comma list of {expected}.")
    return [value for value in dict.fromkeys(found) if value is not None]


def _count(word: str) -> int | None:
    return (
        int(word) if word.isdecimal() and len(word) < 11 and 0 < int(word) <= MAX_INTEGER else None
    )


def _precision(word: str) -> str | None:
    return word if word in PRECISIONS else None
