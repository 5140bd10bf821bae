"""Finds which variable or input of one run corresponds to which of another.

Names alone do not do, because Keras numbers its layers differently in each release: `dense_1` is
the first layer in one, and the second in another.
"""

import collections
import re
from typing import Any, Callable, Dict, Hashable, Sequence

Described = Dict[int, Dict[str, Any]]


def stem(name: str) -> str:
    """Returns the last part of a name without its number, such as "kernel" for "a/kernel_2:0"."""
    # `tf.distribute` names each device's copy of a variable after the first.
    name = re.sub(r"/replica_\d+", "", name)
    return re.sub(r"(_\d+)*(:\d+)?$", "", name.rsplit("/", 1)[-1])


def pair(
    own: Described,
    recorded: Described,
    kinds: Sequence[Callable[[Dict[str, Any]], Hashable]],
    is_complete: bool = True,
) -> Dict[int, int]:
    """Returns the key in `recorded` that corresponds to each key in `own`, where there is one.

    Items of one kind are paired by name if both runs use the same names, and else in their order.

    Args:
        own: This run's items, in the order of their creation. Each has a "name".
        recorded: The same for the recorded run.
        kinds: Functions that return what two items must have in common, or None to leave an item
            out. Each is tried in turn on the items that are still unpaired.
        is_complete: Whether `own` has all of its items yet. If not, only their order can be used.
    """
    pairs: Dict[int, int] = {}
    for kind_of in kinds:
        groups: Any = collections.defaultdict(lambda: ([], []))
        sides = ((own, set(pairs)), (recorded, set(pairs.values())))
        for side, (items, paired) in enumerate(sides):
            for key, item in items.items():
                if key not in paired and kind_of(item) is not None:
                    groups[kind_of(item)][side].append(key)
        for ours, theirs in groups.values():
            our_names = {own[key]["name"]: key for key in ours}
            their_names = {recorded[key]["name"]: key for key in theirs}
            common = set(our_names) & set(their_names)
            if is_complete and len(common) == min(len(ours), len(theirs)):
                pairs.update((our_names[name], their_names[name]) for name in common)
            elif len(ours) == len(theirs) or not is_complete:
                pairs.update(zip(ours, theirs))
    return pairs
