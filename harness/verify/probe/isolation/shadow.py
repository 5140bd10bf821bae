"""A copy-on-write view of the file system, made of symbolic links.

`root + path` is always what a script should see at `path`. At first the root holds only a link to
each entry of `/`. Before a write, each directory on the way is *opened up*: its link is replaced
by a directory of links to its entries. So deleting or renaming a file only deletes or renames a
link, and native code that is given a path under the root sees old and new files together.
"""

import contextlib
import errno
import io
import os

# These functions stay as they are when those of `os` are redirected.
import posix
import shutil
import stat
from typing import List, Optional, Tuple

from .notices import IsolationError

# Starts the target of a link that stands for a real file, which tells it from a user's own link.
_STANDS_FOR = "/././"
_MOST_LINKS = 40


class Shadow:
    """Says which path to use in place of the one that a script names."""

    def __init__(self, scratch: str, shared: str) -> None:
        self.root = os.path.join(scratch, "shadow")
        self._real = (scratch + "/", shared + "/")
        posix.symlink(_STANDS_FOR, self.root)
        self._open_up("")

    def read(self, path: str, follow: bool = True) -> str:
        """Returns where to read `path`, which is `path` itself if the script has not changed it."""
        seen, is_plain = self._resolve(path, follow)
        behind = seen if self._is_real(seen) else self._behind(seen)
        if behind == seen:
            return path if is_plain else seen
        return self.root + seen if follow else behind

    def entry(self, path: str) -> str:
        """Returns where to make or delete the name `path`. Never write to what it links to."""
        return self._claim(path, follow=False)

    def whole_entry(self, path: str) -> str:
        """Returns `entry(path)`, which is a true directory if `path` is one."""
        place = self.entry(path)
        if place.startswith(self.root + "/"):
            self._open_up(place[len(self.root) :])
        return place

    def write(self, path: str, keep: bool = True) -> str:
        """Returns where to change `path`. With `keep`, a file there has the real one's contents."""
        place = self._claim(path, follow=True)
        real = _stands_for(place)
        if real and stat.S_ISREG(_mode(real)):
            _copy(real, place, keep)
        elif real:
            self._open_up(place[len(self.root) :])
        return place

    def cwd(self) -> str:
        """Returns the working directory, as the script should see it."""
        return self.shown(posix.getcwd())

    def shown(self, place: str) -> str:
        """Returns the path that a place under the root stands for."""
        if (place + "/").startswith(self.root + "/"):
            return place[len(self.root) :] or "/"
        return place

    def link_target(self, target: str) -> str:
        """Returns what a link under the root must hold, so that it leads to `target` as seen."""
        return self.root + self.shown(target) if target.startswith("/") else target

    def _claim(self, path: str, follow: bool) -> str:
        seen, _ = self._resolve(path, follow)
        if self._is_real(seen):
            return seen
        return self.root + self._resolve(path, follow, opens_up=True)[0]

    def _resolve(self, path: str, follow: bool, opens_up: bool = False) -> Tuple[str, bool]:
        """Returns `path` without links, and whether the kernel would reach that in the same way."""
        whole = path if path.startswith("/") else posix.getcwd() + "/" + path
        names = [x for x in reversed(self.shown(whole).split("/")) if x not in ("", ".")]
        seen, links, is_plain = "", 0, self.shown(whole) == whole and ".." not in names
        while names:
            name = names.pop()
            if name == "..":
                seen = seen.rpartition("/")[0]
                continue
            if opens_up:
                self._open_up(seen)
            step = seen + "/" + name
            target = None if _is_kernels(step) else _link(self.root + step)
            if not target or target.startswith(_STANDS_FOR) or not (names or follow):
                seen = step
                continue
            links, is_plain = links + 1, False
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            seen = "" if target.startswith("/") else seen
            names += [x for x in reversed(self.shown(target).split("/")) if x not in ("", ".")]
        return seen, is_plain

    def _behind(self, seen: str) -> str:
        """Returns the file that holds the contents of a resolved path."""
        top = ""
        for name in seen.split("/")[1:]:
            top += "/" + name
            real = _stands_for(self.root + top)
            if real:
                return real + seen[len(top) :]
        return self.root + seen

    def _is_real(self, seen: str) -> bool:
        return (seen + "/").startswith(self._real) or _is_kernels(seen)

    def _open_up(self, seen: str) -> None:
        place = self.root + seen
        real = _stands_for(place)
        if not real or not stat.S_ISDIR(_mode(real)):
            return
        made = _beside(place)
        posix.mkdir(made)
        for name in self._names(real):
            path = os.path.join(real, name)
            target = _link(path)
            posix.symlink(
                self.link_target(target) if target else _STANDS_FOR + path[1:], made + "/" + name
            )
        try:
            posix.unlink(place)
            posix.rename(made, place)
        except OSError:
            # Another thread or process was quicker.
            delete(made)

    def _names(self, directory: str) -> List[str]:
        try:
            return posix.listdir(directory)
        except PermissionError:
            raise IsolationError(
                f"cannot divert writes below {directory}, because you may not list it. Allow "
                "that, or run where `unshare -rm true` works."
            ) from None


def delete(place: str) -> None:
    """Deletes a file or a tree, and follows no link."""
    if stat.S_ISDIR(posix.lstat(place).st_mode):
        for name in posix.listdir(place):
            delete(place + "/" + name)
        posix.rmdir(place)
    else:
        posix.unlink(place)


def _copy(real: str, place: str, keep: bool) -> None:
    made = _beside(place)
    with io.FileIO(made, "w") as copy:
        if keep:
            with io.FileIO(real) as source:
                shutil.copyfileobj(source, copy)
    posix.chmod(made, stat.S_IMODE(_mode(real)) | stat.S_IWUSR)
    posix.rename(made, place)


def _beside(place: str) -> str:
    return os.path.join(os.path.dirname(place), "." + os.urandom(8).hex())


def _is_kernels(path: str) -> bool:
    return (path + "/").startswith(("/dev/", "/proc/")) and not (path + "/").startswith("/dev/shm/")


def _link(place: str) -> Optional[str]:
    with contextlib.suppress(OSError):
        return posix.readlink(place)
    return None


def _stands_for(place: str) -> Optional[str]:
    target = _link(place) or ""
    return target[len(_STANDS_FOR) - 1 :] if target.startswith(_STANDS_FOR) else None


def _mode(path: str) -> int:
    with contextlib.suppress(OSError):
        return posix.stat(path).st_mode
    return 0
