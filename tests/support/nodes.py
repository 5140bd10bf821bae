"""The machines of a cluster, as namespaces of this one. Real Slurm and sshd run in them."""

import contextlib
import os
import shutil
import subprocess

import psutil
import pytest

from tests.support.processes import Command, wait_until

# What a node writes in /etc, /run and root's .ssh stays in that node.
_PRIVATE_FILES = """
mount -t tmpfs node /run
mkdir -p /run/upper /run/work /run/sshd /run/munge /run/home
mount -t overlay node -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work /etc
rm -f /etc/ssh/ssh_host_* /etc/hosts /etc/resolv.conf
sed -i '/^root:/s#:/root:#:/run/home:#' /etc/passwd
ip link set lo up
"""


def require(*programs):
    missing = [name for name in ("ip", *programs) if not shutil.which(name)]
    if missing or os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip(f"this needs root, and {', '.join(('ip', *programs))}")


class Node:
    """It has its own network, mounts, host name and processes. Closing it ends them all."""

    def __init__(self, name):
        self.name = name
        namespaces = ("--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc")
        # The shell is process 1, and so collects orphans. It ends with its input.
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, "--kill-child", "bash", "-c", "echo; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.shell(f"{_PRIVATE_FILES}\nhostname {name}")

    def start(self, *command, env=None):
        """The command runs as the one child of the process that this starts."""
        enter = ("nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--pid", "--wd")
        return Command(*enter, *command, env={"HOME": "/run/home", **(env or {})})

    def shell(self, script, env=None):
        return self.start("sh", "-ec", script, env=env).result().ok().output

    def path(self, name):
        """One of its files, as seen from outside."""
        return f"/proc/{self.pid}/root{name}"

    def processes(self):
        own = os.readlink(f"/proc/{self.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/pid") == own)
        return [process for process in found if process.pid != self.pid]

    def close(self):
        self._holder.stdin.close()
        self._holder.wait()
        self._holder.stdout.close()


class Network(contextlib.ExitStack):
    """Nodes that reach each other through eth0, by these names, and reach nothing else."""

    def __init__(self, *names):
        super().__init__()
        self.addresses = {name: f"10.78.0.{number}" for number, name in enumerate(names, 1)}
        self._switch, self._links = self._opened("switch"), 0
        self._switch.shell("ip link add bridge0 type bridge; ip link set bridge0 up")

    def add(self, name):
        """A node that has been closed can be added again, as its replacement."""
        node, self._links = self._opened(name.partition(".")[0]), self._links + 1
        link, number = f"link{self._links}", self.addresses[name].rpartition(".")[2]
        ends = f"{link} netns {self._switch.pid} type veth peer name eth0 netns {node.pid}"
        subprocess.run(["ip", "link", "add", *ends.split()], check=True)
        self._switch.shell(f"ip link set {link} master bridge0 up")
        hosts = "".join(f"{x} {n} {n.partition('.')[0]}\n" for n, x in self.addresses.items())
        node.shell(
            f"ip link set eth0 address 02:00:00:00:00:0{number} up\n"
            f"ip address add {self.addresses[name]}/24 dev eth0\n"
            f"echo '127.0.0.1 localhost\n{hosts}' > /etc/hosts"
        )
        wait_until(lambda: "LOWER_UP" in node.shell("ip link show eth0"))
        return node

    def _opened(self, name):
        node = Node(name)
        self.callback(node.close)
        return node
