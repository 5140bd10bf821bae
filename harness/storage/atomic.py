"""Writes files and directories that appear whole or not at all, by one writer at a time."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import raising_os_errors
from harness.storage import lock

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path, whose file or directory replaces `path` if the block succeeds."""
    with replacing_all([path], durable=durable) as (scratch,):
        yield scratch


@contextlib.contextmanager
def replacing_all(
    paths: Sequence[Path], durable: bool = True, withdrawn: Path | None = None
) -> Iterator[list[Path]]:
    """`replacing` for files that belong together. After an error, all are as they were.

    They take their places in order. A kill may come between two, so `withdrawn`, one of them, is
    absent from before the first until its own turn.
    """
    scratches = list(map(scratch_of, paths))
    with lock.writing(paths[-1]):
        for path, scratch in zip(paths, scratches, strict=True):
            recover(path)
            _remove(scratch)
        try:
            with raising_os_errors():
                yield scratches
            for scratch in scratches if durable else ():
                for member in (*scratch.rglob("*"), scratch):
                    sync(member)
            _commit(paths, withdrawn)
        except OSError as error:
            meant = dict(zip(map(str, scratches), map(str, paths), strict=True))
            error.filename = meant.get(str(error.filename), error.filename or str(paths[0]))
            raise
        finally:
            for scratch in scratches:
                _remove(scratch)


def scratch_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def recover(path: Path) -> None:
    """Puts back what a writer had moved aside when it was killed."""
    if os.path.lexists(old := _old(path)) and not os.path.lexists(path):
        old.rename(path)


def _old(path: Path) -> Path:
    return path.with_name(f".{path.name}.displaced")


def _commit(paths: Sequence[Path], withdrawn: Path | None) -> None:
    with contextlib.ExitStack() as undo:
        for path in paths:
            _remove(_old(path))
        if withdrawn and withdrawn.exists():
            _move(withdrawn, _old(withdrawn), undo)
        for path in paths:
            scratch = scratch_of(path)
            if not os.path.lexists(path):
                _move(scratch, path, undo)
            elif path is paths[-1] and not scratch.is_dir():
                scratch.replace(path)
            elif _exchange(scratch, path):
                undo.callback(_exchange, scratch, path)
            else:  # NFS has no exchange. If a kill comes between these two, `recover` mends it.
                _move(path, _old(path), undo)
                _move(scratch, path, undo)
        undo.pop_all()
    for path in paths:
        _remove(_old(path))


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    source.rename(target)
    undo.callback(target.rename, source)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two names at one stroke, which a rename cannot do for a directory."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(
        swap and swap(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0
    )


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def link(source: Path, path: Path) -> None:
    """Gives a file a second name, or a copy where the file system has no links."""
    with replacing(path) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)


def sync(path: Path) -> None:
    """Forces a file, or the entries of a directory, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
