"""Fits a model's default warm-up to a run that would end before it."""

import logging

from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags

log = logging.getLogger(__name__)


def fit_to_run(flags: Flags, name: str, length: float) -> None:
    """Sets the flag `name` to a tenth of the run, if its default leaves no time at the peak rate.

    `length` is the run's, in the flag's own unit. A flag that the user gave is left as it is, and
    a run that has begun keeps the warm-up that it began with.
    """
    flag, saved = flags[name], SavedConfig(flags)
    if flag.present or not flags.do_train or flags.benchmark:
        return
    if saved.has_run:
        if (recorded := saved.recorded_flag(name)) not in (None, flag.default):
            flag.value = recorded
    elif (usual := getattr(flags, name)) >= length > 0:
        flag.value = type(usual)(length / 10)
        message = "The default --%s=%g would outlast the run, so it is %g, a tenth of the run."
        log.info(message, name, usual, flag.value)
