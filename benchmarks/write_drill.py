"""Fails each write of a training run, a record job and an export in turn, as on a full disk.

python -m benchmarks.write_drill [--sample=N] [--seed=0]

Each job must go on, or end with a clear error, and what was there before must be whole.
"""

import argparse
import importlib
import multiprocessing
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import common
from harness.errors import InputError
from harness.export import manifest
from harness.host import process

_TIMEOUT_SECONDS = 120


class Job(NamedTuple):
    # A module and its flags: first to make what exists before, and then the job to disturb.
    before: Sequence[str]
    command: Sequence[str]
    # What counts of the directory.
    state: Callable[[Path], object]
    # Whether a failed job is run again, and must then end like an undisturbed one.
    resumes: bool = False


def _run(command: Sequence[str], log: Path, **env: str) -> tuple[int | None, str]:
    def child() -> None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        os.environ.update(env)
        sys.argv = list(command)
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)

    started = multiprocessing.get_context("fork").Process(target=child)
    started.start()
    started.join(_TIMEOUT_SECONDS)
    status = started.exitcode
    started.kill()
    return status, log.read_text()


def _jobs(inputs: Path, out: Path) -> dict[str, Job]:
    (inputs / "records").write_bytes(common.small_records(40))
    (inputs / "text.txt").write_text("the cat sat .\na dog ran .\n\n" * 50)
    (inputs / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\n")
    bert = ["harness.bert_pretrain", *common.small_job(inputs), "--noamp", "--num_train_steps=6"]
    bert += [f"--input_files_dir={inputs / 'records'}", f"--eval_files_dir={inputs / 'records'}"]
    _run([*bert, f"--output_dir={inputs / 'run'}", "--save_checkpoints_steps=3"], inputs / "log")
    train = [*bert, f"--output_dir={out}", "--save_checkpoints_steps=2", "--keep_checkpoint_max=1"]
    vocabulary = f"--vocab_file={inputs / 'vocab.txt'}"
    make = ["harness.bert_data", f"--input_file={inputs / 'text.txt'}", vocabulary]
    make += [f"--output_file={out / 'part'}", "--num_shards=3"]
    freeze = [
        "harness.freeze",
        f"--output_file={out / 'model'}",
        "--format=saved_model",
        vocabulary,
    ]

    def exported(directory: Path) -> object:
        try:
            return manifest.read(directory / "model", "")["source"]
        except InputError as error:
            return str(error)

    return {
        "training": Job(
            [*train, "--run_steps=2"],
            [*train, "--do_eval", "--max_eval_steps=1"],
            lambda directory: [path.read_bytes() for path in directory.glob("*.data-*")],
            resumes=True,
        ),
        "records": Job(
            [*make, "--random_seed=1"],
            make,
            lambda directory: {path.name: path.read_bytes() for path in directory.glob("[!.]*")},
        ),
        "export": Job(
            [*freeze, f"--checkpoint={inputs / 'run/model.ckpt-3'}"],
            [*freeze, f"--checkpoint={inputs / 'run/model.ckpt-6'}"],
            exported,
        ),
    }


def drill(name: str, job: Job, out: Path, pick: Callable[[range], Sequence[int]]) -> bool:
    log, trace, saved = (out.with_name(x) for x in ("output", "trace", f"before-{name}"))

    def attempt(fail_at: int) -> tuple[int | None, str, list[str]]:
        shutil.rmtree(out)
        shutil.copytree(saved, out)
        trace.write_text("")
        drilling = {
            "DRILL_ROOT": str(out),
            "DRILL_TRACE": str(trace),
            "DRILL_FAIL_AT": str(fail_at),
        }
        return *_run(job.command, log, **drilling), trace.read_text().splitlines()

    shutil.rmtree(out, ignore_errors=True)
    if _run(job.before, log)[0] != 0:
        sys.exit(f"the {name} job fails by itself:\n{log.read_text()}")
    shutil.copytree(out, saved)
    old, (status, output, writes) = job.state(out), attempt(0)
    if status != 0 or (new := job.state(out)) == old:
        sys.exit(f"the undisturbed {name} job failed, or changed nothing:\n{output}")
    ended = faults = 0
    for number in (chosen := pick(range(1, len(writes) + 1))):
        status, output, seen = attempt(number)
        ended += status != 0
        is_clear = "Traceback" not in output and (
            status == 0 or (status in (1, 2) and "error: " in output)
        )
        if job.resumes and status:
            again, more = _run(job.command, log)
            is_whole = again == 0 and "Resuming from" in more and job.state(out) == new
            output += more
        else:
            is_whole = job.state(out) == new or (status != 0 and job.state(out) == old)
        if not (is_clear and is_whole):
            faults += 1
            print(f"FAULT at write {number}, {seen[number - 1 : number]}, status {status}:")
            print(output[-1500:])
    print(
        f"{name}: {len(chosen)} of {len(writes)} writes failed in turn; {ended} ended the job, "
        f"{len(chosen) - ended} did not; {faults} fault(s).",
        flush=True,
    )
    return not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="Writes to fail in each job. Default: all.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        if "failing_writes" not in os.environ.get("LD_PRELOAD", ""):
            library, source = (
                scratch / "failing_writes.so",
                Path(__file__).with_name("failing_writes.c"),
            )
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
            again = [sys.executable, "-m", "benchmarks.write_drill", *sys.argv[1:]]
            sys.exit(
                subprocess.run(again, env={**os.environ, "LD_PRELOAD": str(library)}).returncode
            )
        process.prepare()
        process.hide_gpus()
        importlib.import_module("harness.training.trainer")  # Once, for all the forked jobs.
        rng, out = random.Random(arguments.seed), scratch / "out"

        def pick(numbers: range) -> Sequence[int]:
            return sorted(rng.sample(numbers, min(arguments.sample or len(numbers), len(numbers))))

        results = [drill(name, job, out, pick) for name, job in _jobs(scratch, out).items()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
