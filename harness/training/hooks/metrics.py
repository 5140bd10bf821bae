"""`MetricsHook`, which computes evaluation metrics when the batches are split over the ranks."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.cluster.base import Cluster, describe_failure, first_failure
from harness.compat import Session, tf
from harness.data.input import Scorer
from harness.errors import InputError
from harness.logs.clock import Clock, Timing
from harness.logs.style import Lap
from harness.nn import metrics
from harness.training.inputs import RankInput


class MetricsHook(tf.train.SessionRunHook):
    """Computes evaluation metrics over the batches of all ranks.

    At the end of an evaluation it adds up the ranks' metric variables, which must hold sums, and
    stores the metrics in `results`. It is a hook for `Estimator.evaluate`. To evaluate during
    training, call `run` instead.

    Args:
        spec: The model's `EstimatorSpec`.
        data: The input to evaluate on.
        cluster: The ranks.
        directory: Where the input's `Scorer`, which computes further metrics from all predictions,
            may write files. With None it writes none.
        warm_up_batches: How many batches at the start are left out of the timing.
        on_batch: Called with the timing of each batch.
        may_diverge: Whether any metric, including the loss, may be NaN or infinite. Otherwise that
            raises `InputError`.
        may_be_nan: Whether metrics other than the loss may be NaN or infinite.
    """

    def __init__(
        self,
        spec: Any,
        data: RankInput,
        cluster: Cluster,
        directory: Path | None = None,
        warm_up_batches: int = 0,
        on_batch: Callable[[Lap], None] = lambda lap: None,
        may_diverge: bool = False,
        may_be_nan: bool = False,
    ) -> None:
        feed, scorer = data.feed, data.records.wanted.scorer
        self._data, self._cluster, self._on_batch = data, cluster, on_batch
        self._scorer, self._directory = scorer, directory
        pairs = {} if spec.loss is None else {"loss": metrics.mean(spec.loss)}
        pairs.update(spec.eval_metric_ops)
        self._may_diverge, self._may_be_nan = may_diverge, may_be_nan
        self._figures = (feed.examples, feed.wait_seconds, spec.predictions if scorer else {})
        self.names = sorted([*pairs, *(scorer.metric_names if scorer else ())])
        self._values = {name: value for name, (value, _) in pairs.items()}
        self.update = tf.group([update for _, update in pairs.values()])
        self._reset = tf.variables_initializer(tf.get_collection(tf.GraphKeys.METRIC_VARIABLES))
        # Keras lists its metrics' variables in another order in each process.
        self._sums = sorted(data.metric_sums(spec, self.update), key=lambda x: x.op.name)
        self._totals = [tf.placeholder(v.dtype.base_dtype, v.shape) for v in self._sums]
        self._assign_totals = tf.group(list(map(tf.assign, self._sums, self._totals)))
        self.clock = Clock(warm_up_batches)
        self.results: dict[str, float] = {}
        self.timing = Timing()

    def after_create_session(self, session: Session, coord: Any = None) -> None:
        self._batches: list[list[Any]] = []
        self.pictures: list[bytes] = []
        session.run(self._reset)
        # If it is not split, each rank evaluates everything, and the chief's results count.
        self._is_split = self._data.rewind(session)
        self._cluster.note_progress("evaluating", is_first_run=not self.clock.laps)
        self.clock.start()

    def before_run(self, run_context: Any) -> Any:
        return tf.train.SessionRunArgs(self._figures)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        examples, waited, predictions = run_values.results
        clock, number = self.clock, self.clock.laps
        seconds = clock.lap(int(examples), float(waited))
        if clock.is_warm:
            clock.timing.latencies.append(seconds)
        self._on_batch(Lap(number, int(examples) * self._cluster.size, seconds, clock.is_warm))
        self._cluster.note_progress("evaluating")
        if scorer := self._scorer:
            with clock.paused():
                self._batches.append(scorer.rows(predictions))
                if scorer.draw and self._cluster.is_chief:
                    rows = range(min(examples, scorer.pictures - len(self.pictures)))
                    self.pictures += [scorer.draw(predictions, row) for row in rows]

    def end(self, session: Session) -> None:
        self._combine(session, complete=True)

    def run(
        self, session: Session, interrupted: Callable[[], bool], hooks: Sequence[Any] = ()
    ) -> dict[str, float]:
        """Evaluates in an existing session, with the model's `hooks`, and returns the metrics.

        Every rank must call it. `interrupted` is called before each batch, to ask whether to stop
        early. The result is empty if it returned true on any rank.
        """
        for hook in (*hooks, self):
            hook.after_create_session(session, None)
        context = tf.train.SessionRunContext(tf.train.SessionRunArgs(self.update), session)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while not (interrupted() or context.stop_requested):
                self._run_batch(context, (*hooks, self))
        for hook in hooks:
            hook.end(session)
        self._combine(session, complete=not interrupted())
        return self.results

    def _run_batch(self, context: Any, hooks: Sequence[Any]) -> None:
        """Updates the metrics with one batch, and calls `before_run` and `after_run` of `hooks`.

        It imitates a `MonitoredSession`, which cannot wrap an existing session. `context` is the
        `SessionRunContext` that holds the session.
        """
        asked = [hook.before_run(context) or tf.train.SessionRunArgs(None) for hook in hooks]
        fetches = {n: x.fetches for n, x in enumerate(asked) if x.fetches is not None}
        feeds = {key: value for x in asked for key, value in (x.feed_dict or {}).items()}
        results = context.session.run([self.update, fetches], feeds)[1]
        for number, hook in enumerate(hooks):
            hook.after_run(context, tf.train.SessionRunValues(results.get(number), None, None))

    def _combine(self, session: Session, complete: bool) -> None:
        sums = [value.tolist() for value in session.run(self._sums if self._is_split else [])]
        timing = dataclasses.astuple(self.clock.timing)
        part = [describe_failure(self._data.failure), complete, sums, timing]
        failures, completes, all_sums, timings = zip(*self._cluster.gather(part), strict=True)
        if failure := first_failure(failures):
            raise failure
        self.results = {}
        if not all(completes):
            return
        if self._is_split:
            totals = [np.sum(parts, axis=0) for parts in zip(*all_sums, strict=True)]
            session.run(self._assign_totals, dict(zip(self._totals, totals, strict=True)))
        self.results = {name: float(x) for name, x in session.run(self._values).items()}
        if not self._is_split:
            self.results, timings = self._cluster.gather(self.results)[0], timings[:1]
        checked = [x for name, x in self.results.items() if name == "loss" or not self._may_be_nan]
        if not (self._may_diverge or np.isfinite(checked).all()):
            raise InputError(
                f"evaluation gave metrics that are not finite: {self.results}. Evaluate in "
                "float32 (without --amp or --manual_fp16), or evaluate an earlier checkpoint."
            )
        self.timing = Timing.side_by_side([Timing(*timing) for timing in timings])
        if self._scorer:
            self.results.update(self._score(self._scorer))

    def _score(self, scorer: Scorer) -> Any:
        # The ranks took whole batches in turn.
        rounds = itertools.zip_longest(*self._cluster.gather(self._batches), fillvalue=[])
        rows = [row for batches in rounds for batch in batches for row in batch]
        self._batches = []
        return self._cluster.from_chief(lambda: dict(scorer.conclude(rows, self._directory)))
