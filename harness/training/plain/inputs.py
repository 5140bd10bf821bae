"""Each rank's training and evaluation input for ordinary Estimator code, from its `input_fn`s."""

from typing import Any

from harness.compat import Session, Variable
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import Beginning, evaluation_feed, training_feed
from harness.data.pipeline import Feed
from harness.training.inputs import RankInput
from harness.training.plain.splitting import Split
from harness.training.run_plan import OpenInput
from harness.training.run_state import RunState
from harness.training.workers import Worker


def input_fn_of(records: OpenInput) -> InputFn:
    """Returns the `InputFn` that wraps the user's Estimator `input_fn` for the job input `records`.

    Call it only for a job whose data comes from `input_fn`s, which it asserts.
    """
    assert isinstance(records.source, InputFn)
    return records.source


class TrainingInput(RankInput):
    """This rank's training batches, from the user's Estimator `input_fn` that --input_fn names.

    `ExactResumeHook` initializes and saves its iterator.

    Args:
        state: The run, and the checkpoint that it starts from.
        worker: This rank.
        records: The job's training data, which holds the `input_fn`.
        beginning: The seed with which to build the input pipeline.
    """

    def __init__(
        self, state: RunState, worker: Worker, records: OpenInput, beginning: Beginning
    ) -> None:
        super().__init__(state, worker, records, "train")
        self._beginning = beginning

    def start(self, session: Session) -> None:
        """Does nothing, since `ExactResumeHook` has already initialized or restored the iterator.

        Initializing it again, as the base class does, would lose its restored position.
        """

    def _feed(self) -> Feed:
        return training_feed(input_fn_of(self.records), self._worker.cluster, self._beginning)


class EvaluationInput(RankInput):
    """This rank's evaluation batches, from the user's `input_fn` that --eval_input_fn names.

    The batches are split among the ranks if no metric would change. Otherwise each rank reads all.
    """

    def metric_sums(self, spec: Any, update: Any) -> list[Variable]:
        source, cluster = input_fn_of(self.records), self._worker.cluster
        self._split = Split(source, self.feed, spec, update, cluster)
        return self._split.sums

    def rewind(self, session: Session) -> bool:
        feeds = self._split.feeds(session)
        session.run(self.feed.initializer, feeds)
        return bool(feeds)

    def _feed(self) -> Feed:
        return evaluation_feed(
            input_fn_of(self.records),
            self._state.plan.options.max_eval_steps,
            may_repeat=self.role != "eval",
            seed=self._state.start.seed,
            threads=self._worker.compute_options.threads,
        )
