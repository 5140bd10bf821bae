"""Lets a job write to an s3:// or gs:// URL, through a local directory that is uploaded."""

import contextlib
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from harness.errors import HarnessError
from harness.storage import files, inputs, lock, remote, url_map
from harness.storage.run_files import DISAGREED_NAME, is_diverged, prefix_of, step_of

log = logging.getLogger(__name__)

# Two are downloaded, because the job needs the one before if the newest is damaged.
_CHECKPOINTS_FETCHED = 2
_NEVER_SENT = ("features", "wandb")
_NEVER_FETCHED = ("damaged", "diverged", DISAGREED_NAME, *_NEVER_SENT)
# Readers take these files to mean that a checkpoint or SavedModel is complete, so they are uploaded
# last, in this order.
_MARKS = (".index", "saved_model.pb", "checkpoint")
# A log may grow during its upload, so a file up to this size is read into memory first.
_SNAPSHOT_BYTES = 32 << 20

_OPEN: list["UploadDir"] = []
_SENDING = threading.Lock()


def send() -> None:
    """Uploads the changes in each local directory that stands for an s3:// or gs:// output URL.

    It waits until that is done. It does nothing if there is no such output, or on ranks other than
    0.
    """
    with _SENDING:
        for upload in _OPEN:
            upload.send()


class UploadDirs(contextlib.ExitStack):
    """A context manager that gives a program local paths in place of its s3:// and gs:// outputs.

    Call `local` for each output URL. On exit, even after an error, whatever has not been uploaded
    yet is uploaded, and the local directories are deleted. `rank` is this process's rank, and only
    rank 0 uploads.
    """

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._opened: list[UploadDir] = []

    def local(self, url: str, flag: str, is_directory: bool) -> str:
        """Returns the local path to write to in place of `url`, after downloading what is there.

        Args:
            url: The s3:// or gs:// URL of an output.
            flag: The flag that gave the URL, for error messages.
            is_directory: Whether the URL names a directory, as opposed to a file.
        """
        url = remote.complete(url, flag, needs_key=not is_directory)
        for upload in self._opened:
            if upload.is_whole and f"{url}/".startswith(f"{upload.url}/"):
                return f"{upload.directory}{url.removeprefix(upload.url)}"
        root, _, name = (url, "", "") if is_directory else url.rpartition("/")
        self._opened.append(self.enter_context(_opened(root, name, flag, self._rank)))
        return str(self._opened[-1].directory / name)


@contextlib.contextmanager
def _opened(url: str, name: str, flag: str, rank: int) -> Iterator["UploadDir"]:
    home = files.cache_directory() / "outputs" / files.short_hash(ascii([url, name, rank]).encode())
    url_map.register(home / "files", url)
    url_map.register(home, url)
    with lock.exclusive(home, flag):
        # Start from the store's content, since the job may have run on another host since this
        # directory was last used.
        upload = UploadDir(url, home / "files", name)
        if rank == 0:
            _keep_unsent(upload)
        shutil.rmtree(upload.directory, ignore_errors=True)
        upload.directory.mkdir()
        upload.fetch(with_weights=rank == 0)
        if rank == 0:
            _OPEN.append(upload)
        try:
            yield upload
        except BaseException:
            with contextlib.suppress(HarnessError):  # The first failure is the one to report.
                _finish(upload)
            raise
        _finish(upload)


def _keep_unsent(upload: "UploadDir") -> None:
    """Rescues the files that an earlier run left in `upload`'s local directory and never uploaded.

    That directory is about to be emptied, so they are moved to a new folder under `unsent` in the
    cache, and a warning says where.
    """
    if not (places := upload.unsent()):
        return
    files.make_directory(shelf := files.cache_directory() / "unsent", "the cache")
    kept = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=shelf))
    for place in places:
        (kept / place).parent.mkdir(parents=True, exist_ok=True)
        (upload.directory / place).rename(kept / place)
    log.warning(
        "an earlier attempt left %d file(s) that were never uploaded to %s, such as %s. They "
        "have been moved to %s. Upload them yourself if you need them, or delete them.",
        *(len(places), upload.url, places[-1], kept),
    )


def _finish(upload: "UploadDir") -> None:
    """Uploads an output directory's remaining changes on rank 0, and deletes the local directory.

    If the upload fails, it raises and the directory is kept, since it may hold the only copy of
    some work. Other ranks only delete their directories.
    """
    with _SENDING:
        if upload in _OPEN:
            _OPEN.remove(upload)
            upload.send()
    shutil.rmtree(upload.directory, ignore_errors=True)


class UploadDir:
    """A local directory that mirrors an output URL, and whose changes `send` uploads.

    Creating it lists the objects under the URL. If `name` is not empty, it mirrors only the objects
    whose names start with `name`.
    """

    def __init__(self, url: str, directory: Path, name: str) -> None:
        self.url, self.directory, self.is_whole = url, directory, not name
        self._store = remote.store_of(url)
        self._found = {
            inputs.place_of(url, x): x
            for x in self._store.under(url, None if self.is_whole else 1)
            if x.url.startswith(f"{url}/{name}")
        }
        # Every file in the store, and the size and modification time that each local file had when
        # it last matched the store.
        self._stored = set(self._found)
        self._equal: dict[PurePosixPath, tuple[int, int]] = {}
        self._has_failed = False

    def unsent(self) -> list[PurePosixPath]:
        """Returns the relative paths of the local files that have never been uploaded to the URL.

        TensorBoard event files are left out. If the store lacks a checkpoint's .index file, all of
        that checkpoint's files are returned.
        """
        return [
            place
            for place in self._present()
            if (_index_of(place) if _is_numbered(place) else place) not in self._stored
            and not _is_events(place)
        ]

    def fetch(self, with_weights: bool) -> None:
        """Downloads what a job needs to resume, from the output URL into the local directory.

        With `with_weights`, which rank 0 sets, that includes the newest checkpoints and the logs.
        Without it, only JSON files and assets are downloaded.
        """
        objects = self._found
        whole = sorted(
            (x for x in objects if x.suffix == ".index" and _is_numbered(x)),
            key=lambda x: step_of(x.name) or 0,
        )
        recent = [x for x in whole if x.parent.parts] + [x for x in whole if not x.parent.parts][
            -_CHECKPOINTS_FETCHED:
        ]

        def is_wanted(place: PurePosixPath) -> bool:
            if (self.is_whole and place.parts[0] in _NEVER_FETCHED) or _is_events(place):
                return False
            if not _is_numbered(place):
                return with_weights or place.suffix == ".json" or place.parts[0] == "assets"
            # For an older checkpoint, the .json file is enough to count it and later remove it.
            return _index_of(place) in (
                whole if place.suffix == ".json" else recent if with_weights else ()
            )

        wanted = list(filter(is_wanted, objects))
        inputs.download([(objects[place], self.directory / place) for place in wanted])
        own = (x for x in reversed(whole) if with_weights and not x.parent.parts)
        # A run that has diverged may have to go back further than the newest.
        if sound := next(
            (x for x in own if not is_diverged(self.directory / x.with_suffix(".json"))), None
        ):
            older = [
                x for x in objects if _is_numbered(x) and _index_of(x) == sound and x not in wanted
            ]
            inputs.download([(objects[place], self.directory / place) for place in older])
            wanted += older
        self._equal = {place: _stamp(self.directory / place) for place in wanted}

    def send(self) -> None:
        """Uploads new and changed files, and deletes the objects whose local files were removed."""
        if self._has_failed:  # An earlier upload used up its retries, so fail at once.
            raise HarnessError(
                f"an earlier upload to {self.url} failed. Check the network and your credentials, "
                "and run the command again."
            )
        present = self._present()
        changed = [place for place, stamp in present.items() if self._equal.get(place) != stamp]
        self._has_failed = True
        # Delete the .index of a checkpoint that is being replaced, so that it does not look
        # complete during the upload.
        self._delete({_index_of(place) for place in changed if ".data-" in place.name})
        for place in sorted(
            changed, key=lambda x: [x.name.endswith(mark) for mark in reversed(_MARKS)]
        ):
            path = self.directory / place
            with contextlib.suppress(FileNotFoundError):
                source = path.read_bytes() if present[place][0] <= _SNAPSHOT_BYTES else path
                self._store.upload(source, f"{self.url}/{place}")
                self._equal[place] = present[place]
                self._stored.add(place)
        self._delete(self._outdated(set(present)))
        self._has_failed = False

    def _present(self) -> dict[PurePosixPath, tuple[int, int]]:
        found = {}
        for path in files.visible_files(self.directory):
            place = PurePosixPath(path.relative_to(self.directory))
            if not (self.is_whole and place.parts[0] in _NEVER_SENT):
                with contextlib.suppress(FileNotFoundError):
                    found[place] = _stamp(path)
        return found

    def _outdated(self, present: set[PurePosixPath]) -> set[PurePosixPath]:
        """Returns the relative paths of the objects to delete from the store after an upload.

        They are the files that this job has removed locally, and the incomplete checkpoints that
        earlier jobs left at steps that this job has passed. `present` holds the relative paths of
        the files that are in the local directory now.
        """
        gone = {place for place in self._equal if not (self.directory / place).exists()}
        ended = {_index_of(place) for place in gone if _is_numbered(place)}
        # Subdirectories may belong to other jobs that are in the middle of an upload.
        own = (x for x in present if x.suffix == ".index" and not x.parent.parts)
        reached = max((step_of(x.name) or 0 for x in own), default=-1)
        for place in filter(_is_numbered, self._stored - present):
            is_torn = _index_of(place) not in self._stored and (step_of(place.name) or 0) < reached
            if (is_torn and not place.parent.parts) or _index_of(place) in ended:
                gone.add(place)
        return gone

    def _delete(self, places: set[PurePosixPath]) -> None:
        for place in sorted(places & self._stored, key=lambda x: x.suffix != ".index"):
            self._store.delete(f"{self.url}/{place}")
            self._stored.discard(place)
            self._equal.pop(place, None)


def _is_numbered(place: PurePosixPath) -> bool:
    return step_of(place.name) is not None


def _is_events(place: PurePosixPath) -> bool:
    return place.name.startswith("events.out.")


def _index_of(place: PurePosixPath) -> PurePosixPath:
    return PurePosixPath(f"{prefix_of(Path(str(place).removesuffix('.json')))}.index")


def _stamp(path: Path) -> tuple[int, int]:
    facts = path.stat()
    return facts.st_size, facts.st_mtime_ns
