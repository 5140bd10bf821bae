"""Lays out the judgement of a job as figures, plots, tables and the entries of the JSON file."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from harness.verify.job import inputs
from harness.verify.job.changes import Gap
from harness.verify.job.history import size_of
from harness.verify.job.parting import Parting
from harness.verify.job.verdict import Judgement, counted, listed, share
from harness.verify.outcome import Outcome, Plot, Table

# Two batches that are this close, as a share of their norm, differ only by rounding.
_SAME_BATCH = 1e-4


def outcome(
    subject: str, judged: Judgement, parting: Parting | None, notes: Sequence[str] = ()
) -> Outcome:
    """Returns the outcome of a job. `notes` are sentences to show besides the runs' own."""
    details = _details(judged, parting)
    return Outcome(
        "job",
        subject,
        *judged.verdict(),
        findings=judged.findings(parting),
        figures=_figures(details, judged.smallest_fault()),
        notes=[*notes, *_notes(judged)],
        plots=list(_plots(judged, details)) if judged.runs.updates else [],
        tables=[x for x in (_variable_table(judged), _input_table(judged)) if x.rows],
        details=details,
    )


def _worst(gaps: Sequence[Gap]) -> Gap:
    """Returns the first gap that differs, or else the one that comes closest to differing."""
    differing = next((x for x in gaps if x.is_different), None)
    return differing or max(reversed(gaps), key=lambda x: x.error / x.allowed if x.allowed else 0)


def _details(judged: Judgement, parting: Parting | None) -> dict[str, Any]:
    runs, changes, described = judged.runs, judged.changes, judged.runs.reference.variables
    sides = {"reference": runs.reference, "harness": runs.ours}
    updates, with_noise = [], {**sides, "noise": runs.noise}
    for update in range(1, runs.updates + 1):
        gaps, losses = changes.in_update(update), [x for x in changes.losses if x.update == update]
        updates.append({
            "losses": {name: x.losses(update) for name, x in with_noise.items()},
            "loss_error": max((x.share(x.error) for x in losses), default=None),
            "loss_noise": max((x.share(x.noise) for x in losses), default=None),
            "error": changes.median(gaps, [x.share(x.error) for x in gaps]),
            "noise": changes.usual_noise(gaps),
            "allowed": changes.median(gaps, [x.share(x.allowed) for x in gaps]),
        })  # fmt: skip
    variables = []
    for index, gaps in changes.variables.items():
        gap = _worst(gaps)
        variables.append({
            "name": judged.name(index),
            **{x: described[index][x] for x in ("shape", "is_trained")},
            "is_different": gap.is_different or index in judged.first_values,
            **{x: getattr(gap, x) for x in ("update", "error", "noise", "allowed")},
            "change": gap.size,
        })  # fmt: skip
    trained, compared = judged.trained(), judged.compared()
    values = [sum(size_of(described[i]) for i in x) for x in (compared, trained)]
    return {
        "tensorflow": {name: x.notes.data["tensorflow"] for name, x in sides.items()},
        "seconds_per_update": {name: x.seconds() for name, x in sides.items() if x.updates},
        "trained_variables": len(trained),
        "compared_variables": len(compared),
        "compared_share": values[0] / max(values[1], 1),
        "first_different_update": judged.first_update,
        "first_different_op": parting and dataclasses.asdict(parting),
        "calm_updates": judged.calm_updates,
        "updates": updates,
        "variables": variables,
    }


def _figures(details: dict[str, Any], smallest_fault: float) -> dict[str, str]:
    def largest(name: str) -> str:
        return share(max(x[name] or 0 for x in details["updates"]))

    versions, seconds = details["tensorflow"], details["seconds_per_update"]
    figures = {"TensorFlow": f"{versions['reference']} against {versions['harness'] or 'harness'}"}
    if not details["updates"]:
        return figures
    if any(x["loss_error"] is not None for x in details["updates"]):
        figures["Loss"] = f"differs by {largest('loss_error')}; noise {largest('loss_noise')}"
    figures["Weights' change"] = f"differs by {largest('error')}; noise {largest('noise')}"
    if not details["first_different_update"]:
        figures["Allowed"] = f"{share(smallest_fault)} of the first change"
    return figures | {
        "Compared": f"{details['compared_variables']:,} of "
        f"{counted(details['trained_variables'], 'trained variable')}, "
        f"{details['compared_share']:.0%} of their values",
        "Time per update": f"{1e3 * seconds['harness']:,.1f} ms, against "
        f"{1e3 * seconds['reference']:,.1f} ms on the reference",
    }


def _notes(judged: Judgement) -> Iterator[str]:
    runs, gaps = judged.runs, judged.changes.variables
    yield from dict.fromkeys(
        x for run in (runs.reference, runs.ours) for x in run.notes.data["remarks"]
    )
    if not runs.updates:
        return
    if judged.unshared:
        yield f"Each side used its own values for {listed(judged.unshared)}."
    if raced := judged.changes.raced:
        yield (
            f"An update changes {listed(list(map(judged.name, raced)))} twice, in no fixed order, "
            "so they were not compared."
        )
    if idle := judged.idle_weights():
        yield (
            f"These updates do not change {listed(idle)} on the reference. If the script trains "
            "those later, as a GAN may, that was not checked: raise --updates."
        )
    if drifting := _drifting_inputs(judged):
        yield (
            f"The reference reads the same {listed(drifting)} in each run, and harness reads other "
            "values. Only their shapes and ranges were compared, so check that the order or a "
            "random draw explains it."
        )
    changed = (
        index
        for index in range(len(runs.reference.variables))
        if (change := runs.reference.change(index, runs.updates)) is not None
        and change.any()
        and index not in raced
    )
    if alone := [judged.name(i) for i in changed if i not in gaps and i not in judged.trained()]:
        yield f"Nothing under harness corresponds to {listed(alone)}, which were not compared."
    if len({x.update for x in judged.changes.losses}) < runs.updates:
        yield "Not every update's loss could be compared. Its variables were."


def _drifting_inputs(judged: Judgement) -> list[str]:
    """Returns the inputs that repeat on the reference, and have other values under harness."""

    def is_same(entry: inputs.Input) -> bool:
        return all(x["is_equal"] or x.get("distance", 1) < _SAME_BATCH for x in entry.ours)

    again = inputs.paired(dataclasses.replace(judged.runs, ours=judged.runs.noise))
    steady = {x.name for x in again if all(item["is_equal"] for item in x.ours)}
    found = (x for x in judged.inputs if x.name in steady and not is_same(x) and not x.difference())
    return list(dict.fromkeys(x.name for x in found))


def _plots(judged: Judgement, details: dict[str, Any]) -> Iterator[Plot]:
    updates = list(enumerate(details["updates"], 1))
    labels = {"reference": "Reference", "noise": "Reference, nudged", "harness": "harness"}
    most = max(len(x["losses"]["reference"]) for _, x in updates)
    for place in range(min(most, 4)):
        curves = {
            label: [(n, x["losses"][side][place]) for n, x in updates if x["losses"][side][place:]]
            for side, label in labels.items()
        }
        yield Plot(f"Loss {place + 1}" if most > 1 else "Loss", "Update", curves)
    if most:
        names = {"loss_error": "harness", "loss_noise": "Noise"}
        curves = {y: [(n, u[x]) for n, u in updates if u[x] is not None] for x, y in names.items()}
        yield Plot("Difference in the loss", "Update", curves, "as a share of the loss", True)
    names = {"error": "harness", "noise": "Noise", "allowed": "Allowed"}
    curves = {label: [(n, x[name]) for n, x in updates] for name, label in names.items()}
    remark = "for the median weight, as a share of its variable's change"
    yield Plot("Difference in the weights", "Update", curves, remark, True)


def _variable_table(judged: Judgement) -> Table:
    rows = []
    for index, gaps in judged.changes.variables.items():
        gap, item = _worst(gaps), judged.runs.reference.variables[index]
        is_failed = gap.is_different or index in judged.first_values
        if gap.is_different:
            result = f"differs from update {gap.update}"
        elif is_failed:
            result = "other first values"
        elif not any(x.size for x in gaps):
            result = "unchanged"
        else:
            result = "only rounding" if gap.is_all_noise else "agrees"
        shares = (
            share(gap.share(x)) if gap.size else "" for x in (gap.error, gap.noise, gap.allowed)
        )
        kind, shape = (
            "trained" if item["is_trained"] else "state",
            str(item["shape"]),
        )
        cells = [judged.name(index), shape, kind, f"{gap.size:.3g}", *shares, result]
        rows.append((not is_failed, index, cells))
    rows.sort()
    return Table(
        "Variables",
        ["Variable", "Shape", "Kind", "Change", "Difference", "Noise", "Allowed", "Result"],
        [cells for _, _, cells in rows],
        frozenset(place for place, row in enumerate(rows) if not row[0]),
        "The change is the norm of the reference's change since the start, and the next three "
        "columns are shares of it. Each row shows its worst update.",
    )


def _input_table(judged: Judgement) -> Table:
    def described(items: inputs.Items) -> str:
        shape = ", ".join("?" if x is None else str(x) for x in inputs.shape_of(items))
        return f"{items[0]['dtype']} [{shape}] {inputs.range_of(items)}".strip()

    def equal(entry: inputs.Input) -> str:
        return f"{sum(x['is_equal'] for x in entry.ours)} of {len(entry.ours)}"

    return Table(
        "Inputs",
        ["Input", "Reference", "harness", "Equal batches"],
        [[x.name, described(x.theirs), described(x.ours), equal(x)] for x in judged.inputs],
        frozenset(place for place, x in enumerate(judged.inputs) if x.difference()),
        "Each side read these batches by itself. Both then trained on the reference's.",
    )
