"""Sets this process up as one rank of a job: joins the other ranks, and picks its device."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.cluster.base import Cluster
from harness.compat import tensorflow, tf
from harness.data.corruption import CorruptRecordLimit
from harness.errors import InputError, os_error_in
from harness.graph_edits.float16 import EmulatedFloat16
from harness.graph_edits.onednn import OneDnnWorkarounds
from harness.graph_edits.rule import Rule
from harness.host import hardware, heap, process
from harness.logs.reporter import Reporter
from harness.training import compute_options, gpus, run_config
from harness.training.compute_options import ComputeOptions, Hardware
from harness.training.resume import describe_changes
from harness.training.run_plan import RunPlan

log = logging.getLogger(__name__)

# Flags that hold no path and may still differ between ranks.
_PER_RANK_FLAGS = {"seed", "intra_op_threads", "verbose_logging", "gpu_id"}


class ModelNeeds(NamedTuple):
    """What setting up a rank must know of the model, before any graph is built.

    Attributes:
        has_long_steps: Whether its training steps are known to be long. If so, Horovod's thread
            polls less often on a CPU, and leaves the cores to the step.
        uses_compute_dtype: Whether the model casts to `Compute.dtype` itself. Otherwise only a
            graph rewrite can lower its precision.
    """

    has_long_steps: bool
    uses_compute_dtype: bool


@dataclass(frozen=True)
class Worker:
    """This process as one rank of the job: its cluster, compute options, session config and log."""

    cluster: Cluster
    compute_options: ComputeOptions
    session_config: tf.ConfigProto
    reporter: Reporter

    def graph_rules(self) -> list[Rule]:
        """Returns the graph edits that this rank needs once a model is built, for `rules.apply`.

        On a CPU, those are the workarounds for oneDNN and any emulation of float16. A GPU needs
        none.
        """
        compute = self.compute_options
        if compute.device != "cpu":
            return []
        emulates = compute.amp_rewrite and compute.precision == "float16"
        return [OneDnnWorkarounds(), *([EmulatedFloat16()] if emulates else [])]

    def report_corrupt_records(self, limit: CorruptRecordLimit) -> None:
        """Logs how many damaged records the ranks have skipped in all, if any.

        `limit` holds the records that this rank has skipped. Every rank must call it.
        """
        everyones = self.cluster.gather(sorted(limit.skipped.copy()))
        if skipped := {tuple(place) for places in everyones for place in places}:
            log.warning("%d damaged record(s) were skipped.", len(skipped))
            self.reporter.skipped_records(len(skipped))


@contextlib.contextmanager
def joined(plan: RunPlan, needs: ModelNeeds, log_backends: Sequence[Any]) -> Iterator[Worker]:
    """Sets this process up as one rank of the job, and yields its `Worker` for the `with` block.

    It connects to the other ranks, if any, picks the device, precision and XLA setting, and checks
    that all ranks were given the same job. Running out of memory in the block raises `InputError`.

    Args:
        plan: The run's job and flags.
        needs: What the kind of model implies for Horovod's settings and the precision.
        log_backends: Further DLLogger backends.
    """
    options, graph = plan.options, plan.job.graph
    batch_size = plan.train.batch_size if plan.train else 0
    gpu_count = gpus.count_usable(options.speed)
    cpu_flops = None if gpu_count else graph.flops_per_example * batch_size
    cluster = _cluster(plan, cpu_flops, needs.has_long_steps)
    gpu = gpus.claim(options.speed, cluster, gpu_count)
    if not gpu_count:
        heap.keep_freed_memory()
    if options.deterministic:
        tensorflow.config.experimental.enable_op_determinism()
    threads = hardware.threads_per_rank(cluster.launch)
    tf32 = gpu is not None and hardware.has_tf32(gpu)
    found = Hardware(gpu_count, hardware.has_bfloat16(), process.uses_onednn(), threads, tf32)
    compute = compute_options.choose(options, found, graph, batch_size, needs.uses_compute_dtype)
    tf.config.experimental.enable_tensor_float_32_execution(compute.uses_tf32)
    config = run_config.session_config(compute, gpu, graph.wants_rewrites)
    reporter = Reporter(plan.job.log_style, options.logs, log_backends)
    with cluster.connected(config, compute.xla), reporter:
        gpus.choose_transport(cluster, config, on_gpu=gpu is not None)
        _require_same_job(plan, cluster, compute)
        try:
            yield Worker(cluster, compute, config, reporter)
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            # TensorFlow has one kind of error for memory, disks and file descriptors.
            if cause := os_error_in(error):
                raise cause from None
            raise InputError(
                "the job ran out of memory. Lower the batch size, and raise "
                "--num_accumulation_steps to keep the global batch."
            ) from None


def _cluster(plan: RunPlan, cpu_flops: float | None, has_long_steps: bool) -> Cluster:
    ranks, launch = plan.options.ranks, plan.launch
    if launch.size == 1:
        return Cluster(launch)
    if ranks.uses_smdistributed:
        from harness.cluster.smdistributed_backend import SmdistributedCluster

        return SmdistributedCluster(launch, ranks.rank_timeout_secs)
    from harness.cluster.horovod_backend import HorovodCluster, configure
    from harness.cluster.rendezvous import joining

    timeout = ranks.rank_timeout_secs
    launch = joining.prepare_gloo(launch, timeout)
    configure(os.environ, timeout, plan.options.deterministic, cpu_flops, has_long_steps)
    # Each packet would wake Horovod's threads, which take the core from a long step.
    shares_cores = cpu_flops is not None and launch.spans_hosts and has_long_steps
    with process.batch_scheduling() if shares_cores else contextlib.nullcontext():
        return HorovodCluster(launch, timeout, ranks.use_adasum)


def _require_same_job(plan: RunPlan, cluster: Cluster, compute: ComputeOptions) -> None:
    """Raises `InputError` if the ranks' flags or configs differ, which would make them hang.

    It also compares the precision in `compute`, this rank's chosen settings. Every rank must call
    it.
    """
    own = {
        **plan.job.config,
        **plan.job.logged_settings,
        "keep_best": plan.options.checkpoints.keep_best or "unset",
        "precision": compute.precision,
        "gradient callbacks": [len(plan.callbacks.pre), len(plan.callbacks.post)],
        **{
            f"--{name}": value
            for name, value in plan.flags.items()
            if isinstance(value, int | float) and name not in _PER_RANK_FLAGS
        },
    }
    everyone = cluster.gather(own)
    for rank, theirs in enumerate(everyone):
        if changed := describe_changes(everyone[0], theirs):
            raise InputError(
                f"ranks 0 and {rank} were given different jobs: {changed}. "
                "Give every rank the same flags and config, and --num_train_examples if their "
                "files differ."
            )
