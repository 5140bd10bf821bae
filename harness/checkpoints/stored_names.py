"""Gives the name under which a checkpoint stores each variable of the default graph.

That is normally the variable's own name. A model can choose others with `Scaffold(saver=...)`, most
often to evaluate moving averages in place of the weights. Its choice is kept in a collection of the
graph, so that saving, restoring and exporting all follow it.
"""

import json
from collections.abc import Mapping
from typing import Any

from harness.compat import Variable, slice_of, tf

_COLLECTION = "names_in_checkpoints"


def choose(names: Mapping[str, str]) -> None:
    """Records in the default graph the names under which checkpoints must store its variables.

    `names` maps a variable's op name to its name in a checkpoint, as the model's own Saver has it.
    Saving, restoring and exporting then use those names. A later call replaces an earlier one.
    """
    tf.add_to_collection(_COLLECTION, json.dumps(names))


def chosen() -> dict[str, str] | None:
    """Returns the mapping that `choose` last recorded in the default graph, or None if it has none.

    It maps each variable's op name to the name under which the model's Saver stores that variable.
    """
    recorded = tf.get_collection(_COLLECTION)
    return json.loads(recorded[-1]) if recorded else None


def of_variables() -> list[tuple[Variable, str]]:
    """Returns each global variable of the default graph, paired with its name in a checkpoint.

    That is the variable's own name, unless the model's Saver stores it under another.
    """
    variables = {variable.op.name: variable for variable in tf.global_variables()}
    names = chosen() or {}
    vacated = {names[key]: slice_of(variables[key]).name for key in names if key in variables}
    pairs = []
    for key, variable in variables.items():
        name = names.get(key, slice_of(variable).name)
        # If a listed variable has taken the name of one that is not listed, the two swap names.
        while key not in names and vacated.get(name, name) != name:
            name = vacated[name]
        pairs.append((variable, name))
    return pairs


def saver(**options: Any) -> Any:
    """Returns a `tf.train.Saver` of all global variables and tables, under their checkpoint names.

    `options` are passed to the Saver.
    """
    if chosen() is None:
        return tf.train.Saver(**options)
    parts: dict[str, list[Variable]] = {}
    for variable, name in of_variables():
        parts.setdefault(name, []).append(variable)
    named = {name: found if slice_of(found[0]).spec else found[0] for name, found in parts.items()}
    tables = {table.name: table for table in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)}
    return tf.train.Saver({**named, **tables}, **options)
