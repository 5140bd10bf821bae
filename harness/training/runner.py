"""The one runner: join the ranks, find the start, train, evaluate."""

import contextlib
import dataclasses
import functools
import logging
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

from harness.bundle import Export, Found, NoInferenceGraph
from harness.checkpoints.loading import read_manifest
from harness.checkpoints.manifest import Manifest
from harness.cluster.base import Cluster
from harness.compat import enable_op_determinism, tf
from harness.errors import InputError
from harness.export import saved_model
from harness.reporting.reporter import RESULTS_NAME, Reporter
from harness.training import host, run_config, tuning, watching
from harness.training.entry import Records, Request, uses_smdistributed
from harness.training.evaluator import Evaluator
from harness.training.rank import Rank
from harness.training.start import Origin, Start, describe_changes
from harness.training.trainer import Trainer
from harness.version import __version__

log = logging.getLogger(__name__)

# Flags that hold no path and may still differ between ranks.
_PER_RANK_FLAGS = {"seed", "intra_op_threads", "verbose_logging", "gpu_id"}


def run(request: Request, hooks: Sequence[Any], log_backends: Sequence[Any]) -> dict[str, float]:
    options, job = request.options, request.job
    gpus = 0 if options.cpu else len(tf.config.experimental.list_physical_devices("GPU"))
    flops = (job.train_flops_per_example or 0) * (request.train.batch_size if request.train else 0)
    cluster = _join(request, cpu_flops=None if gpus else flops)
    hardware = _prepare_hardware(request, cluster, gpus)
    chosen = tuning.choose(options, hardware, flops, job)
    gpu_id = cluster.launch.local_rank if cluster.size > 1 else options.gpu_id
    config = run_config.session_config(chosen, gpu_id, hardware.gpus, job.wants_rewrites)
    reporter = Reporter(job.log_style, options, log_backends)

    with cluster.connected(config), contextlib.closing(reporter), _explaining_memory():
        _require_same_job(request, cluster, chosen)
        results: dict[str, float] = {}
        for origin in watching.origins(job.watch, options, cluster):
            adapted = _adapted(request, cluster, origin)
            settings = _settings(adapted, cluster, chosen)
            start = _survey(adapted, cluster, origin)
            manifest = _manifest(adapted, start, settings)
            results = _work(
                Rank(adapted, cluster, chosen, config, origin, start, manifest, reporter), hooks
            )
        return results


def _work(rank: Rank, hooks: Sequence[Any]) -> dict[str, float]:
    request, options, start = rank.request, rank.request.options, rank.start
    step = _train(rank, request.train, hooks) if request.train else start.step
    results = _evaluate(rank, request.eval, step) if request.eval and options.do_eval else {}
    if request.predict and options.do_predict:
        results = {**Evaluator(rank, request.predict, "predict").evaluate(), **results}
    for export in request.exports:
        rank.cluster.from_chief(functools.partial(_export, rank, export, step > start.step))
    _report_damage(rank)
    return results


def _survey(request: Request, cluster: Cluster, origin: Origin) -> Start:
    return Start(**cluster.from_chief(lambda: vars(origin.survey(request.model.name, request.job))))


def _adapted(request: Request, cluster: Cluster, origin: Origin) -> Request:
    found = cluster.from_chief(lambda: (chosen := origin.find()) and vars(chosen))
    return cluster.together(lambda: request.adapted(found and Found(**found)))


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError):
        raise InputError(
            "the job ran out of memory. Lower the batch size, and raise "
            "--num_accumulation_steps to keep the global batch."
        ) from None


def _join(request: Request, cpu_flops: float | None) -> Cluster:
    if request.launch.size == 1:
        return Cluster(request.launch)
    options, launch = request.options, request.launch
    if uses_smdistributed(options):
        from harness.cluster.smdistributed_backend import SmdistributedCluster

        return SmdistributedCluster(launch, options.rank_timeout_secs)
    from harness.cluster.horovod_backend import HorovodCluster, configure

    configure(os.environ, options.rank_timeout_secs, options.deterministic, cpu_flops)
    return HorovodCluster(launch, options.rank_timeout_secs, options.use_adasum)


def _prepare_hardware(request: Request, cluster: Cluster, gpus: int) -> tuning.Hardware:
    if 0 < gpus <= request.options.gpu_id:
        raise InputError(f"--gpu_id={request.options.gpu_id}: the GPUs here are 0 to {gpus - 1}.")
    if not gpus:
        host.keep_freed_memory()
    if request.options.deterministic:
        enable_op_determinism()
    threads = host.threads_per_rank(cluster.launch)
    return tuning.Hardware(gpus, host.has_bfloat16(), host.uses_onednn(), threads)


def _settings(request: Request, cluster: Cluster, chosen: tuning.Tuning) -> dict[str, Any]:
    settings = {"ranks": cluster.size, **request.job.facts}
    if request.train and request.train.batch_size:
        micro_batches = request.options.num_accumulation_steps * cluster.size
        settings["global_batch"] = request.train.batch_size * micro_batches
    log.info("%s.", ", ".join(f"{key.replace('_', ' ')} {v}" for key, v in settings.items()))
    log.info("%s", tuning.explain(chosen, request.options))
    return {**settings, **vars(chosen)}


def _require_same_job(request: Request, cluster: Cluster, chosen: tuning.Tuning) -> None:
    """Ranks that build different graphs, or stop at different steps, would hang."""
    own = {
        **request.job.config,
        **request.job.facts,
        "keep_best": request.options.keep_best or "unset",
        "precision": chosen.precision,
        "gradient callbacks": [len(request.callbacks.pre), len(request.callbacks.post)],
        **{
            f"--{name}": value
            for name, value in request.flags.items()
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


def _manifest(request: Request, start: Start, settings: dict[str, Any]) -> Manifest:
    return Manifest(
        model=request.model.name,
        config=dict(request.job.config),
        serving=dict(request.job.serving),
        seed=start.seed,
        attempt=start.attempt,
        settings={**settings, "step_offset": start.offset} if start.offset else settings,
        flags=request.flags,
        versions={
            "harness": __version__,
            "tensorflow": tf.__version__,
            "python": platform.python_version(),
        },
    )


def _train(rank: Rank, records: Records, hooks: Sequence[Any]) -> int:
    options, start, now = rank.request.options, rank.start, rank.manifest
    if start.step >= rank.last_step:
        if start.step >= rank.final_step:
            log.info("Training is complete: it ends at step %d.", rank.final_step)
        elif start.step or not options.infers:
            log.info("This start is limited to no steps, so it trains nothing.")
        else:
            raise InputError(
                "this start is limited to no steps, and has nothing to evaluate. Lift that."
            )
        return start.step
    log.info("Seed %d%s.", start.seed, " (drawn)" if options.seed is None else "")
    if earlier := rank.origin.earlier:
        before, after = (
            {**m.flags, **m.settings, **m.versions, "seed": m.seed} for m in (earlier, now)
        )
        if changed := describe_changes(before, after):
            log.warning("changed since the checkpoint: %s.", changed)
    step = Trainer(rank, records, hooks).train()
    if (options.infers or rank.request.exports) and not options.benchmark:
        rank.cluster.from_chief(rank.origin.follow_training)
    return step


def _evaluate(rank: Rank, records: Records, step: int) -> dict[str, float]:
    options = rank.request.options
    subject = {
        "step": step,
        "data": records.source.fingerprint,
        "batches": [records.batch_size, options.max_eval_steps],
        "precision": rank.tuning.precision,
    }
    trained = step > rank.start.step
    results_path = options.output_dir / RESULTS_NAME

    def is_repeat() -> bool:
        same = options.do_train and not trained and subject == rank.start.evaluated
        return same and results_path.exists()

    def record() -> None:
        # Evaluation alone leaves the description of the training as it is.
        if manifest := rank.manifest if trained else read_manifest(options.output_dir):
            dataclasses.replace(manifest, evaluated=subject).write(options.output_dir)
        name = rank.request.job.best_name
        if name and rank.origin.resuming and not rank.origin.store.name_best(name, step):
            log.warning("%s was written by another program, and stays as it is.", name)

    if rank.cluster.from_chief(is_repeat):
        log.info("Its evaluation is in %s.", results_path)
        return {}
    results = Evaluator(rank, records).evaluate()
    if not (options.benchmark or rank.request.job.watch):
        rank.cluster.from_chief(record)
    return results


def _export(rank: Rank, export: Export, trained: bool) -> None:
    checkpoint, options = rank.origin.checkpoint, rank.request.options
    if checkpoint is None or (options.benchmark and options.do_train):
        log.warning("%s is ignored, because this run has no checkpoint to export.", export.flag)
    elif options.do_train and not trained and (found := saved_model.holding(export, checkpoint)):
        log.info("Its SavedModel is in %s.", found)
    else:
        try:
            rank.reporter.exported(saved_model.export(export, checkpoint))
        except NoInferenceGraph as reason:
            if export is rank.request.job.export:  # The user asked for it, and not a platform.
                raise InputError(f"{export.flag}: {reason}. Correct that, or drop it.") from None
            log.warning("%s gets no SavedModel, because %s.", export.flag, reason)


def _report_damage(rank: Rank) -> None:
    own = sorted(rank.request.damage.skipped.copy())
    if skipped := {tuple(place) for places in rank.cluster.gather(own) for place in places}:
        log.warning("%d damaged record(s) were skipped.", len(skipped))
        rank.reporter.skipped_records(len(skipped))
