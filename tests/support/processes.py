"""Starts our programs as real processes."""

import contextlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PATIENCE = 240

# Children of this server are spared the seconds that importing TensorFlow takes.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["harness.training.runner", "harness.training.trainer"])


@dataclass
class Result:
    status: int
    output: str

    def ok(self):
        assert self.status == 0, self.output
        assert "Traceback" not in self.output, self.output
        return self

    def fails(self, *phrases, status=2):
        assert self.status == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.says(*phrases)

    def says(self, *phrases):
        for phrase in phrases:
            assert phrase in self.output, self.output
        return self


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class _Running:
    """On leaving a `with` block, it ends the process and those that it started."""

    def __init__(self):
        self._log = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        self._family = set()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in filter(is_alive, [*self.descendants(), self.process]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._log.close()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))
        return list(self._family)

    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, text, times=1):
        wait_until(lambda: self.output().count(text) >= times or not is_alive(self.process))
        assert self.output().count(text) >= times, self.output()

    def rank(self, number):
        for process in filter(is_alive, self.descendants()):
            is_python = process.cmdline()[0] == sys.executable
            if is_python and process.environ().get("HOROVOD_RANK") == str(number):
                return process
        raise AssertionError(f"rank {number} is not running:\n{self.output()}")

    def result(self):
        with self:
            return Result(self._wait(), self.output())


class Command(_Running):
    def __init__(self, *command, cwd=ROOT, env=None):
        super().__init__()
        with open(self._log.name, "a") as log:
            self._child = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd,
                env={**os.environ, **(env or {})},
            )
        self.process = psutil.Process(self._child.pid)

    def _wait(self):
        return self._child.wait(PATIENCE)


class Forked(_Running):
    """`python -m module arguments`. `prepare` runs first, in the child."""

    def __init__(self, module, *arguments, cwd=ROOT, env=None, prepare=None):
        super().__init__()
        setting = (self._log.name, cwd, {**os.environ, **(env or {})}, prepare)
        self._child = _SERVER.Process(target=_main, args=(module, arguments, *setting))
        self._child.start()
        self.process = psutil.Process(self._child.pid)

    def _wait(self):
        self._child.join(PATIENCE)
        assert self._child.exitcode is not None, f"it hangs:\n{self.output()}"
        return self._child.exitcode


def _main(module, arguments, log, cwd, env, prepare):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if prepare:
        prepare()
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def horovodrun(*arguments, **options):
    """The real launcher. Its own look at TensorFlow is quick here, since that is imported."""
    return Forked("horovod.runner.launch", *arguments, **options)


# Stands in horovodrun's slot: it hands its environment over, and stays until the ranks have ended.
_SLOT = (
    'env -0 > "$0/$HOROVOD_RANK.new"; mv "$0/$HOROVOD_RANK.new" "$0/$HOROVOD_RANK"; exec sleep 999'
)


def forked_ranks(ranks, module, *arguments, apart=False, **options):
    """`horovodrun -np ranks python -m module`, with ranks that have TensorFlow imported already.

    horovodrun assigns the ranks and joins them. For tests of signals and exits, use it directly.
    With `apart`, two ranks take each other for different hosts.
    """
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = ("-H", "localhost:1,127.0.0.1:1") if apart else ()
        slots = ("--gloo", "-np", ranks, *hosts, "sh", "-c", _SLOT, directory)
        launcher = stack.enter_context(horovodrun(*slots, env=options.pop("env", None)))
        paths = [directory / str(rank) for rank in range(ranks)]
        wait_until(lambda: all(map(Path.exists, paths)) or not is_alive(launcher.process))
        assert is_alive(launcher.process), launcher.output()
        started = []
        for path in paths:
            env = dict(pair.split("=", 1) for pair in path.read_text().split("\0") if pair)
            started.append(stack.enter_context(Forked(module, *arguments, env=env, **options)))
        results = [Result(each._wait(), each.output()) for each in started]
    return Result(max(abs(x.status) for x in results), "".join(x.output for x in results))


def python(module, *arguments, **options):
    """Runs a module in a new interpreter."""
    return Command(sys.executable, "-m", module, *arguments, **options).result()
