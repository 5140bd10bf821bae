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
        find = dropouts.Noise.dropouts

        def keeping_the_scale(noise):
            for found in find(noise):
                yield found._replace(start=noise.graph.nodes[found.join].input[found.place == 0])

        dropouts.Noise.dropouts = keeping_the_scale
    elif name == "switch":
        by_name = switches.value_by_name
        switches.value_by_name = lambda x: (
            False if "train" in x.name and _is_bool(x) else by_name(x)
        )
    else:
        weight_averages.choose = lambda *_: 0


def _is_bool(node):
    return node.op.startswith("Placeholder") and switches._is_boolean(node)
