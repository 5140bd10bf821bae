"""Writes files and directories atomically, so that readers never see a partly written one."""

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
    """Yields a temporary path to write a file or directory to, which then replaces `path`.

    If the block raises, `path` is left unchanged. With `durable`, the new content is synced to the
    disk first.
    """
    with replacing_all([path], durable=durable) as (scratch,):
        yield scratch


@contextlib.contextmanager
def replacing_all(
    paths: Sequence[Path], durable: bool = True, withdrawn: Path | None = None
) -> Iterator[list[Path]]:
    """Yields a temporary path for each of `paths`, and moves them all into place afterwards.

    If the block or a move raises, all of `paths` are left unchanged.

    Args:
        paths: The files or directories to replace. They are moved into place in this order.
        durable: Whether to sync the new content to the disk first.
        withdrawn: One of `paths`, which is removed before the first move and stays absent until its
            own turn. If the process is killed between two moves, its absence shows that the set is
            incomplete.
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
    """Returns the hidden temporary path to which a new version of `path` is written."""
    return path.with_name(f".{path.name}.partial")


def recover(path: Path) -> None:
    """Moves the old version of `path` back, if a writer was killed in the middle of replacing it.

    A writer may first rename the old version to the hidden .NAME.displaced. Nothing happens if
    `path` exists or there is no such file.
    """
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
            else:  # NFS cannot swap. After a kill between these moves, `recover` restores it.
                _move(path, _old(path), undo)
                _move(scratch, path, undo)
        undo.pop_all()
    for path in paths:
        _remove(_old(path))


def _move(source: Path, target: Path, undo: contextlib.ExitStack) -> None:
    source.rename(target)
    undo.callback(target.rename, source)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two paths atomically, and returns whether the file system was able to.

    A plain rename cannot replace a directory that has files in it.
    """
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
    """Writes `text` to `path` atomically, in UTF-8."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def link(source: Path, path: Path) -> None:
    """Atomically makes `path` a hard link to `source`, or a copy of it if linking fails."""
    with replacing(path) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            shutil.copyfile(source, scratch)


def sync(path: Path) -> None:
    """Flushes a file, or the list of a directory's entries, to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
