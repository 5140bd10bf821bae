"""Shortens a model's default learning-rate warm-up when the run would end before it does."""

import logging

from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags

log = logging.getLogger(__name__)


def fit_to_run(flags: Flags, name: str, length: float) -> None:
    """Shortens a default learning-rate warm-up to a tenth of the run, if it would last all the run.

    It changes the flag's value in `flags`.

    A value that the user passed is kept, and a resumed run keeps the warm-up that it began with.

    Args:
        flags: The parsed command line.
        name: The flag that holds the length of the warm-up.
        length: The length of the run, in that flag's unit.
    """
    flag, saved = flags[name], SavedConfig(flags)
    if flag.present or not flags.do_train or flags.benchmark:
        return
    if saved.has_run:
        if (recorded := saved.recorded_flag(name)) not in (None, flag.default):
            flag.value = recorded
    elif (usual := getattr(flags, name)) >= length > 0:
        flag.value = type(usual)(length / 10)
        log.info(
            "The default warm-up, --%s=%g, would outlast the run, so it is set to %g, a tenth of "
            "the run.",
            *(name, usual, flag.value),
        )
