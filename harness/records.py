"""Counts and verifies TFRecord files, and shows their features and a sample.

python -m harness.records inspect FILES_OR_DIRECTORIES... [--samples=N]
"""

import sys

from harness.cli import program
from harness.cli.flagset import Flags, FlagSet
from harness.data.discovery import FilePatterns
from harness.data.inspection import Inspection
from harness.errors import HarnessError, InputError


def define_flags(flags: FlagSet) -> None:
    flags.integer("samples", 1, "Records to show.", low=0, high=1000)


def main(flags: Flags, operands: list[str]) -> None:
    if len(operands) < 2 or operands[0] != "inspect":
        raise InputError("usage: python -m harness.records inspect FILES_OR_DIRECTORIES...")
    paths = [path for name in operands[1:] for path in FilePatterns("inspect", name).expand()]
    inspection = Inspection(flags.samples)
    for path in paths:
        print(*inspection.add(path), sep="\n", flush=True)
    print(*inspection.summary(), sep="\n", flush=True)
    if inspection.damaged:
        raise HarnessError(
            f"{inspection.damaged} record(s) are damaged. Replace those files, or train with "
            "--max_corrupt_records."
        )


if __name__ == "__main__":
    own, others = program.split_arguments(sys.argv[1:], define_flags)
    program.run(lambda flags: main(flags, others), define_flags, own)
