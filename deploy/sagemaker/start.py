"""The image's entry point. It sets up ssh between a job's hosts, and then runs SageMaker's command.

The hosts share the private key that the job's `ssh_key` channel holds.
"""

import os
import subprocess
import sys
from pathlib import Path

from harness.errors import InputError
from harness.platforms.sagemaker import SSH_CHANNEL, SageMaker


def set_up_ssh(job: SageMaker) -> None:
    """Installs the private key from the job's `ssh_key` channel, so that its hosts can log in."""
    channel = job.channels.get(SSH_CHANNEL)
    files = list(channel.directory.iterdir()) if channel else []
    if len(keys := [path for path in files if path.suffix != ".pub"]) != 1:
        raise InputError(
            "SageMaker's mpi distribution needs a key for ssh between the hosts. Create one with "
            f"ssh-keygen, and pass it as the only private key in the channel '{SSH_CHANNEL}'."
        )
    (home := Path.home() / ".ssh").mkdir(mode=0o700, exist_ok=True)
    # The toolkit's own ssh client looks for a key only under the usual names.
    (private := home / "id_ed25519").touch(mode=0o600)
    private.write_bytes(keys[0].read_bytes())
    public = subprocess.run(["ssh-keygen", "-y", "-P", "", "-f", private], capture_output=True)
    if public.returncode:
        raise InputError(
            f'{keys[0]} is not a private key without a passphrase. Create one with "ssh-keygen '
            f"-N ''\", and pass it as the channel '{SSH_CHANNEL}'."
        )
    (home / "authorized_keys").write_bytes(public.stdout)
    # Each host generates its own host key, so the others cannot know it in advance.
    (home / "config").write_text("StrictHostKeyChecking no\n")
    subprocess.run(["ssh-keygen", "-A"], check=True)


def main() -> None:
    """Sets up ssh if this is an MPI job on several hosts, and then executes SageMaker's command."""
    job = SageMaker.find()
    if job and job.hosts > 1 and job.hyperparameters.get("sagemaker_mpi_enabled"):
        try:
            set_up_ssh(job)
        except InputError as error:
            job.record_failure(str(error))
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_code)
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
