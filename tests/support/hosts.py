"""Two hosts on one machine: each has a network namespace, and a disk of its own at one path."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.support.processes import Command

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "link0"
_HOLD = ("sh", "-c", "echo ready; exec sleep 900")


class Hosts(contextlib.ExitStack):
    """`disks[n]` is what host n sees at `disk`."""

    def __init__(self, root):
        super().__init__()
        self.disk, self._bin = root / "disk", root / "bin"
        self.disks = [root / "first disk", root / "second disk"]
        for folder in (self.disk, self._bin, *self.disks):
            folder.mkdir()
        self._holders = []

    def __enter__(self):
        if not shutil.which("ip") or subprocess.run(["unshare", "-Urnm", "true"]).returncode:
            pytest.skip("two hosts need iproute2, and the right to make user namespaces")
        self._hold("unshare", "--user", "--map-root-user", "--net", "--mount")
        self._hold(*self.on(0), "unshare", "--net", "--mount")
        self.run(0, f"ip link add {LINK} type veth peer name {LINK} netns {self._holders[1]}")
        for host, address in enumerate(ADDRESSES):
            self.run(host, f"ip address add {address}/24 dev {LINK}")
            for device in ("lo", LINK):
                self.run(host, f"ip link set {device} up")
            subprocess.run(
                [*self.on(host), "mount", "--bind", self.disks[host], self.disk], check=True
            )
        # Like ssh, it drops its options and the host, and gives the rest to a shell there.
        (self._bin / "ssh").write_text(
            f'#!/bin/sh\nwhile [ "$1" != {ADDRESSES[1]} ]; do shift; done; shift\n'
            'while [ "$1" = -o ]; do shift 2; done\n'
            f'exec nsenter --target={self._holders[1]} --net --mount sh -c "$*"\n'
        )
        (self._bin / "ssh").chmod(0o755)
        return self

    def on(self, host):
        target = f"--target={self._holders[host]}"
        return ["nsenter", target, "--user", "--net", "--mount", "--preserve-credentials", "--wd"]

    def run(self, host, line):
        subprocess.run([*self.on(host), *line.split()], check=True)

    def horovodrun(self, *command):
        places = ("-np", 2, "-H", ",".join(f"{address}:1" for address in ADDRESSES))
        options = ("--gloo", "--disable-cache", "--network-interface", LINK, *places)
        env = {"PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}"}
        return Command(*self.on(0), "horovodrun", *options, *command, env=env)

    def _hold(self, *command):
        holder = self.enter_context(Command(*command, *_HOLD))
        holder.wait_for("ready")
        self._holders.append(holder.process.pid)
