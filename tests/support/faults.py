"""Verifies the jobs in `faulty/` against TensorFlow 1.15, with settings changed under harness only.

Importing TensorFlow takes far longer than such a job, so each side has a process that has done that
once, and forks for each run. The reference's runs of a job and seed serve all of its faults.
"""

import contextlib
import json
import linecache
import os
import re
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from harness.verify.job import comparing, recording
from harness.verify.outcome import Verdict
from harness.verify.probe import recorder

JOBS = Path(__file__).parent / "faulty"
_TIMEOUT_SECONDS = 600


class Verifier:
    """Runs `comparing.compare` on the two warm processes. Make one with `verifier`."""

    def __init__(self, directory, theirs, ours):
        self._directory, self._theirs, self._ours = directory, theirs, ours

    def verify(self, job, seed=0, keep_runs=False, **faults):
        """Returns the outcome of a job whose settings under harness are changed by `faults`."""
        script = [str(JOBS / f"{job}.py")]
        changed = [f"{name}={json.dumps(x)}" for name, x in {"side": 1, **faults}.items()]
        return comparing.compare(
            comparing.Command(self._theirs, script),
            comparing.Command(self._ours, script + changed),
            comparing.Options(
                str(self._directory), recorder.UPDATES, seed, _TIMEOUT_SECONDS, keep_runs
            ),
        )


@contextlib.contextmanager
def verifier(old_python, directory):
    """Starts the two warm processes, and yields a `Verifier` with its files in `directory`."""
    probe, kept = directory / "probe.pyz", directory / "kept"
    recording.write_recorder(probe)
    sides = (([old_python], [kept]), (comparing.under_legacy([], "1.15").python, []))
    with contextlib.ExitStack() as stack:
        servers, clients = [], []
        for python, store in sides:
            name = f"harness-test-{uuid.uuid4()}"
            server = subprocess.Popen(
                [*python, JOBS / "server.py", name, probe, *store],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"},
            )
            servers.append(stack.enter_context(server))
            clients.append([sys.executable, "-IS", str(JOBS / "client.py"), name])
        for server in servers:
            assert b"ready\n" in server.stdout, "a server has ended while importing TensorFlow"
        yield Verifier(directory, *clients)


@dataclass(frozen=True)
class Fault:
    """A change to a job's settings, and what the outcome must say about it.

    Attributes:
        job: The script's name.
        settings: What is changed under harness.
        update: The first update that differs, or None if the replay hides the fault.
        variables: A pattern for exactly the variables that differ in that update, or in their first
            values. Without it, the fault reaches nearly all.
        code: Text from the script's line at which the two sides part.
        words: Text that the findings hold.
    """

    job: str
    settings: dict
    update: int | None
    variables: str | None = None
    code: str | None = None
    words: tuple[str, ...] = ()

    def __str__(self):
        return "-".join([self.job, *(f"{name}={x}" for name, x in self.settings.items())])

    def assert_is_found(self, outcome):
        details, findings = outcome.details, "\n".join(outcome.findings)
        assert outcome.verdict is Verdict.DIFFERENT, outcome.summary
        assert details["first_different_update"] == self.update, findings
        assert all(x in findings for x in self.words), findings
        named = {
            x["name"]
            for x in details["variables"]
            if x["is_different"] and self.update in (None, x["update"])
        }
        if self.variables is None:
            assert len(named) > len(details["variables"]) / 2, findings
        else:
            names = (x["name"] for x in details["variables"])
            assert named == {x for x in names if re.fullmatch(self.variables, x)}, findings
        assert not named or any(x in findings for x in named), findings
        op = details["first_different_op"]
        assert bool(op) == bool(self.code), findings
        if op:
            path, number = op["line"].split(":")
            assert Path(path).samefile(JOBS / f"{self.job}.py") and op["line"] in findings
            assert self.code in linecache.getline(path, int(number)), findings


def assert_matches(outcome):
    """Checks that a job without a fault is a match, in which everything was compared."""
    assert outcome.verdict is Verdict.MATCH, (outcome.summary, outcome.findings)
    assert outcome.details["compared_share"] == 1 and not outcome.findings
    assert len(outcome.details["updates"]) == recorder.UPDATES
    assert all(x["loss_error"] is not None for x in outcome.details["updates"])
