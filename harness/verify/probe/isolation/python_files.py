"""Redirects the file functions of Python and h5py."""

import builtins
import errno
import functools
import multiprocessing.spawn
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Any, Callable, Dict, Iterator, List, Optional

from .. import hooking
from .notices import IsolationError, note
from .redirecting import Hooks, moved, text
from .shadow import Shadow

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Libraries ask these about the machine while they are imported.
_HARMLESS_PROGRAMS = ("lscpu", "nvidia-smi", "uname")


def redirect(shadow: Shadow, temporary: str) -> None:
    """Sends Python's reads and writes to `shadow`, and unnamed temporary files to `temporary`."""
    # `gettempdir` keeps its answer, since a script may look for its model_dir there.
    tempfile.gettempdir()
    os.environ.update(TMPDIR=temporary, PYTHONDONTWRITEBYTECODE="1")
    sys.dont_write_bytecode = True
    calls = _Calls(shadow)
    read, write, entry, whole = shadow.read, shadow.write, shadow.entry, shadow.whole_entry
    table: Dict[str, List[Callable[[str], str]]] = {
        "access chdir getxattr listdir listxattr statvfs": [read],
        "lstat": [functools.partial(read, follow=False)],
        "chmod chown removexattr setxattr truncate utime": [write],
        "mkdir mkfifo mknod": [entry],
        "remove rmdir unlink": [whole],
        "rename replace": [whole, whole],
        "link": [write, entry],
    }
    with Hooks(spared=["posix", "_io"]) as hooks:
        for names, finders in table.items():
            for name in names.split():
                hooks.wrap(os, name, functools.partial(calls.with_paths, finders))
        for name in ("open", "stat", "scandir", "readlink", "symlink"):
            hooks.wrap(os, name, getattr(calls, name))
        hooks.wrap(os, "getcwd", lambda _: shadow.cwd())
        hooks.wrap(builtins, "open", calls.open_file)
        # AutoGraph imports its temporary files, and importing is not redirected.
        hooks.change(tempfile, "_sanitize_params", (2, "dir", lambda x: x or temporary))
    # Before Python 3.11, pathlib holds the functions of `os` in a class.
    accessor = getattr(pathlib, "_NormalAccessor", None)
    if accessor:
        held = " ".join([*table, "open stat scandir readlink"]).split()
        for name in set(held) & set(vars(accessor)):
            owner = builtins if name == "open" and sys.version_info >= (3, 10) else os
            setattr(accessor, name, staticmethod(getattr(owner, name)))
    hooking.after_import(
        "h5py", lambda: hooking.wrap(sys.modules["h5py"].File, "__init__", calls.open_hdf5)
    )


class _Calls:
    """The wrappers, each of which takes the original function first."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._opened: Dict[int, str] = {}

    def with_paths(self, finders: List[Any], original: Any, *arguments: Any, **named: Any) -> Any:
        values = list(arguments)
        sides = [("path", "dir_fd")]
        if len(finders) == 2:
            sides = [("src", "src_dir_fd"), ("dst", "dst_dir_fd")]
        for position, (find, (keyword, directory)) in enumerate(zip(finders, sides)):
            if position == len(values):
                values.append(named.pop(keyword, None) or ".")
            values[position] = moved(self._at(values[position], named.pop(directory, None)), find)
        return original(*values, **named)

    def open_file(self, original: Any, file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
        # An opener calls `os.open`, which is redirected itself.
        place = file if named.get("opener") else self._for_mode(file, mode)
        opened = original(place, mode, *rest, **named)
        if place is not file:
            buffer = getattr(opened, "buffer", opened)
            getattr(buffer, "raw", buffer).name = os.fspath(file)
        return opened

    def open_hdf5(
        self, original: Any, file: Any, name: Any, mode: Any = None, *rest: Any, **named: Any
    ) -> None:
        # With no mode, h5py 2 opens a file for writing.
        place = self._for_mode(name, {None: "a", "w-": "x"}.get(mode, mode))
        original(file, place, *([mode, *rest] if mode or rest else []), **named)

    def open(self, original: Any, path: Any, flags: int, mode: int = 0o777, **named: Any) -> int:
        path = self._at(path, named.get("dir_fd"))
        find: Any = functools.partial(self._shadow.read, follow=not flags & os.O_NOFOLLOW)
        if flags & _WRITING:
            find = functools.partial(self._shadow.write, keep=not flags & os.O_TRUNC)
        descriptor: int = original(moved(path, find), flags, mode)
        self._opened[descriptor] = os.path.abspath(os.fsdecode(path))
        return descriptor

    def stat(self, original: Any, path: Any, **named: Any) -> Any:
        find = functools.partial(self._shadow.read, follow=named.get("follow_symlinks", True))
        return self.with_paths([find], original, path, **named)

    def readlink(self, original: Any, path: Any, **named: Any) -> Any:
        find = functools.partial(self._shadow.read, follow=False)
        return moved(self.with_paths([find], original, path, **named), self._shadow.shown)

    def symlink(self, original: Any, src: Any, dst: Any, *_: Any, **named: Any) -> None:
        place = moved(self._at(dst, named.get("dir_fd")), self._shadow.entry)
        original(moved(src, self._shadow.link_target), place)

    def scandir(self, original: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        directory = self._at(".", path) if isinstance(path, int) else os.fspath(path)
        if moved(directory, self._shadow.read) is directory:
            return original(path)
        return _Entries([_Entry(directory, name) for name in os.listdir(directory)])

    def _for_mode(self, path: Any, mode: str) -> Any:
        if set(mode) & set("wax+"):
            return moved(path, lambda x: self._shadow.write(x, keep="w" not in mode))
        return moved(path, self._shadow.read)

    def _at(self, path: Any, directory: Optional[int]) -> Any:
        """Returns a path that is relative to an open directory as an absolute one."""
        if directory is None:
            return path
        if directory not in self._opened:
            raise IsolationError(
                f"cannot redirect {path}, since `os.open` did not open its dir_fd. Pass a path."
            )
        return os.path.join(self._opened[directory], os.fsdecode(path))


class _Entry:
    """An `os.DirEntry` that shows the file that a link stands for."""

    def __init__(self, directory: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(directory, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: List[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: object) -> None:
        self._entries = iter([])

    __exit__ = close


def refuse_programs() -> None:
    """Stops the script from starting programs, whose writes nothing would redirect or refuse."""

    def refuse(command: Any) -> Any:
        words = [command] if text(command) else list(command)
        if len(words) > 1 and os.path.basename(os.fsdecode(words[0])) in _HARMLESS_PROGRAMS:
            return command
        line = " ".join(map(os.fsdecode, words))
        if line in _HARMLESS_PROGRAMS:
            return command
        message = (
            f"the script may not start `{line}`, since nothing here could keep that program from "
            "changing your files. Run where `unshare -rm true` works, as in a container with "
            "--cap-add=SYS_ADMIN, or on Linux 5.19 or later with Landlock."
        )
        note("T" + message[1:])
        raise IsolationError(message)

    with Hooks() as hooks:
        hooks.change(subprocess.Popen, "__init__", (1, "args", refuse))
        for name in ("system", "execv", "execve", "posix_spawn", "posix_spawnp"):
            hooks.change(os, name, (0, "command path", refuse))
        # A forked process keeps the redirection, but a spawned one would not.
        hooks.change(multiprocessing.spawn, "get_preparation_data", (0, "name", refuse))


def rename_by_copying() -> None:
    """Lets `os.rename` move what overlayfs cannot: in a user namespace, an existing directory."""

    def rename(original: Any, src: Any, dst: Any, **named: Any) -> None:
        try:
            original(src, dst, **named)
        except OSError as error:
            if error.errno != errno.EXDEV or named:
                raise
            if os.path.isdir(src) and not os.path.islink(src):
                if os.path.isdir(dst):
                    os.rmdir(dst)
                shutil.copytree(src, dst, symlinks=True)
                shutil.rmtree(src)
            else:
                shutil.copy2(src, dst, follow_symlinks=False)
                os.unlink(src)

    for name in ("rename", "replace"):
        hooking.wrap(os, name, rename)
