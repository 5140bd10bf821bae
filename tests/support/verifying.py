"""Runs `harness.verify` on a job, as a user would."""

import json

from tests.support.processes import ROOT, Command, python

RECORDINGS = ROOT / "tests/stored/recordings/v1"


class Verification:
    """The result of one command, with its JSON file as `report`."""

    def __init__(self, *arguments, cwd, env=None):
        self.result = python("harness.verify", *arguments, cwd=cwd, env=env)
        path = cwd / "verified/verify.json"
        self.report = json.loads(path.read_text()) if path.exists() else None

    def gives(self, verdict, *phrases):
        assert self.report and self.report["verdict"] == verdict, self.result.output
        assert self.result.status == int(verdict != "match"), self.result.output
        self.result.says(verdict.upper(), *phrases)
        return self

    def variables(self, is_different):
        return {x["name"] for x in self.report["variables"] if x["is_different"] == is_different}


def run_alone(*command, cwd):
    """Runs a command that cannot import harness."""
    return Command(*command, cwd=cwd, env={"PYTHONPATH": ""}).result()
