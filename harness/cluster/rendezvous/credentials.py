"""Authenticates the ranks that register with a job's rendezvous server."""

import hmac
import os
import subprocess
from typing import NamedTuple

SECRET_VARIABLE = "HARNESS_JOB_SECRET"


class Proof(NamedTuple):
    """What a process sends to the rendezvous server to prove that it belongs to the job.

    Attributes:
        process: A random id of the process.
        signature: An HMAC of that id, keyed by the job's name and HARNESS_JOB_SECRET.
        munge: A credential for that id from Slurm's MUNGE service, or "" if MUNGE is not used.
    """

    process: str
    signature: str
    munge: str


class Credentials:
    """Creates this process's proof that it belongs to a job (`own`), and checks those of others.

    A proof is signed with the job's name and with HARNESS_JOB_SECRET, if that is set. Slurm gives
    its tasks no secret, so there its MUNGE service confirms that the same user runs them.

    Args:
        job: A name that all ranks of the job share.
        under_slurm: Whether srun launched the ranks.
    """

    def __init__(self, job: str, under_slurm: bool) -> None:
        secret = os.environ.get(SECRET_VARIABLE, "")
        self._key = os.fsencode(f"{job} {secret}")
        process = os.urandom(16).hex()
        credential = _munge("munge", process) if under_slurm and not secret else ""
        self.own = Proof(process, self._signature(process), credential)

    def accepts(self, proof: Proof) -> bool:
        """Returns whether the process that sent `proof` to the rendezvous server is of this job.

        The proof must be signed with this job's name and secret. If this process has a credential
        from MUNGE, Slurm's authentication service, then the proof must also have one, from the same
        Unix user.
        """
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
    """Runs a command of MUNGE, Slurm's authentication service, and returns its standard output.

    It returns "" if the command fails or is not installed.

    Args:
        program: "munge" to create a credential, or "unmunge" to verify and decode one.
        text: The command's standard input.
        options: The command's arguments.
    """
    try:
        done = subprocess.run([program, *options], input=text, capture_output=True, text=True)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout
