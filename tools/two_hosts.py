"""Two hosts on one machine: each has a network namespace, and a disk of its own at one path."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINK = "link0"
NEEDS = "two hosts need iproute2, and the right to make user namespaces"


def are_possible() -> bool:
    """Returns whether this machine has `ip` and allows the namespaces that `TwoHosts` needs."""
    return bool(shutil.which("ip")) and not subprocess.run(["unshare", "-Urnm", "true"]).returncode


class TwoHosts(contextlib.ExitStack):
    """A context manager that simulates two hosts, joined by a network link, under `root`.

    Both have a directory at the path `disk`. What host n sees there is `disks[n]` on this machine.
    """

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.disk, self._bin = root / "disk", root / "bin"
        self.disks = [root / "first disk", root / "second disk"]
        for folder in (self.disk, self._bin, *self.disks):
            folder.mkdir()
        self._holders: list[int] = []

    def __enter__(self) -> "TwoHosts":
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
        # This stand-in for ssh drops its options and the host, and gives the rest to a shell on
        # host 1. As with ssh, that shell gets neither this environment nor signals.
        (self._bin / "ssh").write_text(
            f'#!/bin/sh\nwhile [ "$1" != {ADDRESSES[1]} ]; do shift; done; shift\n'
            'while [ "$1" = -o ]; do shift 2; done\n'
            f'nsenter --target={self._holders[1]} --net --mount env -i PATH="$PATH" sh -c "$*"\n'
        )
        (self._bin / "ssh").chmod(0o755)
        return self

    def on(self, host: int) -> list[str]:
        """Returns the words to put before a command, to run it on host 0 or 1."""
        target = f"--target={self._holders[host]}"
        return ["nsenter", target, "--user", "--net", "--mount", "--preserve-credentials", "--wd"]

    def on_both(self) -> list[str]:
        """Returns the `horovodrun` command line that starts one rank on each host."""
        path = f"PATH={self._bin}{os.pathsep}{os.environ['PATH']}"
        places = ("-np", "2", "-H", ",".join(f"{address}:1" for address in ADDRESSES))
        options = ("--gloo", "--disable-cache", "--network-interface", LINK, *places)
        return [*self.on(0), "env", path, "horovodrun", *options]

    def run(self, host: int, line: str) -> None:
        """Runs a command on a host, and raises an error if it fails. `line` is split at spaces."""
        subprocess.run([*self.on(host), *line.split()], check=True)

    def limit(self, bytes_per_second: float) -> None:
        """Limits the speed of the link between the hosts, in each direction."""
        bucket = f"tbf rate {bytes_per_second:.0f}bps burst 256kb limit 64mb"
        for host in (0, 1):
            self.run(host, f"tc qdisc replace dev {LINK} root {bucket}")

    def _hold(self, *command: str) -> None:
        """Starts a `cat` in the namespaces that `command` creates, to keep them alive."""
        holder = subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        self.callback(holder.kill)
        assert holder.stdin and holder.stdout
        os.write(holder.stdin.fileno(), b"\n")
        holder.stdout.readline()
        self._holders.append(holder.pid)
