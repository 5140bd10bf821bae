"""Users' functions that change gradients before and after the all-reduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.cli import objects
from harness.cli.flagset import Flags
from harness.errors import InputError

# Maps a list of (gradient, variable) pairs to such pairs.
Callback = Callable[[list[tuple[Any, Any]]], Any]


@dataclass(frozen=True)
class Callbacks:
    """Two tuples of a user's functions that change the gradients, before and after the all-reduce.

    Each function takes a list of (gradient, variable) pairs as the graph is built, and returns such
    a list.

    Attributes:
        pre: The functions to apply, in order, to this rank's gradients before the all-reduce.
        post: The functions to apply, in order, to the gradients after the all-reduce.
    """

    pre: tuple[Callback, ...] = ()
    post: tuple[Callback, ...] = ()

    def after_those_of(self, flags: Flags) -> "Callbacks":
        """Returns a copy of these callbacks, with those that the command line names put first.

        It imports the functions that --pre_allreduce_callbacks and --post_allreduce_callbacks name.
        """
        return Callbacks(
            _imported(flags, "pre_allreduce_callbacks") + self.pre,
            _imported(flags, "post_allreduce_callbacks") + self.post,
        )


def _imported(flags: Flags, flag: str) -> tuple[Callback, ...]:
    names = filter(None, map(str.strip, (flags[flag].value or "").split(",")))
    return tuple(objects.load_function(name, f"--{flag}") for name in names)


def run_callbacks(
    callbacks: Sequence[Callback],
    gradients: Sequence[Any],
    variables: Sequence[Any],
    may_be_sparse: bool = False,
) -> tuple[list[Any], list[Any]]:
    """Passes the (gradient, variable) pairs through each of the user's callbacks in turn.

    Args:
        callbacks: The functions to call, in order.
        gradients: A gradient or None for each variable.
        variables: The variables that the gradients belong to.
        may_be_sparse: Whether an `IndexedSlices` may stay sparse if there is no callback. Otherwise
            all gradients are made dense.

    Returns:
        The gradients and their variables, without the variables that have no gradient.
    """
    from harness.compat import tf

    def dense(pairs: Any) -> list[tuple[Any, Any]]:
        kept = [(g, variable) for g, variable in pairs if g is not None]
        if may_be_sparse and not callbacks:
            return kept
        kept = [(tf.convert_to_tensor(g, tf.float32), variable) for g, variable in kept]
        for gradient, variable in kept:
            gradient.set_shape(variable.shape)
        return kept

    pairs = dense(zip(gradients, variables, strict=True))
    for callback in callbacks:
        given, returned = {id(variable) for _, variable in pairs}, callback(pairs)
        try:
            pairs = dense(returned)
            valid = bool(pairs) and all(id(variable) in given for _, variable in pairs)
        except (TypeError, ValueError, AttributeError):
            valid = False
        if not valid:
            raise InputError(
                f"the gradient callback {getattr(callback, '__name__', callback)} must return one "
                "or more (gradient, variable) pairs, with the variables and shapes it was given. "
                "Correct its return value."
            )
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]
