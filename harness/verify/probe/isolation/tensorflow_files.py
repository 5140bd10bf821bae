"""Redirects the functions and ops through which TensorFlow's native code opens files."""

import contextlib
import functools
import os
import re
import sys
import threading
from typing import Any, Callable, List, Optional

from ..hooking import internal
from . import gfile
from .notices import IsolationError
from .paths import Paths
from .redirecting import Hooks, moved, text
from .shadow import Shadow
from .stores import Stores

# For each module of `tensorflow.python.ops`, the ops whose first input names files to read.
_READING_OPS = {
    "gen_io_ops": "read_file",
    "gen_dataset_ops": "tf_record_dataset tf_record_dataset_v2 text_line_dataset "
    "fixed_length_record_dataset fixed_length_record_dataset_v2",
    "gen_experimental_dataset_ops": "csv_dataset csv_dataset_v2 experimental_csv_dataset",
}


def redirect(shadow: Optional[Shadow], stores: Stores) -> None:
    """Sends TensorFlow's URLs to `stores`, and its local paths to `shadow` if there is one."""
    paths = Paths(shadow, stores)
    with Hooks() as hooks:
        gfile.redirect(hooks, paths)
        _redirect_checkpoints(hooks, paths)
        _redirect_writers(hooks, paths)
        _redirect_readers(hooks, paths)


def _redirect_checkpoints(hooks: Hooks, paths: Paths) -> None:
    read = functools.partial(moved, find=paths.read)
    write = functools.partial(_known, find=paths.write_checkpoint, paths=paths)
    saving = threading.local()

    # Only the prefix that a Saver feeds is changed. Its list of checkpoints must keep the script's
    # own spelling, or else it would take a checkpoint that it saves again for an old one.
    def feeding(find: Any, original: Any, saver: Any, *arguments: Any, **keywords: Any) -> Any:
        saving.feed = getattr(saver.saver_def, "filename_tensor_name", None), find
        try:
            return original(saver, *arguments, **keywords)
        finally:
            saving.feed = None

    def run(original: Any, session: Any, fetches: Any, *arguments: Any, **keywords: Any) -> Any:
        name, find = getattr(saving, "feed", None) or (None, str)
        feeds: Any = arguments[0] if arguments else keywords.get("feed_dict")
        if name is None or name not in (feeds or ()):
            return original(session, fetches, *arguments, **keywords)
        keywords.pop("feed_dict", None)
        place = find(feeds[name])
        result = original(session, fetches, {**feeds, name: place}, *arguments[1:], **keywords)
        return _spelled(result, place, feeds[name])

    def build_eager(original: Any, saver: Any, path: Any, **keywords: Any) -> None:
        place = (write if keywords["build_save"] else read)(path)
        original(saver, place, **keywords)
        if keywords["build_save"]:
            saved = saver.saver_def
            saved.save_tensor_name = _spelled(saved.save_tensor_name, place, path)

    def save_objects(original: Any, saver: Any, file_prefix: Any, *rest: Any, **named: Any) -> Any:
        place = write(file_prefix)
        return _spelled(original(saver, place, *rest, **named), place, file_prefix)

    saver = internal("training.saver").Saver
    hooks.wrap(saver, "save", functools.partial(feeding, write))
    hooks.wrap(saver, "restore", functools.partial(feeding, read))
    hooks.wrap(saver, "_build_eager", build_eager)
    hooks.wrap(internal("client.session").BaseSession, "run", run)
    objects = internal(
        "checkpoint.checkpoint", "training.tracking.util", "training.checkpointable.util"
    )
    for name in ("TrackableSaver", "CheckpointableSaver"):
        hooks.wrap(getattr(objects, name, None), "save", save_objects)
        hooks.change(getattr(objects, name, None), "restore", (1, "save_path", read))
    readers = internal("training.py_checkpoint_reader", "pywrap_tensorflow")
    hooks.change(readers, "NewCheckpointReader", (0, "filepattern", read))
    ops = internal("ops.gen_io_ops")
    hooks.change(ops, "restore_v2", (0, "prefix", read))
    # A Saver passes a tensor, which it feeds later. A script that calls the op passes a string.
    hooks.change(ops, "save_v2", (0, "prefix", lambda x: moved(x, paths.write_checkpoint)))


def _redirect_writers(hooks: Hooks, paths: Paths) -> None:
    write = functools.partial(_known, find=paths.write, paths=paths)
    directory = functools.partial(_known, find=paths.make_directory, paths=paths)
    replace = functools.partial(moved, find=lambda x: paths.write(x, keep=False))
    cache = functools.partial(_known, find=paths.write_checkpoint, paths=paths)
    events = internal("summary.writer.event_file_writer").EventFileWriter
    hooks.change(events, "__init__", (1, "logdir", directory))
    hooks.change(internal("lib.io.tf_record").TFRecordWriter, "__init__", (1, "path", replace))
    for module, name, argument in (
        ("ops.gen_summary_ops", "create_summary_file_writer", (1, "logdir", directory)),
        ("ops.gen_io_ops", "write_file", (0, "filename", write)),
        ("ops.gen_dataset_ops", "cache_dataset", (1, "filename", cache)),
        ("ops.gen_dataset_ops", "cache_dataset_v2", (1, "filename", cache)),
        ("eager.profiler", "maybe_create_event_file", (0, "logdir", directory)),
        # The profiler writes deep below its directory, through any link, and no script reads that.
        ("profiler.profiler_v2", "start", (0, "logdir", lambda _: paths.stores.root)),
        ("saved_model.fingerprinting_utils", "write_fingerprint", (0, "export_dir", directory)),
    ):
        hooks.change(internal(module), name, argument)


def _redirect_readers(hooks: Hooks, paths: Paths) -> None:
    read = functools.partial(_read_in_graph, paths)
    for module, names in _READING_OPS.items():
        for name in names.split():
            hooks.change(internal("ops." + module), name, (0, "filename filenames", read))
    hooks.change(internal("training.input"), "string_input_producer", (0, "string_tensor", read))
    now = functools.partial(moved, find=paths.read)
    hooks.change(internal("lib.io.tf_record"), "tf_record_iterator", (0, "path", now))

    def matching_files(original: Any, pattern: Any, *arguments: Any, **keywords: Any) -> Any:
        found = original(read(pattern), *arguments, **keywords)
        if not paths.shadow:
            return found
        # A script may take labels from the names, so they lose the prefix again.
        prefix = paths.shadow.root
        known = _value(pattern)
        if known is not None and not any(os.path.isabs(x) for x in _strings(known)):
            prefix += os.path.join(paths.shadow.cwd(), "")
        return _replace(found, "^" + _quoted(prefix), "")

    hooks.wrap(internal("ops.gen_io_ops"), "matching_files", matching_files)


def _read_in_graph(paths: Paths, names: Any) -> Any:
    """Returns where to read some files, whose names may be known only when the graph runs."""
    if isinstance(names, list) and not names:
        return names
    if paths.shadow:
        root, cwd = (x.replace("\\", "\\\\") for x in (paths.shadow.root, paths.shadow.cwd()))
        names = _replace(names, "^(file://)?/", root + "/")
        names = _replace(names, "^[^/:]+(/|$)", root + os.path.join(cwd, "") + r"\0")
    for url, local in list(paths.stores.written.items()):
        if os.path.isfile(local):
            names = _replace(names, f"^{_quoted(url)}$", local.replace("\\", "\\\\"))
    return names


def _known(path: Any, find: Callable[[str], str], paths: Paths) -> Any:
    """Returns where to write a path, which may be a tensor."""
    value = path if text(path) is not None else _value(path)
    if value is not None:
        place = moved(value, find)
        return path if place is value else place
    if paths.shadow:
        raise IsolationError(
            f"the script writes to a path that is known only when the graph runs ({path}), and "
            "that cannot be redirected. Pass a string, or run where `unshare -rm true` works."
        )
    return _replace(path, "^([a-zA-Z0-9.]+)://", paths.stores.root + r"/\1/")


def _value(tensor: Any) -> Any:
    """Returns the value of a tensor if that is known now, and else None."""
    tf = sys.modules["tensorflow"]
    with contextlib.suppress(AttributeError, NotImplementedError):
        return tensor.numpy()
    value = internal("framework.tensor_util").constant_value(tf.convert_to_tensor(tensor))
    return value.item() if getattr(value, "shape", None) == () else value


def _strings(value: Any) -> List[Any]:
    return [value] if text(value) is not None else list(value.flat)


def _spelled(result: Any, place: Any, path: Any) -> Any:
    """Returns the prefix of a checkpoint that was saved at `place`, as if it lay at `path`."""
    spelling = text(path)
    if place is path or result is None or spelling is None:
        return result
    old = os.fsdecode(place)
    if text(result) is None:
        return _replace(result, "^" + _quoted(old), spelling.replace("\\", "\\\\"))
    return moved(result, lambda x: x.replace(old, spelling, 1))


def _replace(strings: Any, pattern: str, rewrite: str) -> Any:
    return internal("ops.string_ops").regex_replace(strings, pattern, rewrite, replace_global=False)


def _quoted(literal: str) -> str:
    """Returns a pattern for RE2, which refuses some of the escapes of `re.escape`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", literal)
