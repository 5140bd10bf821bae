"""The description of a public TF1 program."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    """Where a public program comes from, and the commands that run it on made-up data.

    `{data}` in a command stands for the directory of that data.
    """

    # OWNER/NAME@COMMIT on GitHub, and then the paths to take. The default is all Python files.
    source: str
    commands: Sequence[str]
    # Where the commands run, and what else is on their PYTHONPATH.
    folder: str = "."
    path: Sequence[str] = ()
    # Other repositories that it imports.
    imports: Sequence[str] = ()
    # For a program whose length is fixed: end it after the updates that are compared.
    stops: bool = False
    # Links to make: the path at which the program looks, and the part of the data to put there.
    places: Mapping[str, str] = {}
    # Makes any other files, given the folder and the data.
    prepare: Callable[[Path, Path], None] | None = None
