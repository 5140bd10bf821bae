"""Breaks one of freeze's rewrites on purpose, to show that the generator notices."""

from harness.export import comparison
from harness.export.sources import batch_norms, dropouts, independence, switches, weight_averages


def install(name):
    if name is None:
        return
    comparison.Difference.require_within = lambda *_: None
    independence.mixing = lambda *_: None
    if name == "batch_norm":
        batch_norms.apply = lambda *_: None
    elif name == "dropout":
        find = dropouts.Formulas.dropouts

        def keeping_the_scale(formulas):
            for found in find(formulas):
                yield found._replace(start=formulas.graph.nodes[found.join].input[found.place == 0])

        dropouts.Formulas.dropouts = keeping_the_scale
    elif name == "switch":
        by_name = switches.value_by_name
        switches.value_by_name = lambda x: (
            False if "train" in x.name and _is_bool(x) else by_name(x)
        )
    else:
        weight_averages.choose = lambda *_: 0


def _is_bool(node):
    return node.op.startswith("Placeholder") and switches._is_boolean(node)
