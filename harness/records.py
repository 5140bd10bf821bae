"""Inspects TFRecord files, or makes them from folders of images, COCO or Pascal VOC.

python -m harness.records inspect FILES_OR_DIRECTORIES... [--samples=N]
python -m harness.records images FOLDER --output_dir=DIRECTORY [--split=validation]

python -m harness.records coco INSTANCES_JSON IMAGE_FOLDER --output_dir=DIRECTORY [--split=val]
python -m harness.records voc VOC_FOLDER --output_dir=DIRECTORY [--split=test]

FOLDER holds one folder a class, or train/ and val/ that do. VOC_FOLDER holds Annotations/,
JPEGImages/ and perhaps ImageSets/Main/SPLIT.txt.
"""

import logging
import re
from pathlib import Path

from harness import app
from harness.cli.flagset import Flags, FlagSet, require
from harness.data import discovery
from harness.data.discovery import FilePatterns
from harness.data.inspection import Inspection
from harness.errors import HarnessError, InputError
from harness.host import hardware
from harness.models.detection import coco_files, converting, voc_files
from harness.models.images import image_folders
from harness.storage import placeholders
from harness.storage.files import require_local_directory

log = logging.getLogger(__name__)


def define_flags(flags: FlagSet) -> None:
    flags.group("inspect")
    flags.integer("samples", 1, "Records to show.", low=0, high=1000)
    flags.group("images, coco and voc")
    flags.output("output_dir", None, "Directory for the shards and the list of classes.")
    flags.text("split", "train", "The start of the shards' names. For images: train or validation.")
    flags.integer("num_shards", None, "Files a split. Default: one for each 128 MiB.", high=99999)
    flags.integer("num_workers", None, "Processes. Default: one a core.", high=1024)
    flags.switch("skip_broken", False, "Name and leave out broken images and impossible boxes.")
    flags.switch(
        "scale_each_image",
        False,
        "Scale each 16-bit image by its own brightest pixel, though they differ.",
    )
    flags.switch("ignore_exif", False, "For coco and voc: the boxes were drawn on unturned photos.")
    flags.switch("include_masks", True, "For coco: store each object's mask.")
    flags.input_file("label_map_path", "For voc: the classes. Default: those of all annotations.")


def main(flags: Flags, operands: list[str]) -> None:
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
            known = flags.label_map_path or target.existing_label_map
            converting.write(voc_files.read(folder, flags.split, known), target)
        case _:
            raise InputError(
                f"cannot make sense of {' '.join(operands)!r}. The usage is 'inspect "
                "FILES_OR_DIRECTORIES...', 'images FOLDER', 'coco INSTANCES_JSON IMAGE_FOLDER' or "
                "'voc VOC_FOLDER', the last three with --output_dir=DIRECTORY."
            )


def _inspect(flags: Flags, names: list[str]) -> None:
    paths = [path for name in names for path in FilePatterns("inspect", name).expand()]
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
            f"{inspection.damaged} record(s) are damaged. Replace those files, or train with "
            "--max_corrupt_records."
        )


def _target(flags: Flags) -> converting.Target:
    require(flags, "output_dir")
    output_dir = Path(flags.output_dir).expanduser()
    require_local_directory(output_dir, "--output_dir")
    if not re.fullmatch(r"\w+", flags.split):
        raise InputError(f"--split={flags.split} is not valid. Give letters, digits and _.")
    workers = flags.num_workers or hardware.usable_cores()
    return converting.Target(
        output_dir,
        flags.split,
        flags.num_shards,
        workers,
        flags.skip_broken,
        flags.ignore_exif,
        flags.scale_each_image,
    )


def _convert(flags: Flags, folder: str) -> None:
    settings = {**vars(_target(flags)), "split": flags.split.lower()}
    del settings["ignore_exif"]
    if settings["split"] not in ("train", "validation"):
        raise InputError(f"--split={flags.split} is not valid. Give one of train, validation.")
    image_folders.convert(image_folders.Conversion(Path(folder).expanduser(), **settings))


if __name__ == "__main__":
    app.run_with_operands(main, define_flags)
