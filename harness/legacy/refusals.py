"""Reports an error of ours from inside a script, which has no handler for it."""

import contextlib
import sys
from collections.abc import Iterator

from harness.errors import HarnessError


@contextlib.contextmanager
def ending_script() -> Iterator[None]:
    """Ends the script with the error's message and exit code, and no traceback."""
    try:
        yield
    except HarnessError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
