"""Lists, in order, the rules that edit a `tf.Graph` once it is built, and applies them."""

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
    """Yields a (rule, op) pair for each op of `graph` that one of `rules` would edit.

    The rules are taken in the order of `ORDER`. This function itself changes nothing.
    """
    for rule in sorted(rules, key=lambda rule: ORDER.index(type(rule))):
        yield from ((rule, op) for op in rule.select(graph))


def work_around_onednn(graph: Any) -> None:
    """Edits an inference graph in place, to replace ops that oneDNN would run slowly or wrongly."""
    apply(graph, [OneDnnWorkarounds()])
