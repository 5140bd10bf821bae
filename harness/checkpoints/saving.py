"""Writes checkpoints in the background, while training goes on."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from harness.checkpoints import rank_states, stored_names
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.loading import way_back
from harness.checkpoints.manifest import CheckpointState
from harness.checkpoints.rank_states import RankState
from harness.checkpoints.weight_checks import WeightCheck
from harness.compat import Session, Tensor, slice_of, tf
from harness.errors import DISK_FULL, HarnessError, InputError, first_line, raising_os_errors
from harness.graph_edits import onednn
from harness.storage import outputs

log = logging.getLogger(__name__)

# The session's own threads are busy with the training step.
_ON_THIS_THREAD = tf.RunOptions(inter_op_thread_pool=-1)


class BackgroundSaver:
    """Saves the default graph's global variables and tables on a background thread.

    It first takes a snapshot, by assigning each variable to a copy, and the thread writes the
    copies. On a CPU a copy shares the variable's buffer until the next update, so taking the
    snapshot moves no data.

    Args:
        store: The directory to save in.
        scaffold: The Scaffold whose Saver exports the .meta file.
        extras: Further tensors to store in each checkpoint, by name.
    """

    def __init__(
        self, store: CheckpointDir, scaffold: tf.train.Scaffold, extras: Mapping[str, Tensor]
    ) -> None:
        self._store, self._scaffold = store, scaffold
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._meta_graph: bytes | None = None

        self._live_check = WeightCheck({v.op.name: v.value() for v in tf.global_variables()})
        with tf.name_scope("snapshot"), tf.device("/cpu:0"):
            copies, releases, saved, variables = [], [], [], {}
            for number, (name, spec, value, owner) in enumerate(_contents()):
                dtype = value.dtype.base_dtype
                copy = tf.raw_ops.VarHandleOp(
                    dtype=dtype, shape=value.shape, shared_name=f"snapshot/{number}"
                )
                copies.append(tf.raw_ops.AssignVariableOp(resource=copy, value=value))
                releases.append(tf.raw_ops.DestroyResourceOp(resource=copy))
                saved.append((name, spec, tf.raw_ops.ReadVariableOp(resource=copy, dtype=dtype)))
                if owner:
                    variables[owner] = saved[-1][2]
            self._take, self._release = tf.group(copies), tf.group(releases)
            self._check = WeightCheck(variables)
            saved += [(name, "", value) for name, value in extras.items()]
            names, specs, values = map(list, zip(*saved, strict=True))
            self._prefix = tf.placeholder(tf.string, [])
            self._save = tf.raw_ops.SaveV2(
                prefix=self._prefix, tensor_names=names, shape_and_slices=specs, tensors=values
            )

    def begin(self, session: Session) -> float:
        """Records which weights start out non-finite, and returns the trainable weights' L2 norm.

        Call it once, after the variables have been initialized or restored. A later save fails if a
        variable has more NaN or infinite values than it has now.
        """
        # Values that are not finite from the start are deliberate, as in a mask.
        norm, self._non_finite_at_first = self._live_check.measure(session.run)
        return norm

    def start(
        self,
        session: Session,
        step: int,
        state: Callable[[float], CheckpointState],
        ranks: Sequence[RankState] = (),
        aside: str | None = None,
    ) -> None:
        """Takes a snapshot of the variables and starts writing it, after any earlier write ends.

        Training may go on as soon as this returns.

        Args:
            session: The training session.
            step: The global step, which names the checkpoint.
            state: Returns the state to save with the checkpoint, given the norm of the weights.
            ranks: The state of each rank, for a plain `model_fn`.
            aside: A subdirectory to save in instead, so that resuming does not find the checkpoint.
        """
        self.wait()
        session.run(self._take)
        store = CheckpointDir(self._store.path / aside) if aside else self._store
        self._pending = self._writer.submit(self._write, store, session, step, state, ranks)

    def check(self) -> None:
        """Raises the error of the background write if it has failed. Does not wait for it."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the background write to finish, and raises its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Waits for the background write to finish, and stops the thread.

        Unlike `wait`, it does not raise the error of a failed write.
        """
        self._writer.shutdown()

    def _write(
        self,
        store: CheckpointDir,
        session: Session,
        step: int,
        state_for: Callable[[float], CheckpointState],
        ranks: Sequence[RankState],
    ) -> None:
        try:
            state = state_for(self._checked_norm(session, step))
            prefix = store.stage(step)
            with raising_os_errors():
                session.run(self._save, {self._prefix: str(prefix)}, _ON_THIS_THREAD)
            session.run(self._release, options=_ON_THIS_THREAD)
            Path(f"{prefix}.meta").write_bytes(self._export_meta_graph(session))
            state.write(prefix)
            rank_states.write(prefix, ranks)
            store.commit(step)
        except (OSError, tf.errors.OpError) as error:
            cause = error.strerror if isinstance(error, OSError) else _cause(error.message)
            is_full = getattr(error, "errno", None) in DISK_FULL
            remedy = (
                "Free some space or lower --keep_checkpoint_max" if is_full else "Check the disk"
            )
            raise HarnessError(
                f"cannot save step {step} in {store.path}: {cause}. Earlier checkpoints are "
                f"unharmed. {remedy}, and run the same command again to resume."
            ) from None
        finally:
            store.discard_staged()
        outputs.send()
        log.info("Saved %s", store.prefix(step))
        if state.diverged:
            log.warning("the run seems to have diverged by step %d. %s", step, way_back(store))

    def _checked_norm(self, session: Session, step: int) -> float:
        """Returns the L2 norm of the trainable weights in the snapshot that is about to be saved.

        It raises `InputError`, so that nothing is saved, if a variable has more NaN or infinite
        values than it had at `begin`. `step` is used only in that message.
        """
        run = functools.partial(session.run, options=_ON_THIS_THREAD)
        norm, non_finite = self._check.measure(run)
        for name, count in non_finite.items():
            if count > self._non_finite_at_first[name]:
                raise InputError(
                    f"the variable {name} is not finite at step {step} (it holds NaN or "
                    "infinity), so no checkpoint was saved. Lower the learning rate, and run "
                    "again to resume from the last checkpoint."
                )
        return norm

    def _export_meta_graph(self, session: Session) -> bytes:
        if self._meta_graph is None:
            with session.graph.as_default():
                meta_graph = self._scaffold.saver.export_meta_graph()
            onednn.remove_workarounds(meta_graph.graph_def)
            self._meta_graph = meta_graph.SerializeToString()
        return self._meta_graph


def _contents() -> Iterator[tuple[str, str, Tensor, str | None]]:
    """Yields each tensor that a `tf.train.Saver` would write.

    Each item is the name in the checkpoint, the slice spec, the value, and the name of the
    variable's op, which is None for a table or an iterator.
    """
    for variable, name in stored_names.of_variables():
        value = variable.value()
        if variable.op.type == "VariableV2":  # Reference variables are updated in place.
            value = tf.raw_ops.DeepCopy(x=value)
        yield name, slice_of(variable).spec, value, variable.op.name
    for saveable in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
        for part in saveable.specs:
            yield part.name, part.slice_spec, part.tensor, None


def _cause(message: str) -> str:
    """Returns the operating system's error text from the message of a failed TensorFlow op."""
    found = re.search(r"; ([^;\n]+)", message)
    return found[1] if found else first_line(message)
