"""Inspects TFRecord files, or makes them from folders of images.

python -m harness.records inspect FILES_OR_DIRECTORIES... [--samples=N]
python -m harness.records images FOLDER --output_dir=DIRECTORY [--split=validation]

FOLDER holds one folder a class, or train/ and val/ that do.
"""

import sys
from pathlib import Path

from harness.cli import program
from harness.cli.flagset import Flags, FlagSet, require
from harness.data import image_folders
from harness.data.discovery import FilePatterns
from harness.data.inspection import Inspection
from harness.errors import HarnessError, InputError
from harness.files import require_local_directory
from harness.training import host


def define_flags(flags: FlagSet) -> None:
    flags.group("inspect")
    flags.integer("samples", 1, "Records to show.", low=0, high=1000)
    flags.group("images")
    flags.text("output_dir", None, "Directory for the shards and labels.txt.")
    flags.choice("split", "train", ("train", "validation"), "What FOLDER's classes are for.")
    flags.integer("num_shards", None, "Files a split. Default: one for each 128 MiB.", high=99999)
    flags.integer("num_workers", None, "Processes. Default: one a core.", high=1024)
    flags.switch("skip_broken", False, "Name and leave out images that cannot be decoded.")


def main(flags: Flags, operands: list[str]) -> None:
    match operands:
        case ["inspect", *names] if names:
            _inspect(flags, names)
        case ["images", folder]:
            _convert(flags, folder)
        case _:
            raise InputError(
                f"cannot make sense of {' '.join(operands)!r}. The usage is 'inspect "
                "FILES_OR_DIRECTORIES...' or 'images FOLDER --output_dir=DIRECTORY'."
            )


def _inspect(flags: Flags, names: list[str]) -> None:
    paths = [path for name in names for path in FilePatterns("inspect", name).expand()]
    inspection = Inspection(flags.samples)
    for path in paths:
        print(*inspection.add(path), sep="\n", flush=True)
    print(*inspection.summary(), sep="\n", flush=True)
    if inspection.damaged:
        raise HarnessError(
            f"{inspection.damaged} record(s) are damaged. Replace those files, or train with "
            "--max_corrupt_records."
        )


def _convert(flags: Flags, folder: str) -> None:
    require(flags, "output_dir")
    source, output_dir = Path(folder).expanduser(), Path(flags.output_dir).expanduser()
    require_local_directory(output_dir, "--output_dir")
    workers = flags.num_workers or host.usable_cores()
    settings = (flags.split, flags.num_shards, workers, flags.skip_broken)
    image_folders.convert(image_folders.Conversion(source, output_dir, *settings))


if __name__ == "__main__":
    own, others = program.split_arguments(sys.argv[1:], define_flags)
    program.run(lambda flags: main(flags, others), define_flags, own)
