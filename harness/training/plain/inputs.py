"""The inputs of a plain `model_fn`, whose batches a user's `input_fn` makes in the graph."""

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
    """Returns the user's `input_fn`, which is the source of every input of a plain `model_fn`."""
    assert isinstance(records.source, InputFn)
    return records.source


class TrainingInput(RankInput):
    """This rank's batches of --input_fn. `ExactResumeHook` initializes and saves its iterator."""

    def __init__(
        self, state: RunState, worker: Worker, records: OpenInput, beginning: Beginning
    ) -> None:
        super().__init__(state, worker, records, "train")
        self._beginning = beginning

    def start(self, session: Session) -> None:
        """Does nothing, since initializing the iterator would lose its restored position."""

    def _feed(self) -> Feed:
        return training_feed(input_fn_of(self.records), self._worker.cluster, self._beginning)


class EvaluationInput(RankInput):
    """The batches of --eval_input_fn. They are split among the ranks if no metric would change."""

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
