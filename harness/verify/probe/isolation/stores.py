"""Keeps in a local directory what a script would write to gs://, s3://, hdfs:// and the like."""

import os
import re
from typing import Dict, List

from .notices import note
from .shadow import delete

# file:// is local, and ram:// is the process's own memory.
_URL = re.compile(r"(?!file://|ram://)[a-zA-Z][a-zA-Z0-9.]*://")


def is_url(path: str) -> bool:
    """Returns whether TensorFlow would look for `path` in a store."""
    return bool(_URL.match(path))


class Stores:
    """The objects that a script has written or deleted."""

    def __init__(self, scratch: str) -> None:
        self.root = os.path.join(scratch, "stores")
        self._deleted: List[str] = []
        self.written: Dict[str, str] = {}

    def local(self, url: str) -> str:
        """Returns the path of the local stand-in for a URL, which need not exist."""
        scheme, _, rest = url.partition("://")
        return os.path.join(self.root, scheme) + os.path.normpath("/" + rest.lstrip("/"))

    def read(self, url: str) -> str:
        """Returns where to read an object, or the checkpoint with this prefix."""
        local = self.local(url)
        is_local = os.path.exists(local) or os.path.exists(local + ".index")
        return local if is_local or self.is_deleted(url) else url

    def write(self, url: str) -> str:
        """Returns where to write an object."""
        store = "/".join(url.split("/")[:3])
        note(f"The script's writes to {store} went to a temporary directory, and not to the store.")
        local = self.written[url] = self.local(url)
        os.makedirs(os.path.dirname(local), exist_ok=True)
        return local

    def delete(self, url: str) -> None:
        """Hides an object, or all those under a prefix, from the script."""
        local = self.write(url)
        if os.path.lexists(local):
            delete(local)
        self._deleted.append(local + "/")

    def is_deleted(self, url: str) -> bool:
        """Returns whether the script must not see the store's own object at this URL."""
        return (self.local(url) + "/").startswith(tuple(self._deleted))
