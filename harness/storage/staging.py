"""Replaces the URLs among a program's flags with local paths, for as long as it runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from absl import flags as absl_flags

from harness.benchmarking import trial
from harness.cli.arguments import OutputParser
from harness.cli.flagset import Flags
from harness.cluster import launchers
from harness.storage import inputs, outputs, remote


@contextlib.contextmanager
def staged(flags: Flags) -> Iterator[None]:
    texts: list[Any] = [
        flags[name]
        for name in flags
        if flags[name].name == name
        and isinstance(flags[name].value, str)
        # A flag of the user's own module is opened by that, which knows nothing of placeholders.
        and not (name in absl_flags.FLAGS and absl_flags.FLAGS[name] is flags[name])
    ]
    remotes = [flag for flag in texts if any(map(remote.is_url, _entries(flag.value)))]
    # Directories go first, because another output may lie inside one.
    remotes.sort(
        key=lambda flag: (not getattr(flag.parser, "is_directory", False), len(flag.value))
    )
    with outputs.Outboxes(launchers.detect().rank) as outboxes:
        for flag in remotes:
            what, parser = f"--{flag.name}", flag.parser
            if isinstance(parser, OutputParser):
                if trial.is_running():  # It writes nothing there.
                    continue
                names = [
                    outboxes.local(x, what, parser.is_directory) if remote.is_url(x) else x
                    for x in _entries(flag.value)
                ]
            elif flag.name == "init_checkpoint":  # It is fetched only if, and where, it is needed.
                continue
            else:
                names = [inputs.local(name, what) for name in _entries(flag.value)]
            flag.value = ",".join(names)
        yield


def _entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",")]
