"""Runs an export through its manifest, on what a user has at hand."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness import files
from harness.bundle import find_model
from harness.cli.flagset import Flags
from harness.data.array_files import read_inputs
from harness.errors import InputError
from harness.export import checking, formats
from harness.export.graph import Runner
from harness.export.plan import Ends

_ARRAY_BATCH = 16


@contextlib.contextmanager
def opened(path: Path, described: Mapping[str, Any]) -> Iterator[Runner]:
    inputs, outputs = described["inputs"], described["outputs"]
    takes, gives = ([end["name"] for end in side] for side in (inputs, outputs))
    ends = Ends(takes, gives, {end["name"]: end["key"] for end in inputs + outputs})
    with formats.opened(described["format"], path, ends) as run:
        yield checking.in_batches_of(inputs[0]["shape"][0], run)


def predict(path: Path, described: Mapping[str, Any], flags: Flags, operands: list[str]) -> None:
    if all(Path(operand).suffix in (".npy", ".npz") for operand in operands):
        with opened(path, described) as run:
            _predict_arrays(run, described["inputs"], operands, flags.output_file)
        return
    if not described.get("model"):
        raise InputError(
            f"--model: {path} does not say how to prepare its inputs. Give them as an .npz file."
        )
    settings = (described.get(key) or {} for key in ("config", "serving"))
    predictor = find_model(str(described["model"])).serving(*settings).predictor
    assert predictor is not None
    with opened(path, described) as run:
        for line in predictor.answer(run, flags, operands):
            print(line, flush=True)


def _predict_arrays(
    run: Runner, inputs: Sequence[Mapping[str, Any]], names: list[str], output_file: str | None
) -> None:
    wanted = {end["name"]: (end["dtype"], end["shape"]) for end in inputs}
    parts = []
    for name in names:
        columns = read_inputs(Path(name).expanduser(), "the input", wanted)
        for first in range(0, len(next(iter(columns.values()))), _ARRAY_BATCH):
            parts.append(run({key: x[first : first + _ARRAY_BATCH] for key, x in columns.items()}))
    results: dict[str, Any] = {
        key: np.concatenate([np.atleast_1d(part[key]) for part in parts]) for key in parts[0]
    }
    if output_file is None:
        for key, value in results.items():
            print(f"{key} {list(value.shape)}\n{value}")
        return
    with files.replacing(Path(output_file).expanduser()) as scratch, scratch.open("wb") as file:
        np.savez(file, **results)
