"""Inspects TFRecord files, or makes them from folders of images, COCO or Pascal VOC.

python -m harness.records inspect FILES_OR_DIRECTORIES... [--samples=N]
python -m harness.records images FOLDER --output_dir=DIRECTORY [--split=validation]

python -m harness.records coco INSTANCES_JSON IMAGE_FOLDER --output_dir=DIRECTORY [--split=val]
python -m harness.records voc VOC_FOLDER --output_dir=DIRECTORY [--split=test]

FOLDER holds one subfolder per class, or train/ and val/ folders that do. VOC_FOLDER holds
Annotations/, JPEGImages/ and optionally ImageSets/Main/SPLIT.txt.
"""

import dataclasses
import logging
import re
from pathlib import Path

from harness import app
from harness.cli.flagset import Flags, FlagSet, fill, require
from harness.data import discovery
from harness.data.inspection import Inspection
from harness.errors import HarnessError, InputError
from harness.host import hardware
from harness.models.detection import coco_files, converting, voc_files
from harness.models.images import image_folders
from harness.storage import placeholders
from harness.storage.files import require_local_directory

log = logging.getLogger(__name__)


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.records`."""
    flags.group("inspect")
    flags.integer("samples", 1, "Number of example records to print.", low=0, high=1000)
    flags.group("images, coco and voc")
    flags.output("output_dir", None, "Directory for the shards and the list of classes.")
    flags.text("split", "train", "Prefix of the shards' names. 'images' takes train or validation.")
    flags.integer("num_shards", None, "Shards per split. Default: one per 128 MiB.", high=99999)
    flags.integer("num_workers", None, "Worker processes. Default: one per core.", high=1024)
    flags.switch("skip_broken", False, "Warn and skip broken images and invalid boxes.")
    flags.switch(
        "scale_each_image",
        False,
        "Allow 16-bit images to be scaled to 8 bits by different factors, each chosen from the "
        "image's brightest pixel.",
    )
    flags.switch("ignore_exif", False, "For coco and voc: do not rotate images by their EXIF tag.")
    flags.switch("include_masks", True, "For coco: store each object's mask.")
    flags.input_file("label_map_path", "For voc: the label map. Default: all annotated classes.")


def main(flags: Flags, operands: list[str]) -> None:
    """Inspects TFRecord files, or converts a dataset to TFRecords in --output_dir.

    `operands` are the command's positional arguments: a subcommand (inspect, images, coco or voc),
    and then its input paths.
    """
    match operands:
        case ["inspect", *names] if names:
            _inspect(flags, names)
        case ["images", folder]:
            _convert(flags, folder)
        case ["coco", instances, folder]:
            target = _target(flags)
            converting.write(coco_files.read(instances, folder, flags.include_masks), target)
        case ["voc", folder]:
            target = _target(flags)
            known = flags.label_map_path or converting.existing_label_map(target)
            converting.write(voc_files.read(folder, flags.split, known), target)
        case _:
            raise InputError(
                f"the arguments {' '.join(operands)!r} are not a valid command. The usage is "
                "'inspect FILES_OR_DIRECTORIES...', 'images FOLDER', 'coco INSTANCES_JSON "
                "IMAGE_FOLDER' or 'voc VOC_FOLDER', the last three with --output_dir=DIRECTORY."
            )


def _inspect(flags: Flags, names: list[str]) -> None:
    paths = [path for name in names for path in discovery.FilePatterns("inspect", name).expand()]
    sizes = {path: placeholders.size_of(path) for path in paths}
    if missing := discovery.missing_shards(sizes):
        log.warning("%s", discovery.describe_missing(missing))
    if mixed := discovery.describe_mixed_sets(paths):
        log.warning("%s", mixed)
    inspection = Inspection(flags.samples)
    for path in paths:
        print(*inspection.add(path), sep="\n", flush=True)
    print(*inspection.summary(), sep="\n", flush=True)
    if inspection.damaged:
        raise HarnessError(
            f"{inspection.damaged} record(s) are damaged. Replace the files that are named above, "
            "or pass --max_corrupt_records when training to skip those records."
        )


def _target(flags: Flags) -> image_folders.Target:
    require(flags, "output_dir")
    output_dir = Path(flags.output_dir).expanduser()
    require_local_directory(output_dir, "--output_dir")
    if not re.fullmatch(r"\w+", flags.split):
        raise InputError(f"--split={flags.split} is not valid. Use only letters, digits and _.")
    workers = flags.num_workers or hardware.usable_cores()
    return fill(image_folders.Target, flags, output_dir=output_dir, num_workers=workers)


def _convert(flags: Flags, folder: str) -> None:
    target = dataclasses.replace(_target(flags), split=flags.split.lower())
    if target.split not in ("train", "validation"):
        raise InputError(f"--split={flags.split} is not valid here. Use train or validation.")
    image_folders.convert(Path(folder).expanduser(), target)


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
