"""Saves and restores each rank's iterator, random ops and local variables with a checkpoint.

So a user's ordinary Estimator `model_fn` and `input_fn` resume as if they had never stopped.
"""

import base64
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.checkpoints import rank_states
from harness.checkpoints.rank_states import MAX_ITERATOR_BYTES, RankState
from harness.cluster.base import Cluster
from harness.compat import Session, tf
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import Beginning, DatasetFeed
from harness.data.iterator_state import IteratorState
from harness.data.pipeline import Feed
from harness.errors import op_error_cause
from harness.training.plain.rank_variables import RankVariablesHook
from harness.training.plain.train_op import PlainTrainOp
from harness.training.run_state import RunState

log = logging.getLogger(__name__)

_OTHER_SEED = "the seed has changed"


@dataclass(frozen=True)
class ResumePoint:
    """The state that this rank restores from a checkpoint, besides the chief's variables.

    Attributes:
        beginning: The seed with which to build the training input.
        place: The input's saved position, or None if the input starts from its beginning.
        random_states: The saved state of each random op. It is empty if they start from their
            seeds.
        variables: The serialized values of the rank's local and non-trainable variables, by name.
    """

    beginning: Beginning
    place: RankState | None
    random_states: list[list[int]]
    variables: Mapping[str, bytes]


def find_resume_point(state: RunState, source: InputFn, cluster: Cluster) -> ResumePoint:
    """Returns this rank's input position, random state and variables from the checkpoint.

    If the position cannot be used, as when the seed or the number of ranks has changed, it warns,
    and the input starts from its beginning. Every rank must call it, before the graph is built.

    Args:
        state: The run, and the checkpoint that it starts from, if any.
        source: The user's training `input_fn`, with the flags for resuming it.
        cluster: The ranks.
    """
    step, seed = state.start.step, state.start.seed
    saved, ranks = _receive(state, cluster)
    obstacle = cluster.from_chief(lambda: _change_of_run(state))
    random = saved.random if saved and cluster.rank < ranks and obstacle != _OTHER_SEED else []
    if saved is None:  # The ranks' file is lost, but the step tells how much was read.
        saved = RankState([], seed, step * state.plan.options.gradients.num_accumulation_steps, "")
    if not (obstacle or saved.iterator) and source.replays is False:
        obstacle = "its position was not saved"
    if saved.batches and not obstacle:
        beginning = Beginning(saved.input_seed, saved.keeps_own_stream)
        return ResumePoint(beginning, saved, random, saved.variables)
    if step and saved.batches:
        log.warning("the training input begins again instead of resuming, because %s.", obstacle)
    # Another seed avoids the order that the run has already seen.
    return ResumePoint(Beginning(seed + step), None, random, saved.variables)


class ExactResumeHook(tf.train.SessionRunHook):
    """Restores this rank's iterator and random ops, and collects their state for each checkpoint.

    It must come before the user's hooks. Its attribute `variables` is a second hook, which restores
    the rank's own variables and must come after them.

    Args:
        point: The state to restore, from `find_resume_point`.
        source: The user's training `input_fn`, with the flags for saving and resuming it.
        cluster: The ranks.
        feed: The tensors and the iterator of that input.
        train_op: The model's wrapped train op, which knows its random ops and untrained variables.
        threads: The rank's number of compute threads, for the input pipeline.
    """

    def __init__(
        self,
        point: ResumePoint,
        source: InputFn,
        cluster: Cluster,
        feed: Feed,
        train_op: PlainTrainOp,
        threads: int,
    ) -> None:
        self._point, self._source, self._cluster = point, source, cluster
        self._parts, self._random_ops = train_op.parts, train_op.random_ops
        self.variables = RankVariablesHook(train_op.untrained, point.variables, cluster)
        self._feed = feed if isinstance(feed, DatasetFeed) else None
        self._initializer, self._can_save, self._is_whole = feed.initializer, source.is_saved, True
        self._is_probed = self._is_in_update = self._has_replayed = False
        if kinds := ", ".join(sorted(self._random_ops.unsaved)):
            log.warning(
                "the state of the random op(s) %s cannot be saved, so they will give other "
                "values in a resumed run than in an uninterrupted one.",
                kinds,
            )
        if self._feed is None:
            self._give_up("it returns tensors, and not a Dataset")
            return
        self._state = IteratorState(self._feed, threads)
        self._initializer = self._state.initializer

    @property
    def was_replayed_to_its_end(self) -> bool:
        """Whether a resumed run skipped the batches it had trained on, and the input then ended.

        No update was made in that case, and the caller should restart the input from its beginning.
        """
        return self._has_replayed and self._is_in_update

    def after_create_session(self, session: Session, coord: Any) -> None:
        self._random_ops.start(session, self._point.random_states)
        session.run(self._initializer)
        place, self._batches = self._point.place, 0
        self._fingerprint = self._feed.graph.fingerprint(session) if self._feed else ""
        if place is None:
            return
        obstacle = self._shared(self._why_unreachable(place))
        if obstacle := obstacle or self._shared(self._go_to(place, session)):
            log.warning(
                "the training input begins again instead of resuming, because %s.", obstacle
            )
            session.run(self._initializer)
        else:
            self._has_replayed = not all(self._cluster.gather(bool(place.iterator)))
            self._batches = place.batches

    def before_run(self, run_context: Any) -> None:
        self._is_in_update = True

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._is_in_update = self._has_replayed = False
        self._batches += self._parts
        if not self._is_probed:  # So that the log says now what a resume would lack.
            self._is_probed = True
            self._iterator(run_context.session)

    def collect(self, session: Session) -> list[RankState]:
        """Returns the ranks' iterator, random and variable states, to be saved with a checkpoint.

        The chief gets those of all ranks, and the others get only their own. Every rank must call
        it, between two weight updates.
        """
        # Only the end of the input cuts an update short. The next launch then makes a new pass.
        iterator = b"" if self._is_in_update else self._iterator(session)
        random = self._random_ops.states(session)
        own = RankState(
            random,
            self._point.beginning.seed,
            0 if self._is_in_update else self._batches,
            self._fingerprint,
            iterator,
            self.variables.collect(session),
            self._point.beginning.keeps_own_stream,
        )
        states = [own]
        for rank in range(1, self._cluster.size):
            received = _pass_on(own, rank, self._cluster)
            states += [received] * self._cluster.is_chief
        return states

    def _shared(self, obstacle: str | None) -> str | None:
        return next(filter(None, self._cluster.gather(obstacle)), None)

    def _why_unreachable(self, place: RankState) -> str | None:
        if self._feed is None:
            return "it is not a Dataset"
        if place.fingerprint not in ("", self._fingerprint):
            return "its pipeline or its files have changed since the checkpoint"
        return None

    def _go_to(self, place: RankState, session: Session) -> str | None:
        """Moves the training iterator to `place`, this rank's state from the checkpoint.

        It restores the saved iterator, or else reads and discards the batches that were trained on.
        It returns None on success, or else the reason for the failure, as a clause for a warning.
        """
        if not place.iterator:
            return self._replay(place.batches, session)
        try:
            self._state.restore(session, place.iterator)
            has_more = session.run(self._state.has_more)  # That uses up a batch.
            self._state.restore(session, place.iterator)
        except tf.errors.OpError as error:
            if self._source.replays is False:
                return f"TensorFlow cannot restore it ({op_error_cause(error.message)})"
            session.run(self._initializer)
            return self._replay(place.batches, session)
        return None if has_more else "it had ended"

    def _replay(self, batches: int, session: Session) -> str | None:
        log.info(
            "Reading and discarding the %d batches that were already trained on. To restart the "
            "input instead, pass --noreplay_input.",
            batches,
        )
        for _ in range(batches):
            self._cluster.note_progress("reading its input up to the checkpoint")
            if not session.run(self._state.has_more):
                return "it had ended"
        return None

    def _iterator(self, session: Session) -> bytes:
        if not self._can_save:
            return b""
        try:
            content = self._state.save(session, self._is_whole)
        except tf.errors.OpError as error:
            cause = op_error_cause(error.message)
            if not self._is_whole or self._source.replays:
                return self._give_up(cause)
            self._is_whole = False
            if content := self._iterator(session):
                log.warning(
                    "a resumed run keeps its position in %s, but not the state of its functions, "
                    "such as random ops in Dataset.map (%s). To resume bit for bit, use "
                    "stateless ops in the pipeline, or add --replay_input.",
                    *(self._source.flag, cause),
                )
        if len(content) > MAX_ITERATOR_BYTES:
            return self._give_up(f"its buffers hold over {MAX_ITERATOR_BYTES >> 20} MB")
        return content

    def _give_up(self, cause: str) -> bytes:
        if self._can_save:
            problem = f"the position in {self._source.flag} cannot be saved ({cause})"
            if self._feed is None or self._source.replays is False:
                log.warning(
                    "%s, so a resumed run will read that input from its beginning.", problem
                )
            else:
                log.info(
                    "Note that %s, so a resumed run will read and discard the batches up to that "
                    "position.",
                    problem,
                )
        self._can_save = False
        return b""


def _change_of_run(state: RunState) -> str | None:
    """Returns why a resumed run cannot continue the checkpoint's sequence of batches, or None.

    The reason is a clause for a warning: the checkpoint has no data position, or the seed or the
    number of ranks has changed. Only the chief has the information, so call it there.
    """
    earlier = state.finder.earlier
    if earlier is None:
        return "the checkpoint has no data position"
    if earlier.seed != state.start.seed:
        return _OTHER_SEED
    # The batches of one rank are not those of the same rank among more.
    is_same = earlier.settings.get("ranks") == state.manifest.settings["ranks"]
    return None if is_same else "the number of ranks has changed"


def _receive(state: RunState, cluster: Cluster) -> tuple[RankState | None, int]:
    """Returns this rank's saved `RankState`, and how many ranks the checkpoint has a state for.

    The chief reads the states from the checkpoint of the run `state`, and sends them out, so every
    rank must call it. A rank that the checkpoint has no state for gets the chief's. If there are no
    saved states, the result is (None, 0).
    """
    finder, states = state.finder, []

    def read() -> int:
        if finder.checkpoint and finder.resuming:
            states.extend(rank_states.read(finder.checkpoint.prefix))
        return len(states)

    ranks, own = cluster.from_chief(read), states[0] if states else None
    for rank in range(1, cluster.size if ranks else 0):
        received = _pass_on(states[rank if rank < ranks else 0] if states else None, 0, cluster)
        own = received if rank == cluster.rank else own
    return own, ranks


def _pass_on(state: RankState | None, sender: int, cluster: Cluster) -> RankState:
    """Broadcasts `state` from the rank `sender`, and returns it on every rank.

    Every rank must call it, and the others' `state` is ignored. States are sent one at a time, so
    that only the chief has to hold them all.
    """
    message = None
    if state and cluster.rank == sender:
        message = [state.fields(), [base64.b64encode(x).decode() for x in state.contents()]]
    fields, contents = cluster.gather(message)[sender]
    return RankState.from_parts(fields, list(map(base64.b64decode, contents)))
