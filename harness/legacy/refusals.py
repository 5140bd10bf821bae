"""Prints a `HarnessError` and exits, when harness code that a user's TF1 script calls raises one.

The script does not catch harness's exceptions, so the user would otherwise see a traceback. Wrap
such code in `with ending_script():`.
"""

import contextlib
import sys
from collections.abc import Iterator

from harness.errors import HarnessError


@contextlib.contextmanager
def ending_script() -> Iterator[None]:
    """Catches a `HarnessError` from the block, prints its message, and exits with its exit code.

    Use it in harness code that a user's script calls, so that the user sees no traceback.
    """
    try:
        yield
    except HarnessError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
