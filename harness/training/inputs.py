"""One rank's share of the job's inputs, from the saved data position to the `input_fn`."""

import contextlib
import functools
import itertools
import logging
from typing import Any

from harness.compat import Tensor
from harness.data import pipeline
from harness.data.balancing import BalancedSource
from harness.data.file_source import FileSource
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import Beginning, evaluation_feed, training_feed
from harness.data.reader import Reader
from harness.data.streams import Batches, Position, Share, Source, repeating_first
from harness.training.context import Role
from harness.training.run_plan import OpenInput
from harness.training.run_state import RunState
from harness.training.workers import Worker

log = logging.getLogger(__name__)


class RankInput:
    """Reads this rank's batches of one input. Every rank makes it at the same moment."""

    def __init__(
        self, state: RunState, worker: Worker, records: OpenInput, role: Role, lookahead: int = 0
    ) -> None:
        self._state, self._worker, self.records, self.role = state, worker, records, role
        self.source = self._training_source() if role == "train" else records.source
        # Only a user's `input_fn` reads it.
        self.beginning = Beginning(state.start.seed)
        share = self._share()
        if role == "train":
            position = self._position()
            self.reader = Reader(lambda: self._training_batches(position, share), lookahead)
        else:
            limit = 0 if role == "predict" else state.plan.options.max_eval_steps
            batches = (records.batch_size, limit, share, records.wanted.eval_stride)
            self.reader = Reader(functools.partial(records.source.evaluation_batches, *batches))
        worker.cluster.together(self._read_ahead)

    def input_fn(self) -> dict[str, Tensor]:
        """For Estimator. It also sets `feed`, whose other tensors the hooks fetch."""
        self.feed = self._feed()
        return self.feed.features

    def saved_position(self, position: list[int]) -> dict[str, Any]:
        """This rank's part of a checkpoint's `positions`, after the batch that had `position`."""
        return {self.source.fingerprint: self.reader.saved_form(position)}

    def _training_source(self) -> Source:
        source, feature = self.records.source, self.records.wanted.balanced_by
        if isinstance(source, FileSource):
            source = source.in_order(
                self._state.plan.options.data_order, self._state.start.positions
            )
        return BalancedSource(source, feature) if feature else source

    def _feed(self) -> pipeline.Feed:
        plan, start, source = self._state.plan, self._state.start, self.records.source
        cluster, compute, trains = (
            self._worker.cluster,
            self._worker.compute_options,
            self.role == "train",
        )
        if isinstance(source, InputFn):
            if trains:
                return training_feed(source, cluster, self.beginning)
            limit, may_repeat = plan.options.max_eval_steps, self.role != "eval"
            return evaluation_feed(source, limit, may_repeat, start.seed, compute.threads)
        decoding = None
        if decode := self.records.wanted.decode:
            decoding = pipeline.Decoding(
                decode, plan.corrupt_records, compute.threads, cluster.rank
            )
        return pipeline.feed(self.reader, source.schema, decoding, trains, compute.device == "gpu")

    def _position(self) -> Position:
        start = self._state.start
        if saved := start.positions.get(self.source.fingerprint):
            # The sharded order has taken its cursors already.
            return Position(*saved) if isinstance(saved[0], int) else Position(start.seed)
        if start.step and not isinstance(self.source, InputFn):
            cause = (
                "the files have changed, or --data_order" if start.positions else "none was saved"
            )
            log.warning("no data position to resume (%s), so a new epoch begins.", cause)
        # Counting epochs from the step avoids an order that the run has already seen.
        return Position(start.seed, epoch=start.step)

    def _training_batches(self, position: Position, share: Share) -> Batches:
        state, records = self._state, self.records
        # Reading past the last step could wait for a pass of a pipe that never comes.
        updates = state.stop_step - state.start.step
        needed = updates * state.plan.options.gradients.num_accumulation_steps
        stream = self.source.training_batches(position, records.batch_size, share)
        stream = repeating_first(stream) if records.wanted.repeats_first_batch else stream
        with contextlib.closing(stream):
            # An update that overflows is made again, from more batches.
            yield from itertools.islice(
                stream, None if self._worker.compute_options.loss_scaling else needed
            )

    def _share(self) -> Share:
        """Ranks with other files than this one's, as on another host's disk, read apart."""
        source, cluster = self.source, self._worker.cluster
        fingerprints = cluster.gather(own := source.fingerprint)
        if (sets := len(set(fingerprints))) > 1:
            log.info("The ranks see %d different sets of files for %s.", sets, source.flag)
        return Share(fingerprints[: cluster.rank].count(own), fingerprints.count(own))

    def _read_ahead(self) -> None:
        self.reader.fill()
        if self.reader.failure:
            raise self.reader.failure
