"""`Rule`, the base class of the passes that select and edit ops in a finished `tf.Graph`."""

import abc
from collections.abc import Iterable
from typing import Any


class Rule(abc.ABC):
    """One edit of a finished `tf.Graph`: which ops it changes, and how it changes each.

    The edits come after the model is built, so that they reach every op, including the gradients,
    whichever library made it.

    A subclass implements `select` and `edit`, is listed in `rules.ORDER`, and is run by
    `rules.apply`.
    """

    @abc.abstractmethod
    def select(self, graph: Any) -> Iterable[Any]:
        """Returns the ops of the graph that need this edit, and changes nothing."""

    @abc.abstractmethod
    def edit(self, op: Any) -> None:
        """Changes the graph in place at `op`, which is one of the ops that `select` returned."""
