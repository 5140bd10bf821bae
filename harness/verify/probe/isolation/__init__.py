"""Lets a script read the user's files and its own writes, and leaves the user's files as they were.

Where the system allows it, the kernel does this for the script and all that it starts, with
overlayfs (`overlay.py`). Elsewhere the file functions of Python and TensorFlow are redirected to a
copy-on-write tree (`shadow.py`), and Landlock, if the kernel has it, refuses any other write. In
both cases, what TensorFlow would write to an object store goes to a local directory (`stores.py`).
"""

import os
import shutil
from typing import Callable, List, Sequence

from .. import hooking
from . import landlock, overlay, python_files, tensorflow_files
from .notices import IsolationError, note, notes
from .shadow import Shadow
from .stores import Stores

__all__ = ["IsolationError", "enter", "notes", "preexec_fn", "remove"]


def preexec_fn(scratch: str, shared: str, command: Sequence[str] = ()) -> Callable[[], None]:
    """Returns the `preexec_fn` for `subprocess` that starts a script under overlayfs, if it can.

    The script's process must still call `enter`, with the same two directories.

    Args:
        scratch: An empty directory, which takes the writes of this one run.
        shared: A directory whose writes are real.
        command: The script's command line, to learn which paths its flags name.
    """
    scratch, shared = _made(scratch), _made(shared)
    return lambda: overlay.enter_if_possible(scratch, shared, command)


def enter(scratch: str, shared: str) -> List[str]:
    """Sends this process's writes to `scratch` from now on, except those under `shared`.

    Returns:
        Sentences for the user. `notes` later returns them with any that have been added.

    Raises:
        IsolationError: If the writes cannot be diverted.
    """
    scratch, shared = _made(scratch), _made(shared)
    if (os.getcwd() + "/").startswith(shared + "/"):
        raise IsolationError(
            f"the script would run inside {shared}, where its writes are real. Write the "
            "recording to a directory of its own."
        )
    shadow = None
    if overlay.is_entered(scratch):
        overlay.add_notes(scratch)
        python_files.rename_by_copying()
    else:
        shadow = Shadow(scratch, shared)
        python_files.redirect(shadow, _made(os.path.join(scratch, "tmp")))
        if landlock.allow_writes_only_under(scratch, shared):
            rest = "Any other write, such as that of a program that it starts, is refused."
        else:
            python_files.refuse_programs()
            rest = (
                "It may start no other program. A native library that opens files by itself, "
                "such as OpenCV or SQLite, still writes to the real ones."
            )
        note(
            "This system allows no overlay mount, so the script's writes through Python, "
            f"TensorFlow and h5py were redirected to a temporary directory. {rest}"
        )
    stores = Stores(scratch)
    hooking.after_import("tensorflow", lambda: tensorflow_files.redirect(shadow, stores))
    return notes()


def remove(scratch: str) -> None:
    """Deletes the scratch directory of a run that has ended."""
    if not os.path.isdir(scratch):
        return
    # overlayfs leaves directories that even their owner may not read, and a script may too.
    for parent, names, _ in os.walk(scratch):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(scratch)


def _made(directory: str) -> str:
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise IsolationError(
            f"cannot make the directory {directory}: {error.strerror}. Send the results to a "
            "directory that you may write to."
        ) from None
    return os.path.realpath(directory)
