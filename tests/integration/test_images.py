"""What the container images take in. No test builds one."""

import glob
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.nodes import Network, require
from tests.support.processes import ROOT


def test_the_build_context_has_the_package_and_nothing_else():
    lines = [x for x in (ROOT / ".dockerignore").read_text().splitlines() if not x.startswith("#")]
    assert lines[0] == "*" and all(line.startswith("!") for line in lines[1:])
    taken = {x for line in lines[1:] for x in glob.glob(line[1:], root_dir=ROOT, recursive=True)}
    folders = [ROOT / name for name in ("harness", "models", "flags")]
    needed = {
        os.path.relpath(os.path.join(place, name), ROOT)
        for folder in folders
        for place, _, names in os.walk(folder)
        for name in names
        if "__pycache__" not in place
    }
    assert needed <= taken
    assert {x.partition("/")[0] for x in taken} <= {
        *("LICENSE", "README.md", "deploy", "flags", "harness", "models"),
        *("pyproject.toml", "setup.py"),
    }
    for path in ROOT.glob("deploy/*/Dockerfile"):
        text = path.read_text()
        assert set(re.findall(r"^COPY (deploy\S+)", text, re.MULTILINE)) <= taken
        assert "ssh-keygen" not in text and "/etc/ssh/ssh_host_*" in text


@pytest.mark.parametrize("has_key", [True, False])
def test_sagemakers_hosts_log_in_with_the_jobs_own_key(tmp_path, has_key):
    require("sshd")
    (config := tmp_path / "input/config").mkdir(parents=True)
    (channel := tmp_path / "input/data/ssh_key").mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", channel / "key"], check=True)
    stated = {
        "hyperparameters": {"sagemaker_mpi_enabled": "true"},
        "resourceconfig": {"hosts": ["algo-1", "algo-2"]},
        "inputdataconfig": {"ssh_key": {}} if has_key else {},
    }
    for name, content in stated.items():
        (config / f"{name}.json").write_text(json.dumps(content))
    start = (sys.executable, ROOT / "deploy/sagemaker/start.py")
    env = {"SAGEMAKER_BASE_DIR": str(tmp_path), "TRAINING_JOB_NAME": "job"}
    with Network("algo-1", "algo-2") as network:
        first, second = map(network.add, network.addresses)
        with second.start(*start, "/usr/sbin/sshd", "-De", env=env) as server:
            if has_key:
                server.wait_for("listening")
                client = first.start(*start, "ssh", "algo-2", "echo on $(hostname)", env=env)
                client.result().ok().says("on algo-2")
            else:
                server.result().fails("the channel 'ssh_key'")
                assert "ssh-keygen" in (tmp_path / "output/failure").read_text()
