"""The ordered list of all edits of a finished graph, and the function that applies them."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from harness.graph_edits.equal_updates import EqualUpdates
from harness.graph_edits.float16 import EmulatedFloat16
from harness.graph_edits.global_step import GlobalStepOrder
from harness.graph_edits.histograms import SparseHistograms
from harness.graph_edits.onednn import OneDnnWorkarounds
from harness.graph_edits.random_ops import SavedRandomOps
from harness.graph_edits.rule import Rule

ORDER: tuple[type[Rule], ...] = (
    # These look for the patterns that users write, so they come before any op is replaced.
    GlobalStepOrder,
    SavedRandomOps,
    # This wraps convolutions in casts. The replacement ops of the next rule must lie inside those.
    EmulatedFloat16,
    OneDnnWorkarounds,
    SparseHistograms,
    # This marks every op of the update, and so must see those that the other rules have added.
    EqualUpdates,
)


def apply(
    graph: Any, rules: Collection[Rule], may_edit: Callable[[Any], bool] = lambda op: True
) -> None:
    """Edits a finished graph in place, before any session has run the ops that change.

    Args:
        graph: The `tf.Graph` to edit.
        rules: The edits to make. They are made in the order of `ORDER`.
        may_edit: Tells whether an op may be changed. By default, all may.
    """
    for rule, op in selected(graph, rules):
        if may_edit(op):
            rule.edit(op)


def selected(graph: Any, rules: Collection[Rule]) -> Iterator[tuple[Rule, Any]]:
    """Yields each rule with each op of the graph that it would edit, in the order of `ORDER`."""
    for rule in sorted(rules, key=lambda rule: ORDER.index(type(rule))):
        yield from ((rule, op) for op in rule.select(graph))


def work_around_onednn(graph: Any) -> None:
    """Replaces the ops that would run a slow or wrong oneDNN kernel, in an inference graph."""
    apply(graph, [OneDnnWorkarounds()])
