"""Folders of annotated images, in COCO's layout and in Pascal VOC's."""

import numpy as np
from pycocotools import mask as coco_masks

from tests.support.detection_jobs import picture, png


def coco_folder(folder):
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 0, "name": "red"}, {"id": 5, "name": "blue"}],
    }
    for number in (0, 1, 4):
        pixels, found = picture(number)
        (folder / f"{number}.png").write_bytes(png(pixels))
        height, width = pixels.shape[:2]
        content["images"].append(
            {"id": number, "file_name": f"{number}.png", "height": height, "width": width}
        )
        for name, top, left, bottom, right in found:
            outline = [[left, top, right, top, right, bottom, left, bottom]]
            if number:
                runs = coco_masks.frPyObjects(outline, height, width)[0]
                outline = {**runs, "counts": runs["counts"].decode()}
            box = [left, top, right - left, bottom - top]
            content["annotations"].append(
                {
                    "image_id": number,
                    "category_id": 5 * (name == "blue"),
                    "bbox": box,
                    "segmentation": outline,
                    "iscrowd": number,
                }
            )
    return content


def voc_folder(root):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for stem, name, right in (("a b", "wolf", 30.5), ("c", " cat ", 10)):
        (root / f"JPEGImages/{stem}.PNG").write_bytes(png(np.zeros((40, 50, 3), np.uint8)))
        box = f"<bndbox><xmin>10</xmin><ymin>4</ymin><xmax>{right}</xmax><ymax>20</ymax></bndbox>"
        part = f"<part><name>paw</name>{box}</part>"
        animal = f"<object>{part}<name>{name}</name>{box}</object>"
        text = f"<annotation><size><width>0</width></size>{animal}</annotation>"
        (root / f"Annotations/{stem}.xml").write_text(text, encoding="utf-8-sig")
    (root / "ImageSets/Main/train.txt").write_bytes(b"\xef\xbb\xbfa b\r\n\r\n")
    (root / "ImageSets/Main/test.txt").write_text("c")
