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
from harness.nn import onednn
from harness.storage import outputs

log = logging.getLogger(__name__)

# The session's own threads are busy with the training step.
_ON_THIS_THREAD = tf.RunOptions(inter_op_thread_pool=-1)


class BackgroundSaver:
    """Saves the default graph's global variables and tables, and the constants in `extras`.

    A snapshot assigns each variable to a twin. On a CPU the two share a buffer until the next
    update, so taking it copies nothing.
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
                twin = tf.raw_ops.VarHandleOp(
                    dtype=dtype, shape=value.shape, shared_name=f"snapshot/{number}"
                )
                copies.append(tf.raw_ops.AssignVariableOp(resource=twin, value=value))
                releases.append(tf.raw_ops.DestroyResourceOp(resource=twin))
                saved.append((name, spec, tf.raw_ops.ReadVariableOp(resource=twin, dtype=dtype)))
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
        """Call it once the variables are loaded. Returns the norm of the weights."""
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
        """Returns once the variables may change again. `state` is given the weights' norm.

        `aside` names a subdirectory to write in, where resuming does not look.
        """
        self.wait()
        session.run(self._take)
        store = CheckpointDir(self._store.path / aside) if aside else self._store
        self._pending = self._writer.submit(self._write, store, session, step, state, ranks)

    def check(self) -> None:
        """Raises the failure of a finished write."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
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
            remedy = "Free some space, or lower --keep_checkpoint_max" if is_full else "Mend that"
            raise HarnessError(
                f"cannot save step {step} in {store.path}: {cause}. Earlier "
                f"checkpoints are unharmed. {remedy}, and run again."
            ) from None
        finally:
            store.discard_staged()
        outputs.send()
        log.info("Saved %s", store.prefix(step))
        if state.diverged:
            log.warning("the run seems to have diverged by step %d. %s", step, way_back(store))

    def _checked_norm(self, session: Session, step: int) -> float:
        """The norm of the snapshot's weights. Raises if training has made any non-finite."""
        run = functools.partial(session.run, options=_ON_THIS_THREAD)
        norm, non_finite = self._check.measure(run)
        for name, count in non_finite.items():
            if count > self._non_finite_at_first[name]:
                raise InputError(
                    f"{name} is not finite at step {step}, so it was not saved. "
                    "Lower the learning rate, and resume from the last checkpoint."
                )
        return norm

    def _export_meta_graph(self, session: Session) -> bytes:
        if self._meta_graph is None:
            with session.graph.as_default():
                meta_graph = self._scaffold.saver.export_meta_graph()
            onednn.remove_detours(meta_graph.graph_def)
            self._meta_graph = meta_graph.SerializeToString()
        return self._meta_graph


def _contents() -> Iterator[tuple[str, str, Tensor, str | None]]:
    """What a Saver would write: each name, slice and value, and any variable's own name."""
    for variable, name in stored_names.of_variables():
        value = variable.value()
        if variable.op.type == "VariableV2":  # The old kind is updated in place regardless.
            value = tf.raw_ops.DeepCopy(x=value)
        yield name, slice_of(variable).spec, value, variable.op.name
    for saveable in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS):
        for part in saveable.specs:
            yield part.name, part.slice_spec, part.tensor, None


def _cause(message: str) -> str:
    """TensorFlow puts the system's words after the file name, among notes on the graph."""
    found = re.search(r"; ([^;\n]+)", message)
    return found[1] if found else first_line(message)
