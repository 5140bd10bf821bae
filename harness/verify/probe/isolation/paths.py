"""Says where TensorFlow must read or write a path, which may be local or a URL."""

import os
from typing import Optional

from ..hooking import internal
from .shadow import Shadow
from .stores import Stores, is_url


class Paths:
    """Sends URLs to `stores`, and local paths to `shadow`. Under an overlay there is no shadow."""

    def __init__(self, shadow: Optional[Shadow], stores: Stores) -> None:
        self.shadow, self.stores = shadow, stores

    def read(self, path: str) -> str:
        """Returns where to read a file, a directory or the checkpoint with this prefix."""
        if is_url(path):
            return self.stores.read(path)
        return self.shadow.read(_plain(path)) if self.shadow and _is_on_disk(path) else path

    def entry(self, path: str) -> str:
        """Returns where to delete or rename something local."""
        return self.shadow.whole_entry(_plain(path)) if self.shadow and _is_on_disk(path) else path

    def write(self, path: str, keep: bool = True) -> str:
        """Returns where to write a file. With `keep`, that has the contents of the present one."""
        if not is_url(path):
            if self.shadow and _is_on_disk(path):
                return self.shadow.write(_plain(path), keep)
            return path
        files = internal("lib.io.file_io")
        is_stored = keep and self.read(path) == path and files.file_exists(path)
        local = self.stores.write(path)
        if is_stored and not files.is_directory(path):
            files.copy(path, local)
        return local

    def make_directory(self, path: str) -> str:
        """Returns where to make a directory, or to add files with new names to it."""
        return self.stores.write(path) if is_url(path) else self.write(path)

    def write_checkpoint(self, prefix: str) -> str:
        """Returns where to write a checkpoint whose prefix starts with `prefix`."""
        if is_url(prefix):
            return self.stores.write(prefix) + ("/" if prefix.endswith("/") else "")
        if not self.shadow or not _is_on_disk(prefix):
            return prefix
        directory, start = os.path.split(_plain(prefix))
        place = self.shadow.write(directory or ".")
        # TensorFlow renames the data into place. But it writes the index in place, and the shards
        # in any directory that another save has left, and would follow a link to the real ones.
        for name in os.listdir(place) if os.path.isdir(place) else ():
            if name.startswith(start) and name.endswith((".index", "_temp")):
                path = self.shadow.write(os.path.join(place, name))
                if os.path.isdir(path):
                    self.write_checkpoint(path + "/")
        return os.path.join(place, start)


def _is_on_disk(path: str) -> bool:
    return not path.startswith("ram://")


def _plain(path: str) -> str:
    return path[len("file://") :] if path.startswith("file://") else path
