"""Records a script's first updates, for `python -m harness.verify --recording` on another machine.

Run it with the Python that runs the script today. It needs nothing installed, and leaves the
script's files as they are. The recording holds the model's weights and a few of its batches.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tempfile
import zipfile
from typing import List, Optional

from . import runs, script
from .notes import Settings

FORMAT, VERSION, INDEX_FILE = "harness.verify recording", 1, "recording.json"
UPDATES, TIMEOUT_SECONDS = 6, 3600


def script_name(command: List[str]) -> str:
    """Returns the name of a command's script or module. Its arguments may hold secrets."""
    return command[1] if command[0] == "-m" else os.path.basename(command[0])


def script_digest(command: List[str]) -> Optional[str]:
    """Returns the SHA-256 of a command's script, or None if it runs a module."""
    if not os.path.isfile(command[0]):
        return None
    with open(command[0], "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


def record(command: List[str], output: str, updates: int, seed: int, timeout: float) -> None:
    """Runs the script four times, and writes the notes of all runs to the zip file `output`.

    The runs that measure noise are all made now, since the replay cannot ask for them later.
    """
    root = tempfile.mkdtemp(dir=os.path.dirname(os.path.abspath(output)), prefix=".recording-")
    try:
        settings = Settings(command, root, True, updates, seed)
        side = runs.Side([sys.executable, os.path.abspath(sys.argv[0])], settings, timeout)
        nudges = {runs.REFERENCE: 0, runs.NOISE: 1, **runs.COARSE}
        for number, (name, nudge) in enumerate(nudges.items(), 1):
            print(f"Run {number} of {len(nudges)} of {script_name(command)}", flush=True)
            if not side.run(name, nudge, int(name in runs.COARSE)).data["updates"]:
                raise runs.ScriptFailed("it ended without any update. Pass the flags that train.")
        index = {"format": FORMAT, "version": VERSION, "updates": updates, "seed": seed}
        index.update(script=script_name(command), sha256=script_digest(command))
        partial = os.path.join(root, "recording.zip")
        with zipfile.ZipFile(partial, "w") as archive:
            archive.writestr(INDEX_FILE, json.dumps(index))
            for name in nudges:
                for file in sorted(set(os.listdir(os.path.join(root, name))) - {runs.OUTPUT_FILE}):
                    # Weights hardly shrink, and would take minutes to compress.
                    method = zipfile.ZIP_STORED if file.endswith(".npy") else zipfile.ZIP_DEFLATED
                    archive.write(os.path.join(root, name, file), f"{name}/{file}", method)
        os.replace(partial, output)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _is_recording(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return INDEX_FILE in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def main() -> None:
    """Runs the zip file: as the recorder, or as the process in which a script is watched."""
    if sys.argv[1:2] == [runs.CHILD_FLAG]:
        return script.run(Settings(**json.loads(sys.argv[2])), sys.argv[3])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="recording.zip", help="the file to write")
    parser.add_argument("--updates", type=int, default=UPDATES, help="how many updates to record")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the shared random values")
    parser.add_argument("--timeout", type=float, default=TIMEOUT_SECONDS, help="seconds per run")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script, and its flags")
    flags = parser.parse_args()
    if not flags.command or not (flags.is_module or os.path.isfile(flags.command[0])):
        parser.error("give the path of a script, or -m and a module's name, and then its flags")
    if flags.updates < 1 or not 0 <= flags.seed < 1 << 31:
        parser.error("--updates must be at least 1, and --seed from 0 to 2147483647")
    if os.path.exists(flags.output) and not _is_recording(flags.output):
        parser.error(f"--output={flags.output} exists, and is no recording. Pass a new name")
    command = ["-m"] * flags.is_module + flags.command
    try:
        with runs.exiting_on_signals():
            record(command, flags.output, flags.updates, flags.seed, flags.timeout)
    except runs.ScriptFailed as error:
        parser.exit(2, f"error: {script_name(command)} could not be recorded: {error}\n")
    except OSError as error:
        parser.exit(
            2, f"error: cannot write --output={flags.output}: {error}. Pass another path.\n"
        )
    except KeyboardInterrupt:
        parser.exit(130, "interrupted.\n")
    print(f"Wrote {flags.output}. Replay it with: python -m harness.verify --recording=... SCRIPT")
