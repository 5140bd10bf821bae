"""Makes each weight update look like one `session.run` to a user's Estimator hooks.

An update takes several runs of the session if it has several micro-batches, or if it overflows
float16 and is repeated at a lower loss scale.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from harness.compat import Variable, tf
from harness.errors import InputError
from harness.nn.dependencies import ancestors
from harness.training.hooks.stop_requests import HookWrapper
from harness.training.plain.train_op import PlainTrainOp

# How often an update is made again before its batch is given up. The first has no limit, because
# it has to bring the loss scale down from --init_loss_scale.
_MAX_REPEATS = 8


class WholeUpdatesHook(tf.train.SessionRunHook):
    """Runs each weight update's micro-batches, and repeats an update that has overflowed float16.

    `before_run` runs all micro-batches but the last, which is Estimator's own run. A repeat feeds
    the same batches again, at a lower loss scale. Give Estimator the property `hooks`.

    Args:
        train_op: The wrapped train op of the user's `model_fn`.
        hooks: The hooks that are to see only one run for each update.
    """

    def __init__(self, train_op: PlainTrainOp, hooks: Sequence[Any]) -> None:
        self._train_op, self._held = train_op, [_Held(hook, self) for hook in hooks]
        outcome, graph = train_op.outcome, tf.get_default_graph()
        self._outcome = (outcome.skipped, outcome.step, outcome.loss_scale)
        self._inputs = {
            x.name for op in ancestors(x.op for x in train_op.batch) for x in op.outputs
        }
        # Each batch is fetched, so that it can be fed to a repeat in place of the next one.
        self._batch = [x for x in train_op.batch if train_op.may_repeat and graph.is_feedable(x)]
        early = train_op.written_early
        self._backup = _Backup(early, "before_update") if early else None
        once = train_op.written_once_an_update
        self._undo = _Backup(once, "before_micro_batch") if once else None
        self._batches: list[dict[Any, Any]] = []
        self.repeats = 0

    @property
    def hooks(self) -> list[Any]:
        """The hooks to give Estimator: the wrapped ones, then this, which needs their feeds."""
        return [*self._held, self]

    def before_run(self, run_context: Any) -> Any:
        session, train_op = run_context.session, self._train_op
        if not self.repeats:
            self._batches = [{} for _ in range(train_op.parts)]
            if self._backup:
                session.run(self._backup.take)
            if train_op.may_repeat:
                self._random_states = train_op.random_ops.states(session)
        feeds = {key: value for hook in self._held for key, value in hook.feeds.items()}
        self._fetched = [tensor for tensor in self._batch if tensor not in feeds]
        if train_op.parts > 1:
            self._refuse_fed_batches(feeds)
        if self._undo:
            session.run(self._undo.take)
        for part, batch in enumerate(self._batches[:-1]):
            given = {**feeds, **batch, train_op.is_first: part == 0}
            values = session.run([train_op.accumulation, self._fetched], given)[1]
            batch.update(zip(self._fetched, values, strict=True))
            if self._undo:
                session.run(self._undo.restore)
        return tf.train.SessionRunArgs((self._outcome, self._fetched), self._batches[-1])

    def after_run(self, run_context: Any, run_values: Any) -> None:
        (skipped, step, scale), values = run_values.results
        session, train_op = run_context.session, self._train_op
        if skipped and self._backup:
            session.run(self._backup.restore)
        may_fit = train_op.may_repeat and scale > 1 and (step == 0 or self.repeats < _MAX_REPEATS)
        if skipped and may_fit:
            self.repeats += 1
            self._batches[-1] = dict(zip(self._fetched, values, strict=True))
            train_op.random_ops.start(session, self._random_states)
            return
        self.repeats = 0
        for hook in self._held:
            hook.finish()

    def _refuse_fed_batches(self, feeds: dict[Any, Any]) -> None:
        for key, value in feeds.items():
            if (name := getattr(key, "name", key)) in self._inputs and np.ndim(value):
                raise InputError(
                    f"--num_accumulation_steps: a hook feeds the input {name} once an update, so "
                    "every micro-batch would be the same. Have the input_fn return a Dataset, or "
                    "remove --num_accumulation_steps."
                )


class _Held(HookWrapper):
    """Wraps `hook` so that it sees a weight update as one run, even if an overflow repeats it.

    The hook gets only the first `before_run`, and gets `after_run` only when `finish` is called.
    `updates` is the hook that repeats updates and makes that call.
    """

    def __init__(self, hook: Any, updates: WholeUpdatesHook) -> None:
        self._hook, self._updates = hook, updates
        self.feeds: dict[Any, Any] = {}

    def before_run(self, run_context: Any) -> Any:
        if not self._updates.repeats:
            self._request = self._hook.before_run(run_context)
            self.feeds = (self._request and self._request.feed_dict) or {}
        return self._request

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._last_run = (run_context, run_values)

    def finish(self) -> None:
        """Calls the wrapped hook's `after_run` with the results of the update's last run."""
        self._hook.after_run(*self._last_run)


class _Backup:
    """Holds two ops: `take` copies the values of `variables`, and `restore` assigns them back.

    They undo the writes of a micro-batch or of a skipped update. `scope` is the prefix of the
    copies' names, and must differ between backups.
    """

    def __init__(self, variables: Sequence[Variable], scope: str) -> None:
        takes, restores = [], []
        for number, variable in enumerate(variables):
            dtype, name = variable.dtype.base_dtype, f"{scope}/{number}"
            copy = tf.raw_ops.VarHandleOp(dtype=dtype, shape=variable.shape, shared_name=name)
            value = variable.value()
            if variable.op.type == "VariableV2":  # This kind is updated in place.
                value = tf.raw_ops.DeepCopy(x=value)
            takes.append(tf.raw_ops.AssignVariableOp(resource=copy, value=value))
            restores.append(variable.assign(tf.raw_ops.ReadVariableOp(resource=copy, dtype=dtype)))
        self.take, self.restore = tf.group(takes), tf.group(restores)
