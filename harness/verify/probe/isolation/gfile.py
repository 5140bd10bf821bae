"""Redirects `tf.io.gfile`, through the functions of `file_io` that call native code."""

import contextlib
import functools
import os
import re
from typing import Any, List

from ..hooking import internal
from .paths import Paths
from .redirecting import Hooks, moved, text
from .shadow import delete
from .stores import is_url

_KEYWORDS = "path filename dirname"


def redirect(hooks: Hooks, paths: Paths) -> None:
    """Has every function of `tf.io.gfile` use `paths`."""
    files = internal("lib.io.file_io")
    calls = _Calls(paths, files)

    def newest(name: str) -> str:
        # Where a release has both, the older function calls the newer.
        return name + "_v2" if hasattr(files, name + "_v2") else name

    for name in ("file_exists", "is_directory", "stat"):
        hooks.change(files, newest(name), (0, _KEYWORDS, lambda x: moved(x, paths.read)))
    for name in ("create_dir", "recursive_create_dir"):
        hooks.change(files, newest(name), (0, _KEYWORDS, lambda x: moved(x, paths.make_directory)))
    hooks.change(files, "has_atomic_move", (0, "path", lambda x: moved(x, calls.local)))
    hooks.wrap(files.FileIO, "__init__", calls.open)
    for name in ("delete_file", "delete_recursively", "list_directory", "get_matching_files"):
        hooks.wrap(files, newest(name), functools.partial(_with_one_path, getattr(calls, name)))
    for name in ("copy", "rename"):
        hooks.wrap(files, newest(name), getattr(calls, name))


def _with_one_path(call: Any, original: Any, *arguments: Any, **keywords: Any) -> Any:
    [path] = [*arguments, *keywords.values()]
    if isinstance(path, (list, tuple)):
        return [x for one in path for x in _with_one_path(call, original, one)]
    return call(original, text(path)) if text(path) else original(path)


class _Calls:
    """The wrappers, each of which takes the original function first."""

    def __init__(self, paths: Paths, files: Any) -> None:
        self._paths, self._stores, self._files = paths, paths.stores, files
        self._errors = internal("framework.errors")

    def local(self, path: str) -> str:
        return self._stores.local(path) if is_url(path) else path

    def open(
        self, original: Any, file: Any, name: Any, mode: str, *rest: Any, **named: Any
    ) -> None:
        find: Any = self._paths.read
        if set(mode) & set("wa+"):
            find = functools.partial(self._paths.write, keep="w" not in mode)
        original(file, moved(name, find), mode, *rest, **named)

    def delete_file(self, original: Any, path: str) -> None:
        if is_url(path):
            self._files.stat(path)
            self._stores.delete(path)
        else:
            original(self._paths.entry(path))

    def delete_recursively(self, original: Any, path: str) -> None:
        place = path if is_url(path) else self._paths.entry(path)
        if place != path and os.path.lexists(path):
            # TensorFlow would follow the links, and delete the real files.
            delete(place)
        else:
            self.delete_file(original, path)

    def copy(self, original: Any, src: Any, dst: Any, overwrite: bool = False) -> None:
        src, dst = os.fsdecode(src), os.fsdecode(dst)
        if self._paths.shadow and os.path.isdir(dst):
            self._paths.write(os.path.join(dst, os.path.basename(src)))
        original(self._paths.read(src), self._paths.write(dst, keep=not overwrite), overwrite)

    def rename(self, original: Any, src: Any, dst: Any, overwrite: bool = False) -> None:
        src, dst = os.fsdecode(src), os.fsdecode(dst)
        if is_url(src) or is_url(dst):
            self._move_by_copying(src, dst, overwrite)
            return
        try:
            original(self._paths.entry(src), self._paths.entry(dst), overwrite)
        except self._errors.OpError as error:
            if "cross-device" not in error.message:
                raise
            # Under an overlay, this copies what cannot be renamed.
            os.rename(src, dst)

    def list_directory(self, original: Any, path: str) -> List[str]:
        if not is_url(path):
            return list(original(self._paths.read(path)))
        local = self._stores.local(path)
        if self._stores.is_deleted(path):
            return list(original(local))
        own, stored = set(), []
        if os.path.isdir(local):
            own = set(original(local))
        # A directory that the script made is not in the store.
        with contextlib.suppress(*[self._errors.NotFoundError] if os.path.isdir(local) else []):
            stored = [x for x in original(path) if not self._stores.is_deleted(path + "/" + x)]
        return sorted(own.union(x for x in stored if x.rstrip("/") not in own))

    def get_matching_files(self, original: Any, pattern: str) -> List[str]:
        fixed = os.path.dirname(re.split(r"[*?\[\\]", pattern)[0])
        place = self._stores.local(fixed) if is_url(fixed) else self._paths.read(fixed or ".")
        if place == (fixed or "."):
            return list(original(pattern))
        rest = pattern[len(fixed) :].lstrip("/")
        found = original(os.path.join(place, rest)) if os.path.isdir(place) else []
        found = [os.path.join(fixed or ".", os.path.relpath(x, place)) for x in found]
        if is_url(fixed) and not self._stores.is_deleted(fixed):
            with contextlib.suppress(self._errors.NotFoundError):
                found += [x for x in original(pattern) if not self._stores.is_deleted(x)]
        return sorted(set(found))

    def _move_by_copying(self, src: str, dst: str, overwrite: bool) -> None:
        if self._files.is_directory(src):
            self._files.recursive_create_dir(dst)
            for name in self._files.list_directory(src):
                self._move_by_copying(os.path.join(src, name), os.path.join(dst, name), overwrite)
            if self._files.file_exists(src):
                self._files.delete_recursively(src)
        else:
            self._files.copy(src, dst, overwrite)
            self._files.delete_file(src)
