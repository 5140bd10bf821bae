"""Makes the global absl flags that a user's module defines work on our command line."""

import functools
import logging

from absl import flags as absl_flags

from harness.cli.flagset import Flags, FlagSet

log = logging.getLogger(__name__)


@functools.cache
def note_those_of_libraries() -> frozenset[int]:
    """Returns the ids of the absl flags that existed at the first call, which belong to libraries.

    Call it before the user's module is imported.
    """
    return frozenset(id(absl_flags.FLAGS[name]) for name in absl_flags.FLAGS)


def adopt(flags: FlagSet) -> None:
    """Adds the absl flags of the user's module to `flags`, except those whose names we also use."""
    for name, flag in _defined().items():
        if name not in flags.values:
            flags.values[name] = flag
            flags.values.register_flag_by_module("Flags of the model's module", flag)


def hand_over(flags: Flags) -> None:
    """Gives a flag that both we and the user's module define the same value in both places.

    That is the value from the command line, or else the module's default.
    """
    for name, theirs in _defined().items():
        if name == "model" or name not in flags or (ours := flags[name]) is theirs:
            continue
        # A platform sets values without giving them.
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


def _defined() -> dict[str, absl_flags.Flag]:  # type: ignore[type-arg]
    known, everyones = note_those_of_libraries(), absl_flags.FLAGS
    return {name: everyones[name] for name in everyones if id(everyones[name]) not in known}
