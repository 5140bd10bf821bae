"""Writes synthetic detection records, on which `harness.benchmark` trains the detectors."""

from pathlib import Path

import numpy as np
from PIL import Image

from harness.cli.flagset import Flags
from harness.data.formats import example, tfrecord
from harness.models.detection import records
from harness.models.images import image_files

# Typical values for a COCO image.
_WIDTH, _HEIGHT, _OBJECTS = 640, 480, 7
_DISTINCT_PICTURES, _COPIES = 4, 128


def for_ssd(flags: Flags, directory: Path) -> None:
    """Writes synthetic records into `directory`, and sets SSD's flags to train on them."""
    _write(flags, "train_input_path", directory, with_masks=False)
    if not flags.init_checkpoint:  # The pipeline may name a checkpoint that is not here.
        flags["hparams_overrides"].parse("load_pretrained=false")


def for_mask_rcnn(flags: Flags, directory: Path) -> None:
    """Writes synthetic records into `directory`, and sets Mask R-CNN's flags to train on them."""
    _write(flags, "training_file_pattern", directory, with_masks=True)


def _write(flags: Flags, records_flag: str, directory: Path, with_masks: bool) -> None:
    rng = np.random.default_rng(0)
    distinct = b"".join(_record(rng, with_masks) for _ in range(_DISTINCT_PICTURES))
    (path := directory / "pictures").write_bytes(distinct * _COPIES)
    flags[records_flag].parse(str(path))
    (path := directory / "label_map.pbtxt").write_text('item { id: 1 name: "object" }')
    flags["label_map_path"].parse(str(path))


def _record(rng: np.random.Generator, with_masks: bool) -> bytes:
    coarse = Image.fromarray(rng.integers(0, 256, (_HEIGHT // 8, _WIDTH // 8, 3), np.uint8))
    corners = rng.uniform(0, 0.5, (_OBJECTS, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.1, 0.5, (_OBJECTS, 2))])
    masks = []
    for top, left, bottom, right in (boxes * (_HEIGHT, _WIDTH, _HEIGHT, _WIDTH)).astype(int):
        mask = np.zeros((_HEIGHT, _WIDTH), np.uint8)
        mask[top:bottom, left:right] = 1
        masks += [image_files.encode(Image.fromarray(mask), "PNG")] if with_masks else []
    strings = {records.IMAGE: [image_files.encode(coarse.resize((_WIDTH, _HEIGHT)), "JPEG")]}
    edges = dict(zip(records.EDGES, boxes.T.tolist(), strict=True))
    labels = {records.LABEL: [1] * _OBJECTS}
    return tfrecord.frame(example.encode(labels, edges, {**strings, records.MASK: masks}))
