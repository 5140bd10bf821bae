"""Gives a process a root directory of its own, in which overlayfs covers every writable mount."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import shutil
import stat
import sys
from typing import Dict, Iterator, List, Optional, Sequence

from .notices import note

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
# A user namespace may not drop a mount's nosuid, nodev or noexec.
_LOCKED_FLAGS = 2 | 4 | 8
# Some builds of Python lack `os.O_PATH`.
_O_PATH = 0o10000000
_KERNEL_DIRECTORIES = ("/dev", "/proc", "/sys")
_REPORT = "overlay.json"
_MOST_BYTES_TO_COPY = 1 << 20
_MOST_DIRECTORIES_TO_OWN = 200


def enter_if_possible(scratch: str, shared: str, command: Sequence[str]) -> None:
    """Moves this process, which must have one thread, under the overlay, or else does nothing."""
    if sys.platform != "linux":
        return
    # A process cannot leave a user namespace, so a child finds out first whether all steps work.
    child = os.fork()
    if child == 0:
        try:
            _enter(os.path.join(scratch, "trial"), [scratch, shared], command)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] != 0:
        return
    # If the mounts have changed since, there is no report, and so the writes are redirected.
    with contextlib.suppress(OSError):
        read_only = _enter(os.path.join(scratch, "overlay"), [scratch, shared], command)
        with open(os.path.join(scratch, _REPORT), "w") as file:
            json.dump({"root": _root(), "read_only": read_only}, file)


def is_entered(scratch: str) -> bool:
    """Returns whether this process runs under the overlay that was made in `scratch`."""
    try:
        with open(os.path.join(scratch, _REPORT)) as file:
            return bool(json.load(file)["root"] == _root())
    except FileNotFoundError:
        return False


def add_notes(scratch: str) -> None:
    """Tells the user of the directories that overlayfs could not cover."""
    with open(os.path.join(scratch, _REPORT)) as file:
        for path in json.load(file)["read_only"]:
            note(f"The script could only read {path}, because overlayfs cannot cover it.")


def _root() -> List[object]:
    return [os.readlink("/proc/self/ns/mnt"), os.stat("/").st_dev, os.stat("/").st_ino]


def _enter(layers: str, real: List[str], command: Sequence[str]) -> List[str]:
    """Builds the new root and moves into it. Returns the directories that became read-only."""
    cwd, user, group = os.getcwd(), os.geteuid(), os.getegid()
    # Looking at the paths now also has an automounter mount them.
    named = sorted(set(_named_directories(command)))
    _call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
    if user:
        maps = ("deny", f"{user} {user} 1", f"{group} {group} 1")
        for name, text in zip(("setgroups", "uid_map", "gid_map"), maps):
            with open("/proc/self/" + name, "w") as file:
                file.write(text)
    _mount("none", "/", _RECURSIVE | _PRIVATE)
    tree = _Tree(layers, named if user else [])
    tree.cover("/")
    if any(_is_under(path, top) for path in [cwd, *named] for top in tree.read_only + tree.hidden):
        raise OSError("the script needs a directory that overlayfs cannot cover")
    for directory in sorted(real):
        _mount(directory, tree.root + directory, _BIND)
    os.chroot(tree.root)
    os.chdir(cwd)
    return tree.read_only


class _Tree:
    """The new root directory, while it is being built."""

    def __init__(self, layers: str, to_own: List[str]) -> None:
        self._mounts = _mounts()
        self._layers, self._to_own, self._numbers = layers, to_own, itertools.count()
        self.read_only: List[str] = []
        self.hidden: List[str] = []
        self.root = self._new_directory()
        # Before Linux 5.13 an upper layer may not lie inside its lower one, and it may never lie
        # on NFS or on another overlay. Memory serves then.
        self._memory = self._new_directory()
        _mount("tmpfs", self._memory, 0, "tmpfs")

    def cover(self, path: str) -> None:
        """Makes `path`, and all below it, appear in the new root, such that no write reaches it."""
        target = self.root + path
        below = [x for x in self._mounts if x != path and _is_under(x, path)]
        holder = max((x for x in self._mounts if _is_under(path, x)), key=len, default="")
        is_writable = self._mounts.get(holder, True)
        if path in _KERNEL_DIRECTORIES:
            _mount(path, target, _BIND | _RECURSIVE)
            below = ["/dev/shm"] if path == "/dev" and os.path.isdir("/dev/shm") else []
        elif not is_writable:
            _mount(path, target, _BIND | _RECURSIVE)
        elif not os.path.isdir(path):
            _bind_read_only(path, target)
        elif not self._overlay(path):
            if below:
                self._rebuild(path)
                return
            _bind_read_only(path, target)
            if os.access(path, os.W_OK):
                self.read_only.append(path)
        for mount in below:
            is_nested = any(x != mount and _is_under(mount, x) for x in below)
            if not is_nested and os.path.exists(mount):
                self.cover(mount)

    def _overlay(self, path: str) -> bool:
        """Mounts an overlay of one directory, without its mounts. Returns whether it could."""
        # redirect_dir lets a directory be renamed, and volatile spares a sync of the whole disk.
        needed = ",userxattr" if os.geteuid() else ",redirect_dir=on"
        for place, options in itertools.product((self._layers, self._memory), (",volatile", "")):
            upper, work = self._new_directory(place), self._new_directory(place)
            # In a user namespace, overlayfs cannot copy up a directory of another user or group.
            for directory in self._to_own:
                if _is_under(directory, path):
                    os.makedirs(
                        os.path.join(upper, os.path.relpath(directory, path)), exist_ok=True
                    )
            os.chmod(upper, stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
            # Descriptors stand for the paths, in which a comma or a colon would be a separator.
            opened = [os.open(x, _O_PATH) for x in (path, upper, work)]
            layers = "lowerdir={},upperdir={},workdir={}".format(
                *(f"/proc/self/fd/{x}" for x in opened)
            )
            try:
                with contextlib.suppress(OSError):
                    _mount("overlay", self.root + path, 0, "overlay", layers + needed + options)
                    return True
            finally:
                for descriptor in opened:
                    os.close(descriptor)
        return False

    def _rebuild(self, path: str) -> None:
        """Covers each entry of a directory by itself.

        In a user namespace, a directory with a mount below it cannot be a lower layer.
        """
        _mount(self._new_directory(), self.root + path, _BIND)
        if not os.access(path, os.R_OK):
            self.hidden.append(path)
            return
        for name in os.listdir(path):
            with contextlib.suppress(FileNotFoundError):
                self._add_entry(os.path.join(path, name))

    def _add_entry(self, path: str) -> None:
        target = self.root + path
        if os.path.islink(path):
            os.symlink(os.readlink(path), target)
        elif os.path.isdir(path):
            os.mkdir(target)
            if os.access(path, os.X_OK):
                self.cover(path)
        elif os.access(path, os.R_OK):
            if os.path.isfile(path) and os.path.getsize(path) <= _MOST_BYTES_TO_COPY:
                shutil.copy2(path, target)
            else:
                open(target, "w").close()
                _bind_read_only(path, target)

    def _new_directory(self, parent: Optional[str] = None) -> str:
        path = os.path.join(parent or self._layers, str(next(self._numbers)))
        os.makedirs(path)
        return path


def _named_directories(command: Sequence[str]) -> Iterator[str]:
    """Yields the directories in which a command is likely to write."""
    yield os.getcwd()
    for word in (x for argument in command[1:] for x in re.split("[=,]", str(argument)) if x):
        path = os.path.realpath(word)
        for parent, _, _ in itertools.islice(os.walk(path), _MOST_DIRECTORIES_TO_OWN):
            yield parent
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        yield path


def _mounts() -> Dict[str, bool]:
    """Returns each mount point, and whether it may be writable."""
    found = {}
    with open("/proc/self/mountinfo", "rb") as file:
        for line in file:
            escaped = line.split(b" ")[4]
            path = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda x: bytes([int(x[1], 8)]), escaped))
            # The path is asked, and not the table, since several mounts may lie on each other.
            found[path] = True
            with contextlib.suppress(OSError):
                found[path] = not os.statvfs(path).f_flag & os.ST_RDONLY
    return found


def _is_under(path: str, top: str) -> bool:
    return (path + "/").startswith(top.rstrip("/") + "/")


def _bind_read_only(path: str, target: str) -> None:
    _mount(path, target, _BIND)
    _mount("none", target, _BIND | _REMOUNT | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS)


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    paths = map(os.fsencode, (source, target, kind))
    _call("mount", *paths, ctypes.c_ulong(flags), os.fsencode(options) or None)


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}{arguments}: {os.strerror(number)}")
