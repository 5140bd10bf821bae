"""Installs harness's TF1 patches as Python starts, in an old script's process and its children.

`harness.legacy` puts this directory on PYTHONPATH, so Python imports this file by itself. It then
runs the installation's own `sitecustomize`, if there is one.
"""

import importlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    # A child may be another installation of Python, with packages of its own.
    if os.environ.get("HARNESS_LEGACY_PREFIX") == sys.prefix:
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(here))))
        try:
            importlib.import_module("harness")
        finally:
            del sys.path[0]
        try:
            importlib.import_module("harness.legacy.activation").activate_for_script()
        except Exception as error:
            # `site` would only print the error, and then run the script without the patches.
            print(f"error: cannot set Python up for an old script: {error}", file=sys.stderr)
            sys.stderr.flush()
            os._exit(getattr(error, "exit_code", 1))


if __name__ == "sitecustomize":
    _start()
    # This file hides the installation's own. `site` expects the ImportError if there is none.
    _this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, _this)
