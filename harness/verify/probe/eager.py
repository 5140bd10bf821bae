"""Watches the updates that a script makes eagerly or in a `tf.function`, as TF2's `fit` does.

Nothing marks the end of such an update, since any code may apply the gradients. So an update begins
with a tape, or with the call of a function that takes gradients, and lasts until the next begins.
"""

import sys
import threading
from typing import Any, Dict, List

import numpy as np

from .draws import SCOPE, is_in_background, is_in_input_pipeline
from .hooking import internal, wrap
from .variables import Store, Variable, is_compared
from .watcher import Watcher

# The ops whose results are recorded and replayed: those that read batches, and the random ops
# that have no stateless twin.
_REPLAYED = {
    "ops.gen_dataset_ops": ("iterator_get_next", "iterator_get_next_sync", "optional_get_value"),
    "ops.gen_optional_ops": ("optional_get_value",),
    "ops.gen_random_ops": ("random_gamma", "random_poisson_v2", "parameterized_truncated_normal"),
    "ops.gen_image_ops": ("sample_distorted_bounding_box_v2",),
    "ops.gen_candidate_sampling_ops": tuple(
        f"{kind}_candidate_sampler"
        for kind in ("uniform", "log_uniform", "learned_unigram", "fixed_unigram")
    ),
}
_TOO_MANY = "the batches past 1,000, or past 1 GiB, that it reads in or before one update"


class _EagerStore(Store):
    def read(self, variables: List[Variable]) -> List[Any]:
        raw = sys.modules["tensorflow"].raw_ops
        pairs = (x.handle for x in variables)
        return [raw.ReadVariableOp(resource=x, dtype=dtype).numpy() for x, dtype in pairs]

    def write(self, variables: List[Variable], values: List[Any]) -> None:
        raw = sys.modules["tensorflow"].raw_ops
        for (handle, dtype), value in zip((x.handle for x in variables), values):
            raw.AssignVariableOp(resource=handle, value=np.asarray(value, dtype.as_numpy_dtype))


class Eager:
    """Patches variables, tapes, functions and iterators, to report updates to the `Watcher`."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._store = watcher, _EagerStore()
        self._tf: Any = sys.modules["tensorflow"]
        self._ops, self._tapes = internal("framework.ops"), internal("eager.record", "eager.tape")
        self._resources = internal("ops.resource_variable_ops")
        # The script's variables by the ids of their handles. Keeping them keeps their storage.
        self._variables: Dict[int, Variable] = {}
        self._kept: List[Any] = []
        # A function adds each loss to a variable of ours, which also shows that it trains.
        self._loss_variables: Dict[int, Any] = {}
        self._losses: List[Any] = []
        self._open_tapes, self._is_open = 0, False
        # Whether the latest read was one too many to be shared.
        self._has_own_batch = False
        for kind in ("ResourceVariable", "UninitializedVariable"):
            wrap(getattr(self._resources, kind, None), "__init__", self._create_variable)
        tape = internal("eager.tape")
        wrap(tape, "push_new_tape", self._push_tape)
        wrap(tape, "push_tape", self._push_tape)
        wrap(tape, "pop_tape", self._pop_tape)
        functions = internal("eager.polymorphic_function.concrete_function", "eager.function")
        wrap(functions.ConcreteFunction, "_call_flat", self._call_function)
        for module, names in _REPLAYED.items():
            for name in names:
                wrap(internal(module), name, self._replay)
        self._iterating = threading.local()
        iterators = internal("data.ops.iterator_ops")
        iterator = getattr(iterators, "OwnedIterator", getattr(iterators, "IteratorV2", None))
        wrap(iterator, "_next_internal", self._replay_unpacked)

    def is_in_use(self) -> bool:
        """Returns whether ops that are created now belong to eager code or to its functions."""
        return bool(self._ops.executing_eagerly_outside_functions() and self._watcher.is_watching)

    def _create_variable(self, original: Any, variable: Any, *arguments: Any, **more: Any) -> None:
        original(variable, *arguments, **more)
        handle, name = variable.handle, (variable.name or "").rsplit(":", 1)[0]
        is_eager = isinstance(handle, self._ops.EagerTensor) and self._watcher.is_watching
        size, is_trainable = variable.shape.num_elements() or 0, bool(variable.trainable)
        if is_eager and name != SCOPE and is_compared(name, variable.dtype, is_trainable):
            self._variables[id(handle)] = Variable(
                name, size, is_trainable, (handle, variable.dtype)
            )
            self._kept.append(variable)
            # Keras creates weights in the middle of the first forward pass, so this cannot wait.
            if self._tf.executing_eagerly():
                self._adopt()

    def _adopt(self) -> List[Variable]:
        """Aligns the variables that have got their first values, and returns all aligned ones."""
        with self._tapes.stop_recording():
            for variable in self._variables.values():
                handle = variable.handle[0]
                if variable.index < 0 and self._tf.raw_ops.VarIsInitializedOp(resource=handle):
                    self._watcher.variables.adopt(self._store, [variable], is_complete=False)
                    if self._is_open:
                        self._watcher.variables.nudge(self._store, [variable])
        return [x for x in self._variables.values() if x.index >= 0]

    def _push_tape(self, original: Any, *arguments: Any, **options: Any) -> Any:
        # Tapes that are opened before any gradient is taken, as for a GAN, belong to one update.
        is_next = not self._open_tapes and (self._losses or not self._is_open)
        if is_next and self._tf.executing_eagerly() and self._watcher.is_watching:
            self._begin()
        self._open_tapes += 1
        return original(*arguments, **options)

    def _pop_tape(self, original: Any, *arguments: Any, **options: Any) -> Any:
        self._open_tapes -= 1
        return original(*arguments, **options)

    def _call_function(self, original: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        if not (self._tf.executing_eagerly() and self._watcher.is_watching):
            return original(function, *arguments, **options)
        captured = (self._loss_variables.get(id(x)) for x in function.captured_inputs)
        totals = [x for x in captured if x is not None]
        if totals and not self._open_tapes and (self._losses or not self._is_open):
            self._begin()
        else:
            self._adopt()
        had_own_batch, self._has_own_batch = self._has_own_batch, False
        results = original(function, *arguments, **options)
        if totals and self._has_own_batch:
            self._watcher.notes.add_once("unshared", _TOO_MANY)
        # What a function has read stays inside it, as in `adapt` or `evaluate`.
        self._has_own_batch = had_own_batch
        with self._tapes.stop_recording():
            for total in totals:
                self._losses.append(total.numpy())
                total.assign(0.0)
        return results

    def note_gradients(self, loss: Any, sources: List[Any], gradients: List[Any]) -> None:
        """Notes the loss of gradients that are taken eagerly, or makes a function report it."""
        handles = (id(getattr(x, "handle", x)) for x in sources)
        trained = [self._variables[x] for x in handles if x in self._variables]
        for variable in trained:
            variable.has_gradient = True
        if not trained:
            return
        tf = self._tf
        if tf.executing_eagerly():
            self._losses.append(np.asarray(loss.numpy()))
            return
        with self._ops.init_scope():
            total = self._resources.ResourceVariable(0.0, False, name=SCOPE, dtype=tf.float64)
        self._loss_variables[id(total.handle)] = total
        value = tf.reduce_sum(tf.cast(tf.stop_gradient(loss), tf.float64))
        tf.raw_ops.AssignAddVariableOp(resource=total.handle, value=value)

    def _begin(self) -> None:
        self.end()
        variables = self._adopt()
        if not self._watcher.update:
            # The script may have restored a checkpoint since it created the variables.
            self._watcher.variables.note_start(self._store, variables)
        if self._has_own_batch:
            self._watcher.notes.add_once("unshared", _TOO_MANY)
        if is_in_background():
            self._watcher.notes.add_once("unshared", "what a background thread reads and draws")
        self._is_open = True
        self._watcher.begin_update(self._store, variables)

    def end(self) -> None:
        """Ends the update that is under way, if any. A tape that gave no gradients is not one."""
        losses, self._losses = self._losses, []
        if self._is_open and losses:
            self._is_open = False
            self._watcher.end_update(self._store, self._adopt(), losses)
        elif self._is_open:
            self._watcher.notes.data["updates"].pop()

    def _replay(self, original: Any, *arguments: Any, **options: Any) -> Any:
        results = original(*arguments, **options)
        if getattr(self._iterating, "is_set", False):
            return results
        return self._shared("iterators" if "_get_" in original.__name__ else "draws", results)

    def _replay_unpacked(self, original: Any, iterator: Any) -> Any:
        """Replays a batch with sparse or ragged tensors, which its op gives in a packed form."""
        if not any(x.name == "variant" for x in getattr(iterator, "_flat_output_types", ())):
            return original(iterator)
        self._iterating.is_set = True
        try:
            return self._shared("iterators", original(iterator))
        finally:
            self._iterating.is_set = False

    def _shared(self, kind: str, results: Any) -> Any:
        """Returns the values that all runs use in place of a structure of tensors."""
        tf = self._tf
        if not self.is_in_use() or is_in_input_pipeline():
            return results
        flat = tf.nest.flatten(results, expand_composites=True)
        if any(not tf.is_tensor(x) or x.dtype.name in ("variant", "resource") for x in flat):
            self._watcher.notes.add_once("unshared", "a dataset's sparse or ragged tensors")
            return results
        source = " ".join([kind, *(x.dtype.name for x in flat)])
        names = [f"{kind[:-1]}:{index}" for index in range(len(flat))]

        def exchange(*values: Any) -> Any:
            self._has_own_batch = self._watcher.batches.is_full(source)
            return self._watcher.batches.exchange(source, names, list(values))

        if tf.executing_eagerly():
            # Those batches pass here again when the model gets them.
            if is_in_background():
                return results
            values = exchange(*(x.numpy() for x in flat))
            shared = [tf.constant(value, x.dtype) for value, x in zip(values, flat)]
        else:
            shared = tf.nest.flatten(tf.numpy_function(exchange, flat, [x.dtype for x in flat]))
            for tensor, own in zip(shared, flat):
                tensor.set_shape(own.shape)
        return tf.nest.pack_sequence_as(results, shared, expand_composites=True)
