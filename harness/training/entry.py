"""Everything that can be checked before TensorFlow is imported, and then the runner."""

import contextlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.bundle import Input, Job, Model
from harness.checkpoints import lock
from harness.cli import flagset, run_flags
from harness.cli.flagset import Flags
from harness.cli.run_flags import RunOptions
from harness.cluster import launchers
from harness.cluster.launchers import Launch
from harness.data.corpus import Corpus
from harness.data.damage import DamageBudget
from harness.errors import InputError
from harness.training import host


@dataclass(frozen=True)
class Records:
    corpus: Corpus
    batch_size: int


@dataclass(frozen=True)
class Request:
    """A checked command line."""

    model: Model
    job: Job
    options: RunOptions
    flags: dict[str, Any]
    launch: Launch
    train: Records | None
    eval: Records | None
    damage: DamageBudget


def run(
    model: Model, flags: Flags, hooks: Sequence[Any] = (), log_backends: Sequence[Any] = ()
) -> dict[str, float]:
    """Trains and evaluates as the flags say, and returns the final evaluation's results."""
    request = _check(model, flags)
    is_chief = request.launch.rank == 0
    with lock.exclusive(request.options.output_dir) if is_chief else contextlib.nullcontext():
        host.prepare_process()
        from harness.training import runner

        return runner.run(request, hooks, log_backends)


def _check(model: Model, flags: Flags) -> Request:
    launch = launchers.detect()
    launchers.refuse_tf_config_cluster(launch)
    if launch.size > 1 and importlib.util.find_spec("horovod") is None:
        raise InputError(
            f"{launch.launcher} started {launch.size} ranks, but Horovod is not installed, so "
            "they cannot train as one job. Run 'python -m harness.install_horovod', or start "
            "one process."
        )
    job = model.plan(flags, launch.size)
    options = run_flags.read(flags)
    damage = DamageBudget(options.max_corrupt_records)

    def sample(source: Input | None) -> Records | None:
        if source is None:
            return None
        return Records(Corpus(source.patterns, source.schema, damage), source.batch_size)

    resolved = flagset.resolved(flags)
    return Request(
        model, job, options, resolved, launch, sample(job.train), sample(job.eval), damage
    )
