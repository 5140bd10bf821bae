"""One rank of a running job: what training and evaluation both stand on."""

import contextlib
import functools
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoints.manifest import Manifest
from harness.cluster.base import Cluster
from harness.compat import estimator, tf
from harness.data import pipeline
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import evaluation_feed, training_feed
from harness.data.reader import Reader
from harness.data.streams import Batches, Position, Share, repeating_first
from harness.reporting.reporter import Reporter
from harness.training import run_config
from harness.training.context import Role, StepContext
from harness.training.entry import Records, Request
from harness.training.start import Origin, Start
from harness.training.tuning import Tuning

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    request: Request
    cluster: Cluster
    tuning: Tuning
    session_config: tf.ConfigProto
    origin: Origin
    start: Start
    manifest: Manifest
    reporter: Reporter

    @property
    def final_step(self) -> int:
        """Where the whole job ends."""
        return self.request.options.num_train_steps - self.start.offset

    @property
    def last_step(self) -> int:
        """Where this start ends."""
        cap = self.request.options.run_steps
        return self.final_step if cap is None else min(self.final_step, self.start.step + cap)

    def estimator(self, model_fn: Any, scratch_dir: Path) -> Any:
        seed, rank = self.start.seed, self.cluster.rank
        config = run_config.run_config(self.session_config, seed, rank, scratch_dir)
        return estimator.Estimator(model_fn, config=config)

    def call_model(self, features: Any, mode: str, context: StepContext) -> Any:
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, use_resource=True):
            return self.request.job.model_fn_builder()(features, None, mode, {"context": context})

    def open_log(self) -> None:
        manifest = self.manifest
        run = {"attempt": manifest.attempt, "start_step": self.start.step, "seed": manifest.seed}
        self.reporter.open({**manifest.flags, **manifest.settings, **manifest.versions, **run})

    def training_reader(self, records: Records, lookahead: int) -> Reader:
        source, start = records.source, self.start
        share = self._share(records)
        if saved := start.positions.get(source.fingerprint):
            position = Position(*saved)
        else:
            # Counting epochs from the step avoids an order that the run has already seen.
            position = Position(start.seed, epoch=start.step)
            if start.step:
                cause = "the files have changed" if start.positions else "none was saved"
                log.warning("no data position to resume (%s), so a new epoch begins.", cause)
        # Reading past the last step could wait for a pass of a pipe that never comes.
        needed = (self.last_step - start.step) * self.request.options.num_accumulation_steps

        def batches() -> Batches:
            stream = source.training_batches(position, records.batch_size, share)
            stream = repeating_first(stream) if records.wanted.repeats_first_batch else stream
            with contextlib.closing(stream):
                # An update that overflows is made again, from more batches.
                yield from itertools.islice(stream, None if self.tuning.loss_scaling else needed)

        return self._filled(Reader(batches, lookahead))

    def evaluation_reader(self, records: Records, role: Role) -> Reader:
        limit = 0 if role == "predict" else self.request.options.max_eval_steps
        batches = (records.batch_size, limit, self._share(records), records.wanted.eval_stride)
        return self._filled(Reader(functools.partial(records.source.evaluation_batches, *batches)))

    def feed(self, reader: Reader, records: Records, role: Role) -> pipeline.Feed:
        if isinstance(source := records.source, InputFn):
            if role == "train":
                return training_feed(source, self.cluster, self.start.seed, self.start.step)
            return evaluation_feed(source, self.request.options.max_eval_steps, role != "eval")
        decoding = None
        if decode := records.wanted.decode:
            budget, threads = self.request.damage, self.tuning.threads
            decoding = pipeline.Decoding(decode, budget, threads, self.cluster.rank)
        return pipeline.feed(reader, records.source.schema, decoding, role == "train")

    def evaluation_spec(self, feed: pipeline.Feed, role: Role) -> Any:
        context = StepContext(run_config.compute(self.tuning, training=False), role)
        mode = estimator.ModeKeys.PREDICT if role == "predict" else estimator.ModeKeys.EVAL
        return self.call_model(feed.features, mode, context)

    def _share(self, records: Records) -> Share:
        """Ranks with other files than this one's, as on another host's disk, read apart."""
        own = records.source.fingerprint
        fingerprints = self.cluster.gather(own)
        if (sets := len(set(fingerprints))) > 1:
            log.info("The ranks see %d different sets of files for %s.", sets, records.source.flag)
        return Share(fingerprints[: self.cluster.rank].count(own), fingerprints.count(own))

    def _filled(self, reader: Reader) -> Reader:
        def fill() -> None:
            reader.fill()
            if reader.failure:
                raise reader.failure

        self.cluster.together(fill)
        return reader
