"""Exports a checkpoint as a frozen inference GraphDef, checked before the file appears.

python -m harness.freeze --checkpoint runs/tiny --output_file model.pb
"""

from pathlib import Path

from harness.cli import program
from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError


def define_flags(flags: FlagSet) -> None:
    flags.text("checkpoint", None, "A checkpoint's prefix, or a directory for its newest good one.")
    flags.text("output_file", None, "The GraphDef to write.")


def main(flags: Flags) -> None:
    require(flags, "checkpoint", "output_file")
    output_file = Path(flags.output_file).expanduser()
    if output_file.is_dir() or "://" in flags.output_file:
        raise InputError(
            f"--output_file: {flags.output_file} is a directory or a URL. Name a file."
        )
    if output_file.suffix.startswith((".index", ".data-", ".meta", ".json")):
        raise InputError(f"--output_file: {output_file} is named like a checkpoint's. Use .pb.")
    from harness.export import freezing

    freezing.freeze(flags.checkpoint, output_file)


if __name__ == "__main__":
    program.run(main, define_flags)
