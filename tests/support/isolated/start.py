"""Runs a script in isolation, on any Python: start.py SCRATCH SHARED LANDLOCK SCRIPT [ARGS]."""

import json
import os
import runpy
import sys

sys.dont_write_bytecode = True
sys.path.append(os.path.join(os.path.dirname(os.path.abspath(__file__)), "../../../harness/verify"))
from probe import isolation  # noqa: E402

scratch, shared, landlock = sys.argv[1:4]
del sys.argv[:4]
if landlock == "no":
    isolation.landlock.allow_writes_only_under = lambda *_: False
isolation.enter(scratch, shared)
runpy.run_path(sys.argv[0], run_name="__main__")
with open(os.path.join(shared, "notes.json"), "w") as file:
    json.dump(isolation.notes(), file)
