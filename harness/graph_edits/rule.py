"""`Rule`, the base class of every edit that is made to a `tf.Graph` after a model has built it."""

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
