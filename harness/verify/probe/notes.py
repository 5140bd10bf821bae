"""What one run of a script is asked to do, and the directory in which it leaves what it saw."""

import json
import os
from typing import Any, Dict, List, NamedTuple

import numpy as np

NOTES_FILE = "notes.json"


class Settings(NamedTuple):
    """How to run the script once. The parent process passes this to the script's, as JSON.

    Attributes:
        command: The script or `-m MODULE`, and then its arguments.
        directory: Where to write the `Notes` of this run.
        is_reference: Whether this is the old side of the comparison.
        updates: How many updates to watch. A replay watches as many as were recorded.
        seed: The seed of the random values that all runs share.
        replayed: The directory of the run whose weights and batches to use. If it is empty, this
            run keeps its own, and records them.
        nudge: By how many units in the last place to change each weight, before each update.
        offset: By how many such units to move the recorded first values of the weights.
        traced_update: The update, counted from 1, in which to note each op's output. 0 is none.
        door: If one side is a program of harness, the kind of comparison, from `doors`.
    """

    command: List[str]
    directory: str
    is_reference: bool
    updates: int
    seed: int
    replayed: str = ""
    nudge: int = 0
    offset: int = 0
    traced_update: int = 0
    door: str = ""


class Notes:
    """The directory of one run: a JSON file, and the numbered `.npy` files to which that refers.

    Attributes:
        data: The content of the JSON file. docs/reference/formats.md lists its entries.
    """

    def __init__(self, directory: str) -> None:
        self.directory, self._count = directory, 0
        self.data: Dict[str, Any] = {
            "tensorflow": "",
            "variables": [],
            "updates": [],
            "inputs": [],
            "trace": None,
            "remarks": [],
            "unshared": [],
            "is_stopped": False,
        }

    @classmethod
    def read(cls, directory: str) -> "Notes":
        """Returns the notes that a run has left. They are empty if it ended before writing any."""
        notes, path = cls(directory), os.path.join(directory, NOTES_FILE)
        if os.path.exists(path):
            with open(path, encoding="utf-8") as file:
                notes.data = json.load(file)
        return notes

    def write(self) -> None:
        """Writes `data` to the JSON file."""
        path = os.path.join(self.directory, NOTES_FILE)
        with open(path + ".new", "w", encoding="utf-8") as file:
            json.dump(self.data, file)
        os.replace(path + ".new", path)

    def add_once(self, entry: str, sentence: str) -> None:
        """Appends a sentence to the list `data[entry]`, unless it is there already."""
        if sentence not in self.data[entry]:
            self.data[entry].append(sentence)

    def save(self, array: Any) -> int:
        """Stores an array, and returns the number by which `load` finds it.

        NumPy would pickle strings, so they are stored as their lengths, and their bytes follow in
        the next file.
        """
        array, number = np.asarray(array), self._count
        self._count += 1
        if array.dtype.kind in "OSU":
            texts = [x if isinstance(x, bytes) else str(x).encode() for x in array.flat]
            self.save(np.frombuffer(b"".join(texts), np.uint8))
            array = np.array([len(x) for x in texts], np.int64).reshape(array.shape)
        elif array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        np.save(self._path(number), array, allow_pickle=False)
        return number

    def load(self, number: int, is_text: bool = False) -> Any:
        """Returns the array that `save` stored. `is_text` says whether it held strings."""
        array = np.load(self._path(number), allow_pickle=False)
        if not is_text:
            return array
        content, ends = self.load(number + 1).tobytes(), np.cumsum(array)
        texts = [content[end - length : end] for length, end in zip(array.flat, ends)]
        return np.array(texts, object).reshape(array.shape)

    def _path(self, number: int) -> str:
        return os.path.join(self.directory, f"{number:d}.npy")
