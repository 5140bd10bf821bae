"""Fails the writes of a training run, a record job and an export in turn, as on a full disk.

Each job must go on or end with a clear error, and what was on the disk before must stay whole.
DRILL_WRITES sets how many of each job's writes are tried, and DRILL_SEED chooses them.
"""

import functools
import os
import random
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from benchmarks import synthetic
from benchmarks.processes import in_child
from harness.errors import InputError
from harness.export import manifest
from tests.support.processes import Forked, Result

pytestmark = pytest.mark.faults


class Job(NamedTuple):
    """A job whose writes fail. Its commands are a module and its flags."""

    # Fills the output directory with what an earlier job left there.
    before: Sequence[str]
    command: Sequence[str]
    # Returns what matters in the output directory, as a value that can be compared.
    state: Callable[[], object]
    # Whether a failed job is run again, and must then end like an undisturbed one.
    resumes: bool = False


def print_to(log):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def run(command, out, **env):
    """Runs a job. Its console goes to a file whose path starts with `out`, so that can fail too."""
    log = out.with_suffix(".log")
    status = Forked(*command, env=env, prepare=functools.partial(print_to, log)).result().status
    return Result(status, log.read_text())


def pretraining(inputs):
    (inputs / "records").write_bytes(synthetic.small_records(40))
    files = [f"--{name}_files_dir={inputs / 'records'}" for name in ("input", "eval")]
    flags = [*synthetic.small_job(inputs), *files, "--noamp", "--num_train_steps=6"]
    return ["harness.bert_pretrain", *flags]


def vocabulary(inputs):
    (inputs / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\n")
    return f"--vocab_file={inputs / 'vocab.txt'}"


def training(inputs, out):
    saving = [f"--output_dir={out}", "--save_checkpoints_steps=2", "--keep_checkpoint_max=1"]
    train = [*pretraining(inputs), *saving]
    return Job(
        [*train, "--run_steps=2"],
        [*train, "--do_eval", "--max_eval_steps=1"],
        lambda: [path.read_bytes() for path in out.glob("*.data-*")],
        resumes=True,
    )


def records(inputs, out):
    (inputs / "text.txt").write_text("the cat sat .\na dog ran .\n\n" * 50)
    make = ["harness.bert_data", f"--input_file={inputs / 'text.txt'}", vocabulary(inputs)]
    make += [f"--output_file={out / 'part'}", "--num_shards=3"]
    return Job(
        [*make, "--random_seed=1"],
        make,
        lambda: {path.name: path.read_bytes() for path in out.glob("[!.]*")},
    )


def export(inputs, out):
    saving = [f"--output_dir={inputs / 'run'}", "--save_checkpoints_steps=3"]
    run([*pretraining(inputs), *saving], out).ok()
    flags = [f"--output_file={out / 'model'}", "--format=saved_model", vocabulary(inputs)]

    def source():
        try:
            return manifest.read(out / "model", "")["source"]
        except InputError as error:
            return str(error)

    earlier, later = (f"--checkpoint={inputs}/run/model.ckpt-{step}" for step in (3, 6))
    return Job(["harness.freeze", *flags, earlier], ["harness.freeze", *flags, later], source)


JOBS = {"training": training, "records": records, "export": export}


def fail_in_turn(directory, name, sample, seed):
    """Returns the number of a job's writes, and how many of the `sample` that failed ended it.

    This process must have started with failing_writes.c preloaded, since the jobs inherit that.
    """
    out, saved, trace = (directory / x for x in ("out", "saved", "trace"))
    job = JOBS[name](directory, out)

    def attempt(fail_at):
        shutil.rmtree(out)
        shutil.copytree(saved, out)
        trace.write_text("")
        env = {"DRILL_ROOT": str(out), "DRILL_TRACE": str(trace), "DRILL_FAIL_AT": str(fail_at)}
        return run(job.command, out, **env), trace.read_text().splitlines()

    run(job.before, out).ok()
    shutil.copytree(out, saved)
    old, (undisturbed, writes) = job.state(), attempt(0)
    undisturbed.ok()
    new, ended = job.state(), 0
    assert writes and new != old, "the undisturbed job wrote nothing"
    numbers = random.Random(seed).sample(range(1, len(writes) + 1), min(sample, len(writes)))
    for number in sorted(numbers):
        result, seen = attempt(number)
        ended += result.status != 0
        what = f"write {number}, {seen[number - 1 : number]}:\n{result.output}"
        assert result.status in (0, 1, 2) and "Traceback" not in result.output, what
        assert result.status == 0 or "error: " in result.output, what
        if job.resumes and result.status:
            again = run(job.command, out)
            assert again.status == 0 and "Resuming from" in again.output, what + again.output
        allowed = [new, old] if result.status and not job.resumes else [new]
        is_whole = job.state() in allowed
        assert is_whole, f"something is lost after {what}"
    return len(writes), ended


def check_failing_writes(directory, name, sample, seed):
    """Checks that a job loses nothing when any one of a random `sample` of its writes fails."""
    library, source = directory / "failing_writes.so", Path(__file__).with_name("failing_writes.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    with mock.patch.dict(os.environ, LD_PRELOAD=str(library)):
        writes, ended = in_child(fail_in_turn, directory.resolve(), name, sample, seed)
    print(
        f"{name}: {min(sample, writes)} of {writes} writes failed in turn; {ended} ended the job."
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_failed_write_loses_nothing_and_ends_in_no_traceback(tmp_path, name):
    sample, seed = int(os.getenv("DRILL_WRITES", "30")), int(os.getenv("DRILL_SEED", "0"))
    check_failing_writes(tmp_path, name, sample, seed)
