"""Lets the command line of `harness.train` set the absl flags that a user's module defines."""

import functools
import logging

from absl import flags as absl_flags

from harness.cli.flagset import Flags, FlagSet

log = logging.getLogger(__name__)


@functools.cache
def note_those_of_libraries() -> frozenset[int]:
    """Returns the `id`s of the global absl flags that existed when this function was first called.

    Call it once before the user's module is imported. The cached result then tells the flags of
    libraries from those that the module defines.
    """
    return frozenset(id(absl_flags.FLAGS[name]) for name in absl_flags.FLAGS)


def adopt(flags: FlagSet) -> None:
    """Adds the global absl flags that the user's module defined to the harness's own `flags`.

    The command line can then set them. A name that `flags` already has is left to `hand_over`.
    """
    for name, flag in defined().items():
        if name not in flags.values:
            flags.values[name] = flag
            flags.values.register_flag_by_module("Flags of the model's module", flag)


def hand_over(flags: Flags) -> None:
    """Gives each flag that both the harness and the user's module define one value in both places.

    The places are `flags`, the harness's parsed command line, and absl's global `FLAGS`, which is
    then marked as parsed. The value is that from the command line, or else the module's default.
    """
    for name, theirs in defined().items():
        if name == "model" or name not in flags or (ours := flags[name]) is theirs:
            continue
        # A training service, such as SageMaker, sets a flag's value without marking it present.
        if ours.present or ours.value != ours.default or theirs.value is None:
            theirs.value = ours.value
            continue
        try:
            ours.value = ours.parser.parse(theirs.value)
        except (TypeError, ValueError):
            log.warning(
                "the model's module defines --%s with the default %s, which is not valid for the "
                "harness's flag of that name. The harness uses its own default; pass the flag to "
                "set both.",
                name,
                theirs.value,
            )
    absl_flags.FLAGS.mark_as_parsed()


def defined() -> dict[str, absl_flags.Flag]:  # type: ignore[type-arg]
    """Returns the global absl flags that the user's module defined, by name."""
    known, everyones = note_those_of_libraries(), absl_flags.FLAGS
    return {name: everyones[name] for name in everyones if id(everyones[name]) not in known}
