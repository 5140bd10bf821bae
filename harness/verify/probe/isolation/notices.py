"""What isolating a script has to tell the user."""

from typing import List

_NOTES: List[str] = []


class IsolationError(OSError):
    """The script cannot go on without the risk that it changes the user's files.

    It is an OSError so that a library which can do without a file or a program carries on.
    """


def note(sentence: str) -> None:
    """Keeps a sentence for the user, once."""
    if sentence not in _NOTES:
        _NOTES.append(sentence)


def notes() -> List[str]:
    """Returns the sentences for the user so far."""
    return list(_NOTES)
