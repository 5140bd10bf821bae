"""The description of a public TF1 program."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    """Where a public program comes from, and the commands that run it on made-up data.

    A command is what follows `python`. In it, `{data}` stands for the directory of that data.
    """

    # OWNER/NAME@COMMIT on GitHub, and then the paths to take. The default is all Python files.
    source: str
    # The command that trains. It is the one that `harness.verify` is given.
    command: str
    # Where the commands run, and what else is on their PYTHONPATH.
    folder: str = "."
    path: Sequence[str] = ()
    # Other repositories that it imports.
    imports: Sequence[str] = ()
    # The commands that prepare its input, and those that use what it has trained.
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    # Set if it trains for a long time, so that it is never run to its end.
    is_long: bool = False
    # Set if TensorFlow 1.15 drifts from itself on it, so that the verdict may be inconclusive.
    drifts: bool = False
    # Flags of `harness.verify` itself.
    verify_flags: Sequence[str] = ()
    # Links to make: the path at which the program looks, and the part of the data to put there.
    places: Mapping[str, str] = {}
    # Makes any other files, given the folder and the data.
    prepare: Callable[[Path, Path], None] | None = None
