"""Reads a data set in Pascal VOC's layout: XML annotations and their images."""

import collections
import logging
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from harness.errors import InputError
from harness.models.detection.converting import Annotated, Annotation, Collection
from harness.models.detection.label_map import LabelMap
from harness.models.images import image_files
from harness.storage import files

log = logging.getLogger(__name__)

MAX_XML_BYTES = 1 << 24
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(folder: str, split: str, known: str | Path | None) -> Collection:
    """Returns the images, objects and classes of one split of a Pascal VOC folder.

    Args:
        folder: The folder that holds Annotations/ and JPEGImages/, or the files themselves.
        split: The name of the list of images in ImageSets/Main. Without that folder, all images are
            read.
        known: The path of a label map, or None to number the sorted class names from 1.
    """
    root = Path(folder).expanduser()
    annotations, pictures = (
        root / x if (root / x).is_dir() else root for x in ("Annotations", "JPEGImages")
    )
    paths = {x.stem: x for x in sorted(annotations.glob("[!.]*")) if x.suffix.lower() == ".xml"}
    if not paths:
        raise InputError(
            f"{annotations} holds no .xml file. Pass the Pascal VOC folder that has Annotations/."
        )
    wanted = _listed(root, split, paths)
    # Without a label map, read the annotations of all splits, so that each gets the same class ids.
    trees = {stem: _parse(paths[stem]) for stem in (wanted if known else paths)}
    if known:
        classes = LabelMap.read(known, "the label map")
    else:
        names = {
            _name(each, paths[stem])
            for stem, tree in trees.items()
            for each in tree.findall("object")
        }
        if not names:
            raise InputError(
                f"the XML files in {annotations} have no <object>. Check that they are Pascal VOC "
                "annotations."
            )
        spellings: dict[str, str] = {}
        for name in sorted(names):
            if (other := spellings.setdefault(name.casefold(), name)) != name:
                raise InputError(
                    f"{annotations} has the classes {other[:60]!r} and {name[:60]!r}, which differ "
                    "only in case. Spell them alike, or pass a --label_map_path that lists both "
                    "names, with the same id if they are one class."
                )
        classes = LabelMap.of(dict(enumerate(sorted(names), 1)))
    by_stem = collections.defaultdict(list)
    for path in image_files.images_under(pictures):
        by_stem[path.stem].append(path)
    images = []
    for stem in wanted:
        picture = _picture(trees[stem], paths[stem], by_stem[stem] or [pictures / f"{stem}.jpg"])
        images.append(_image(trees[stem], paths[stem], picture, classes))
    return Collection(images, classes)


def _picture(tree: ElementTree.Element, path: Path, namesakes: list[Path]) -> Path:
    """Returns the path of the image that a Pascal VOC XML file annotates.

    The XML's `<filename>` element is often out of date, so it is used only to choose among
    `namesakes`. Raises `InputError` if more than one of them remains.

    Args:
        tree: The parsed XML.
        path: The XML file, for the error message.
        namesakes: The image files with the same base name as the XML file. There is at least one.
    """
    stated = PureWindowsPath(tree.findtext("filename", "").strip()).name
    found = [each for each in namesakes if each.name == stated] or namesakes
    if len(found) > 1:
        raise InputError(
            f"the Pascal VOC annotation {path} may describe either of two images, {found[0]} or "
            f"{found[1]}. Remove the wrong image, or write the right image's file name in the "
            "annotation's XML element 'filename'."
        )
    return found[0]


def _listed(root: Path, split: str, paths: dict[str, Path]) -> list[str]:
    lists = root / "ImageSets/Main"
    if not lists.is_dir():
        log.info("There is no %s to list the splits, so all annotated images are converted.", lists)
        return list(paths)
    listing, stems = lists / f"{split}.txt", []
    for number, line in enumerate(files.read_lines(listing, "--split"), 1):
        if stem := line.strip():
            if stem not in paths:
                raise InputError(
                    f"{listing}, line {number}: the image {stem[:60]!r} has no .xml file. Add its "
                    "annotation file, or remove the line."
                )
            stems.append(stem)
    if not stems:
        raise InputError(f"--split: {listing} lists no images. Choose another --split.")
    return list(dict.fromkeys(stems))


def _parse(path: Path) -> ElementTree.Element:
    content = files.read_bytes(path, "the annotation", MAX_XML_BYTES)
    # Nested XML entities can expand until memory runs out.
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise InputError(
            f"{path} declares entities (<!ENTITY>), which are not supported. Replace each XML "
            "entity with its text."
        )
    try:
        tree = ElementTree.fromstring(
            content.lstrip() if content.lstrip()[:2] == b"<?" else content
        )
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path} is not valid XML ({error}). Correct or remove the file."
        ) from None
    for element in tree.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if tree.tag != "annotation":
        raise InputError(
            f"{path} has the root element <{tree.tag[:60]}>, not <annotation>, so it is not a "
            "Pascal VOC file. Move it out of the annotations folder."
        )
    return tree


def _name(element: ElementTree.Element, path: Path) -> str:
    if not (name := " ".join(element.findtext("name", "").split())):
        raise InputError(f"{path}: an <object> has no <name>. Add a <name> with its class.")
    return name


def _number(element: ElementTree.Element, tag: str, path: Path, default: str = "") -> float:
    text = element.findtext(tag, "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"{path}: <{tag}> is {text[:40] or 'missing'}. Set it to a number such as 12.5."
        ) from None


def _image(tree: ElementTree.Element, path: Path, picture: Path, classes: LabelMap) -> Annotated:
    objects = []
    for number, element in enumerate(tree.findall("object")):
        if (name := _name(element, path)) not in classes.ids:
            raise InputError(
                f"{path}: the class {name[:60]!r} is not in the label map. Correct its spelling, "
                "or add it to --label_map_path (by default, label_map.pbtxt in --output_dir)."
            )
        left, top, right, bottom = (_number(element, f"bndbox/{tag}", path) for tag in _CORNERS)
        box = (left, top, right - left, bottom - top)
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        objects.append(
            Annotation(f"{path}: object {number}", box, classes.ids[name], False, is_difficult)
        )
    width, height = (_number(tree, f"size/{tag}", path, "0") for tag in ("width", "height"))
    # Some tools write a size of 0.
    size = (int(width), int(height)) if 0 < width < 1e9 and 0 < height < 1e9 else None
    return Annotated(picture, path.stem, size, objects)
