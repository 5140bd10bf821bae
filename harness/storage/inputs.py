"""Mirrors an input's s3:// or gs:// URL in a local directory, so that other code can use paths.

Configs, texts, arrays and checkpoints are downloaded. Record files are too large for that, so each
gets a placeholder, through which the `placeholders` module streams the object.
"""

import fnmatch
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from harness.errors import InputError
from harness.storage import atomic, files, lock, placeholders, remote, url_map
from harness.storage.remote import Object
from harness.storage.run_files import COMPANIONS, MANIFEST_NAME, prefix_of, step_of

log = logging.getLogger(__name__)

_WHOLE = re.compile(
    r"(^|/)checkpoint$|ubyte(\.gz)?$|\.(index|meta|data-\d+-of-\d+|ckpt|safetensors|pb|onnx|tflite"
    r"|json|jsonl|ndjson|txt|tsv|csv|xml|flags|config|pbtxt|model|npy|npz"
    r"|jpe?g|jpe|jfif|png|bmp|gif|webp|tiff?|avif)$",
    re.IGNORECASE,
)
# An object that the URL names exactly is downloaded up to this size, whatever its extension.
_SMALL_BYTES = 64 << 20
_COMPANIONS = (*COMPANIONS, MANIFEST_NAME, "label_map.pbtxt")
_DOWNLOADS_AT_ONCE = 8
# Increase this when the layout of a cached directory changes.
_LAYOUT = 2


def local(name: str, what: str) -> str:
    """Returns a local path for the input `name`, mirroring it in the cache if it is a URL.

    Configs, texts, arrays, images and checkpoints are downloaded. Other objects, such as record
    files, get placeholders, which must be opened through the `placeholders` module to stream them.

    Args:
        name: A local path, which is returned unchanged, or the s3:// or gs:// URL of an object, a
            directory, a glob pattern or a checkpoint prefix.
        what: The flag that gave the name, for error messages.
    """
    if not remote.is_url(name):
        return name
    url = remote.complete(name, what)
    root, objects = _listed(url)
    if not objects:
        raise InputError(
            f"{what}: there is nothing at {name}. Check the bucket and object names in the URL."
        )
    cache = files.cache_directory() / "inputs"
    # The directory's name is a hash of its objects, so no job changes files that another is
    # reading.
    directory = cache / files.short_hash(ascii([_LAYOUT, url, objects]).encode()) / _leaf(root)
    places = {each: place_of(root, each) for each in objects}
    whole = [
        x for x in objects if _WHOLE.search(x.url) or (x.url == url and x.size <= _SMALL_BYTES)
    ]
    with lock.in_turn(cache, what):
        if not directory.exists():
            directory.parent.mkdir(exist_ok=True)
            with atomic.replacing(directory, durable=False) as scratch:
                _fill(scratch, places, whole)
    for each in places.keys() - set(whole):
        placeholders.register(directory / places[each], each)
    url_map.register(directory, root)
    return f"{directory}{url.removeprefix(root)}"


def _listed(url: str) -> tuple[str, list[Object]]:
    """Returns the URL of the directory to mirror locally for an input, and the objects to mirror.

    If `url` is a directory, those are all its objects except older checkpoints. If it is an object,
    a glob pattern or a checkpoint prefix, they are the matches, and the configs, vocabularies and
    assets beside them. The list is empty if nothing matches.
    """
    store, fixed = remote.store_of(url), re.split(r"[*?\[]", url)[0]
    if fixed == url and (below := [x for x in store.under(url) if x.url != url]):
        return url, _newest_checkpoint_only(below)
    root = fixed.rpartition("/")[0]
    if root.endswith(":/"):
        return url, []
    pattern = PurePosixPath(url.removeprefix(f"{root}/"))
    # Only an object that is needed has to have a valid file name, which `local` checks.
    listed = store.under(root, len(pattern.parts))
    siblings = {x: PurePosixPath(x.url.removeprefix(f"{root}/")) for x in listed}
    stem = str(prefix_of(Path(pattern)))
    wanted = [
        each
        for each, place in siblings.items()
        if place.match(str(pattern)) or (fixed == url and str(place).startswith(f"{stem}."))
    ]
    if not wanted:
        return root, []
    beside = [
        x
        for x, place in siblings.items()
        if any(fnmatch.fnmatch(str(place), y) for y in _COMPANIONS)
    ]
    return root, sorted({*wanted, *beside, *store.under(f"{root}/assets")})


def _newest_checkpoint_only(objects: Sequence[Object]) -> list[Object]:
    """Returns the objects without the files of all but each directory's newest checkpoint.

    The .index file is uploaded last, so only a checkpoint that has one counts as complete.
    """
    steps = {x: (x.url.rpartition("/")[0], step_of(_leaf(x.url))) for x in objects}
    newest: dict[str, int] = {}
    for each, (folder, step) in steps.items():
        if step is not None and each.url.endswith(".index"):
            newest[folder] = max(step, newest.get(folder, 0))
    return [each for each, (folder, step) in steps.items() if step in (None, newest.get(folder))]


def _fill(directory: Path, places: dict[Object, PurePosixPath], whole: Sequence[Object]) -> None:
    for each in places.keys() - set(whole):
        path = directory / places[each]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(each.url)
    download([(each, directory / places[each]) for each in whole])


def download(pairs: Sequence[tuple[Object, Path]]) -> None:
    """Downloads each object to the local path that it is paired with, several at a time."""
    if (size := sum(each.size for each, _ in pairs)) > _SMALL_BYTES:
        log.info(
            "Downloading %d file(s) of %.0f MB, such as %s.",
            len(pairs),
            size / 1e6,
            pairs[0][0].url,
        )
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(
            pool.map(
                lambda pair: remote.store_of(pair[0].url).download(pair[0].url, pair[1]), pairs
            )
        )


def place_of(root: str, each: Object) -> PurePosixPath:
    """Returns the path of the S3 or GCS object `each`, relative to the directory URL `root`.

    It raises `InputError` if a part of that path is empty, "." or "..", since the object could then
    not be mirrored safely as a local file.
    """
    parts = each.url.removeprefix(f"{root}/").split("/")
    if {"", ".", ".."}.intersection(parts):
        raise InputError(
            f"{each.url} cannot be used as a local file, because its name has an empty, '.' or "
            "'..' part. Rename or remove that object."
        )
    return PurePosixPath(*parts)


def _leaf(url: str) -> str:
    return url.rpartition("/")[2].strip(".") or "root"
