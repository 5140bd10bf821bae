"""Reads one rank's batches of a job's inputs, starting at the saved data position."""

import abc
import contextlib
import functools
import itertools
import logging
from typing import Any

from harness.compat import Session, Tensor, Variable, tf
from harness.data import pipeline
from harness.data.balancing import BalancedSource
from harness.data.file_source import FileSource
from harness.data.reader import Reader
from harness.data.streams import Batches, Position, Share, Source, repeating_first
from harness.errors import HarnessError
from harness.training.context import Role
from harness.training.run_plan import OpenInput
from harness.training.run_state import RunState
from harness.training.workers import Worker

log = logging.getLogger(__name__)


class RankInput(abc.ABC):
    """The base class of one rank's part of a job's input data. It gives Estimator an `input_fn`.

    All ranks must create it at the same time, because they communicate.

    Args:
        state: The run, and the checkpoint that it starts from.
        worker: This rank.
        records: The data to read, with its batch size.
        role: What the data is for: "train", "validation", "eval" or "predict".
    """

    def __init__(self, state: RunState, worker: Worker, records: OpenInput, role: Role) -> None:
        self._state, self._worker, self.records, self.role = state, worker, records, role

    def input_fn(self) -> dict[str, Tensor]:
        """Builds the input pipeline and returns its features, as Estimator's `input_fn`.

        It also sets `self.feed`, which holds the pipeline's other tensors, such as the data
        position, for the hooks to fetch.
        """
        self.feed = self._feed()
        return self.feed.features

    @property
    def failure(self) -> HarnessError | None:
        """The error that ended reading on this rank, or None.

        It is held here and not raised, so that all ranks can stop together.
        """
        return None

    def start(self, session: Session) -> None:
        """Initializes the iterator for training."""
        session.run(self.feed.initializer)

    def saved_position(self, position: list[int]) -> dict[str, Any]:
        """Returns what a checkpoint stores so that a resumed run continues at `position`.

        `position` is the fetched value of `feed.position`: the place in the data after a batch. The
        result maps the data source's fingerprint to that place.
        """
        return {self.records.source.fingerprint: position}

    def metric_sums(self, spec: Any, update: Any) -> list[Variable]:
        """Returns the metric variables to add up over the ranks at the end of an evaluation.

        Here that is all `METRIC_VARIABLES`. A subclass may choose by `spec`, the model's
        `EstimatorSpec`, and `update`, the op that updates all metrics.
        """
        return list(tf.get_collection(tf.GraphKeys.METRIC_VARIABLES))

    def rewind(self, session: Session) -> bool:
        """Restarts the input for an evaluation.

        Returns True if the batches are split among the ranks, and False if each rank reads them
        all.
        """
        session.run(self.feed.initializer)
        return True

    @abc.abstractmethod
    def _feed(self) -> pipeline.Feed:
        """Builds the input pipeline in the default graph, and returns its output tensors."""


class RecordInput(RankInput):
    """One rank's batches of records, which a `Reader` takes from files, arrays or a pipe.

    For training, it starts at the checkpoint's data position. All ranks must create it at the same
    time.

    Args:
        state: The run, and the checkpoint that it starts from.
        worker: This rank.
        records: The data to read, with its batch size.
        role: What the data is for: "train", "validation", "eval" or "predict".
        lookahead: How many batches to read ahead of training.
    """

    def __init__(
        self, state: RunState, worker: Worker, records: OpenInput, role: Role, lookahead: int = 0
    ) -> None:
        super().__init__(state, worker, records, role)
        self.source = self._training_source() if role == "train" else records.source
        share = self._share()
        if role == "train":
            position = self._position()
            self.reader = Reader(lambda: self._training_batches(position, share), lookahead)
        else:
            limit = 0 if role == "predict" else state.plan.options.max_eval_steps
            batches = (records.batch_size, limit, share, records.wanted.eval_stride)
            self.reader = Reader(functools.partial(records.source.evaluation_batches, *batches))
        worker.cluster.together(self._read_ahead)

    @property
    def failure(self) -> HarnessError | None:
        return self.reader.failure

    def saved_position(self, position: list[int]) -> dict[str, Any]:
        return {self.source.fingerprint: self.reader.saved_form(position)}

    def rewind(self, session: Session) -> bool:
        self.reader.rewind()
        return super().rewind(session)

    def _training_source(self) -> Source:
        source, feature = self.records.source, self.records.wanted.balanced_by
        if isinstance(source, FileSource):
            source = source.in_order(
                self._state.plan.options.data_order, self._state.start.positions
            )
        return BalancedSource(source, feature) if feature else source

    def _feed(self) -> pipeline.Feed:
        compute, decoding = self._worker.compute_options, None
        if decode := self.records.wanted.decode:
            limit, rank = self._state.plan.corrupt_records, self._worker.cluster.rank
            decoding = pipeline.Decoding(decode, limit, compute.threads, rank)
        trains, on_gpu = self.role == "train", compute.device == "gpu"
        return pipeline.feed(self.reader, self.records.source.schema, decoding, trains, on_gpu)

    def _position(self) -> Position:
        start = self._state.start
        if saved := start.positions.get(self.source.fingerprint):
            # In the sharded order, `FileSource.in_order` has already read the saved position.
            return Position(*saved) if isinstance(saved[0], int) else Position(start.seed)
        if start.step:
            cause = (
                "the files have changed, or --data_order has"
                if start.positions
                else "none was saved"
            )
            log.warning(
                "the checkpoint has no data position for this input (%s), so a new epoch begins.",
                cause,
            )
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
        """Returns this rank's index among the ranks that see the same files, and their number.

        Those ranks divide the data among them. A rank with other files, as on another host's disk,
        is not counted. Every rank must call it.
        """
        source, cluster = self.source, self._worker.cluster
        fingerprints = cluster.gather(own := source.fingerprint)
        if (sets := len(set(fingerprints))) > 1:
            log.info("The ranks see %d different sets of files for %s.", sets, source.flag)
        return Share(fingerprints[: cluster.rank].count(own), fingerprints.count(own))

    def _read_ahead(self) -> None:
        self.reader.fill()
        if self.reader.failure:
            raise self.reader.failure
