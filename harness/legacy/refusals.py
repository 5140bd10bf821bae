"""Reports an error of ours from inside a script, which has no handler for it."""

import contextlib
import sys
from collections.abc import Iterator

from harness.errors import HarnessError


@contextlib.contextmanager
def ending_script() -> Iterator[None]:
    """Turns a `HarnessError` in the block into its message and exit code, with no traceback."""
    try:
        yield
    except HarnessError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
