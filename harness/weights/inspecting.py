"""Lists a checkpoint's tensors, and compares two checkpoints."""

import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints import hub_cache, loading
from harness.checkpoints.loading import Checkpoint
from harness.errors import HarnessError, InputError
from harness.export import foreign
from harness.export.options import is_saved_model, is_self_contained

# Optimizer slots. Moving averages of weights are not listed, because some models are served with
# them.
_SLOT = re.compile(r"adam_[mv]|accum|(Adam|RMSProp|Momentum|Adagrad|LARSOptimizer|LAMB)(_\d)?")
_COUNTER = re.compile(
    r"global_step|local_step|batch_finite|(current_)?loss_scale|(good|bad)_steps|beta[12]_power"
)


def open_named(name: str) -> Checkpoint:
    """Opens a checkpoint given as a prefix, a directory, or a Hugging Face folder or hf:// name.

    A directory stands for its newest undamaged checkpoint. A Hugging Face model is first converted
    to a checkpoint in the local cache.
    """
    path = Path(name).expanduser()
    if path.exists() and (foreign.format_of(path) or is_self_contained(name)):
        variables = (path if path.is_dir() else path.parent) / "variables/variables"
        has_variables = is_saved_model(name) and variables.with_suffix(".index").exists()
        inside = f" For its variables, pass {variables}." if has_variables else ""
        raise InputError(
            f"{name} is an exported model, and not a checkpoint. To compare it with another model "
            f"or a checkpoint, run 'python -m harness.verify {shlex.quote(name)} OTHER'.{inside}"
        )
    return loading.locate(hub_cache.resolve(name, "the checkpoint"), "the checkpoint")


def weight_names(checkpoint: Checkpoint) -> list[str]:
    """Returns the sorted names of a checkpoint's tensors, except optimizer slots and counters."""

    def is_state(name: str) -> bool:
        owner, _, last = name.rpartition("/")
        is_slot = owner in checkpoint.shapes and _SLOT.fullmatch(last)
        return bool(is_slot or (_COUNTER.fullmatch(last) and not checkpoint.shapes[name]))

    return sorted(name for name in checkpoint.shapes if not is_state(name))


def show(name: str, with_state: bool) -> None:
    """Prints the dtype, shape and statistics of each weight in the checkpoint at the path `name`.

    With `with_state`, optimizer slots and counters are listed too.
    """
    checkpoint = open_named(name)
    weights, manifest = weight_names(checkpoint), checkpoint.manifest()
    names = sorted(checkpoint.shapes) if with_state else weights
    width = max(map(len, names), default=0)
    for key, value in loading.read_tensors(checkpoint, names):
        shape, kind = str(checkpoint.shapes[key]), checkpoint.dtypes[key].name
        print(f"{key:<{width}}  {kind:<8} {shape:<22} {_summary(np.asarray(value))}".rstrip())
    values = sum(int(np.prod(checkpoint.shapes[key])) for key in weights)
    step = "no step" if checkpoint.step is None else f"step {checkpoint.step}"
    print(
        f"{checkpoint.prefix}: {manifest.model if manifest else 'no manifest'}, {step}; "
        f"{len(weights)} weights with {values:,} values, and "
        f"{len(checkpoint.shapes) - len(weights)} tensors of training state."
    )


def diff(one: str, other: str, with_state: bool, tolerance: float) -> None:
    """Prints how the checkpoints at the paths `one` and `other` differ.

    Raises `HarnessError` if any tensor is missing from one of them, has another shape, or has an
    absolute difference above `tolerance`. Optimizer slots and counters are compared only if
    `with_state` is true.
    """
    checkpoints = open_named(one), open_named(other)
    left, right = (set(each.shapes if with_state else weight_names(each)) for each in checkpoints)
    lines = [f"{name}: only in {one}" for name in sorted(left - right)]
    lines += [f"{name}: only in {other}" for name in sorted(right - left)]
    shared, largest = sorted(left & right), 0.0
    tensors = (loading.read_tensors(each, shared) for each in checkpoints)
    for (name, first), (_, second) in zip(*tensors, strict=True):
        if np.shape(first) != np.shape(second):
            lines.append(
                f"{name}: shape {list(np.shape(first))} differs from {list(np.shape(second))}"
            )
            continue
        gap = _largest_gap(np.asarray(first), np.asarray(second))
        largest = max(largest, gap)
        if gap > tolerance:
            lines.append(f"{name}: differs by up to {gap:.3g}")
    print(
        *lines,
        f"{len(shared)} tensors are in both; the largest difference is {largest:.3g}.",
        sep="\n",
    )
    if lines:
        raise HarnessError(f"the checkpoints differ in {len(lines)} tensor(s), listed above.")


def _is_text(value: Any) -> bool:
    return value.dtype.kind in "OSU"


def _summary(value: Any) -> str:
    if _is_text(value) or not value.size:
        return ""
    if not value.ndim:
        return str(value)
    return f"mean {value.mean(dtype=float):<10.3g} deviation {value.std(dtype=float):.3g}"


def _largest_gap(first: Any, second: Any) -> float:
    if _is_text(first) or _is_text(second):
        return 0.0 if np.array_equal(first, second) else float("inf")
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    gaps = np.abs(first[differs].astype(complex) - second[differs].astype(complex))
    # A NaN in only one of the tensors exceeds any tolerance.
    return float("inf") if np.isnan(gaps).any() else float(gaps.max(initial=0))
