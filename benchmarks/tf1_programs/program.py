"""`Program`: how one public program is got and run."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    """`{data}` in a command stands for a fresh copy of the made-up data."""

    # OWNER/NAME@COMMIT on GitHub, and then any paths to take beside its Python files.
    source: str
    commands: Sequence[str]
    # Where the commands run, and what else is on their PYTHONPATH.
    folder: str = "."
    path: Sequence[str] = ()
    # Other repositories that it imports.
    imports: Sequence[str] = ()
    # For a program whose length is fixed: end it after the updates that are compared.
    stops: bool = False
    # Parts of the data, by the place where the program wants them.
    places: Mapping[str, str] = {}
    # Makes any other files, given the folder and the data.
    prepare: Callable[[Path, Path], None] | None = None
