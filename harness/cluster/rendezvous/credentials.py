"""How a rank proves that it belongs to the job which it asks to join."""

import hmac
import os
import subprocess
from typing import NamedTuple

SECRET_VARIABLE = "HARNESS_JOB_SECRET"


class Proof(NamedTuple):
    """What a rank shows. It is bound to the random name of that one process."""

    process: str
    signature: str
    munge: str


class Credentials:
    """Makes and checks proofs.

    A proof is signed with the job's name and any secret in the environment. Slurm gives tasks no
    secret, but its MUNGE service can vouch for the user who runs them.
    """

    def __init__(self, job: str, under_slurm: bool) -> None:
        secret = os.environ.get(SECRET_VARIABLE, "")
        self._key = os.fsencode(f"{job} {secret}")
        process = os.urandom(16).hex()
        credential = _munge("munge", process) if under_slurm and not secret else ""
        self.own = Proof(process, self._signature(process), credential)

    def accepts(self, proof: Proof) -> bool:
        if not hmac.compare_digest(self._signature(proof.process), proof.signature):
            return False
        if not self.own.munge:
            return True
        # unmunge prints "UID: name (number)", a blank line, and what was encoded.
        words = _munge("unmunge", proof.munge, "--keys=UID").split()
        return words[2:] == [f"({os.geteuid()})", proof.process]

    def _signature(self, process: str) -> str:
        return hmac.new(self._key, process.encode(), "sha256").hexdigest()


def _munge(program: str, text: str, *options: str) -> str:
    """The program's output, or nothing if it fails or is not installed."""
    try:
        done = subprocess.run([program, *options], input=text, capture_output=True, text=True)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout
