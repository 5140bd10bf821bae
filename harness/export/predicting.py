"""Runs an export through its manifest, on what a user has at hand."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness import files
from harness.bundle import find_model
from harness.checkpoints import assets
from harness.cli.flagset import Flags, suggest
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
            _predict_arrays(run, described, operands, flags.output_file)
        return
    if not described.get("model"):
        raise InputError(
            f"--model: {path} does not say how to prepare its inputs. Give them as an .npz file."
        )
    settings = (described.get(key) or {} for key in ("config", "serving"))
    predictor = find_model(str(described["model"])).serving(*settings).predictor
    assert predictor is not None
    # The export's own files stand in for those that no flag names.
    for name, flag in predictor.asset_flags.items():
        if (beside := assets.beside_export(path, name)).exists():
            suggest(flags, **{flag: str(beside)})
    with opened(path, described) as run:
        for line in predictor.answer(run, flags, operands):
            print(line, flush=True)


def _predict_arrays(
    run: Runner, described: Mapping[str, Any], names: list[str], output_file: str | None
) -> None:
    wanted = {end["name"]: (end["dtype"], end["shape"]) for end in described["inputs"]}
    parts = [read_inputs(Path(name).expanduser(), "the input", wanted) for name in names]
    columns = {key: np.concatenate([part[key] for part in parts]) for key in wanted}
    count, size = len(next(iter(columns.values()))), described["inputs"][0]["shape"][0]
    for end in described["outputs"] if size not in (None, count) else ():
        if end["shape"][:1] != [size]:
            raise InputError(
                f"the model takes {size} examples at once, and its {end['name']} cannot be joined "
                f"over several batches. Give {size} examples."
            )
    # Only our own models are known to have the batch first in every output.
    chunk = min(count, _ARRAY_BATCH) if described.get("model") and not size else None
    results: dict[str, Any] = dict(checking.in_batches_of(chunk, run)(columns))
    if output_file is None:
        for key, value in results.items():
            print(f"{key} {list(np.shape(value))}\n{value}")
        return
    with files.replacing(Path(output_file).expanduser()) as scratch, scratch.open("wb") as file:
        np.savez(file, **results)
