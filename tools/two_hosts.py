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
    return bool(shutil.which("ip")) and not subprocess.run(["unshare", "-Urnm", "true"]).returncode


class TwoHosts(contextlib.ExitStack):
    """`disks[n]` is what host n sees at `disk`."""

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
        # Like ssh, it drops its options and the host, and gives the rest to a shell there. That
        # shell gets neither this environment nor a signal that is sent to ssh.
        (self._bin / "ssh").write_text(
            f'#!/bin/sh\nwhile [ "$1" != {ADDRESSES[1]} ]; do shift; done; shift\n'
            'while [ "$1" = -o ]; do shift 2; done\n'
            f'nsenter --target={self._holders[1]} --net --mount env -i PATH="$PATH" sh -c "$*"\n'
        )
        (self._bin / "ssh").chmod(0o755)
        return self

    def on(self, host: int) -> list[str]:
        """What goes before a command that is to run there."""
        target = f"--target={self._holders[host]}"
        return ["nsenter", target, "--user", "--net", "--mount", "--preserve-credentials", "--wd"]

    def on_both(self) -> list[str]:
        """The same for one rank on each."""
        path = f"PATH={self._bin}{os.pathsep}{os.environ['PATH']}"
        places = ("-np", "2", "-H", ",".join(f"{address}:1" for address in ADDRESSES))
        options = ("--gloo", "--disable-cache", "--network-interface", LINK, *places)
        return [*self.on(0), "env", path, "horovodrun", *options]

    def run(self, host: int, line: str) -> None:
        subprocess.run([*self.on(host), *line.split()], check=True)

    def limit(self, bytes_per_second: float) -> None:
        """Slows the link, in each direction."""
        bucket = f"tbf rate {bytes_per_second:.0f}bps burst 256kb limit 64mb"
        for host in (0, 1):
            self.run(host, f"tc qdisc replace dev {LINK} root {bucket}")

    def _hold(self, *command: str) -> None:
        """The namespaces last as long as a `cat`, which ends with its input."""
        holder = subprocess.Popen([*command, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        self.callback(holder.kill)
        assert holder.stdin and holder.stdout
        os.write(holder.stdin.fileno(), b"\n")
        holder.stdout.readline()
        self._holders.append(holder.pid)
