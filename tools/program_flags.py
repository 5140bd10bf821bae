"""Every program's flags, as its --help would list them."""

import importlib

from harness.cli.flagset import FlagSet
from harness.registry import PROGRAMS


def flag_sets() -> dict[str, FlagSet]:
    return {program: _flags_of(f"harness.{program}") for program in PROGRAMS}


def _flags_of(name: str) -> FlagSet:
    module, flag_set = importlib.import_module(name), FlagSet()
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{name}.__main__")
    if hasattr(owner := getattr(module, "MODEL", module), "define_flags"):
        owner.define_flags(flag_set)
    flag_set.values.mark_as_parsed()
    if flag_set.define_rest:
        flag_set.define_rest(flag_set)
    return flag_set
