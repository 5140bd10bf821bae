"""`Rule`, the base class of every edit that is made to a finished graph."""

import abc
from collections.abc import Iterable
from typing import Any


class Rule(abc.ABC):
    """One edit of a finished `tf.Graph`: which ops it changes, and how it changes each.

    The edits come after the model is built, so that they reach every op, including the gradients,
    whichever library made it.
    """

    @abc.abstractmethod
    def select(self, graph: Any) -> Iterable[Any]:
        """Returns the ops of the graph that need this edit, and changes nothing."""

    @abc.abstractmethod
    def edit(self, op: Any) -> None:
        """Edits the graph at one op that `select` returned."""
