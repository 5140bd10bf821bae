"""Watches two Estimators that have different input pipelines, and perhaps different graphs.

That is so if one side is `harness.train` or one of harness's BERT programs. The batches are then
shared where they enter the `model_fn`, by the names of the features.
"""

import sys
import weakref
from typing import Any, Dict, List, NamedTuple, Optional, Set

import numpy as np

from . import graphs
from .draws import Draws
from .hooking import after_import, internal, wrap
from .sessions import Feeds, Run, Sessions
from .watcher import Watcher

# The values of `Settings.door`.
MODEL_FN, BERT = "model_fn", "bert"
_ESTIMATOR = "tensorflow_estimator.python.estimator.estimator"
_CLIPPING = (
    "harness differs on purpose in the norm by which it clips. The original counts an embedding's "
    "row once for each token that uses it, and harness adds those up first, which gives the true "
    "norm. The reference was made to do the same."
)
_NORMS = " In the first update, the original's norm is {:.4g}, and the true one {:.4g}."


class _Model(NamedTuple):
    """Where a training graph's model begins and ends.

    Attributes:
        batch: The tensors that the `model_fn` was given, by name.
        pipeline: The ops that make those from what an iterator gave.
        loss: The loss of the `EstimatorSpec`.
    """

    batch: Dict[str, Any]
    pipeline: Set[Any]
    loss: Any


class EstimatorSessions(Sessions):
    """Like `Sessions`, but an update's inputs are the features and labels of the `model_fn`."""

    def __init__(self, watcher: Watcher, draws: Draws, release: List[int]) -> None:
        super().__init__(watcher, draws, release)
        self._is_bert = watcher.settings.door == BERT
        self._models: Any = weakref.WeakKeyDictionary()
        after_import(
            _ESTIMATOR,
            lambda: wrap(sys.modules[_ESTIMATOR].Estimator, "_call_model_fn", self._note_model),
        )
        self._norms: Any = weakref.WeakKeyDictionary()
        if self._is_bert and watcher.settings.is_reference:
            tf: Any = sys.modules["tensorflow"]
            for api in (tf, tf.compat.v1):
                wrap(api, "clip_by_global_norm", self._clip_by_true_norm)
            wrap(internal("ops.nn_ops"), "dropout_v2", _without_mask)

    def _note_model(
        self, original: Any, estimator: Any, features: Any, labels: Any, mode: str, *rest: Any
    ) -> Any:
        spec = original(estimator, features, labels, mode, *rest)
        if mode == "train":
            # `harness.train` has already put the labels beside the features.
            is_whole = self._is_bert or not self._watcher.settings.is_reference
            batch = _by_name(features if is_whole else {"features": features, "labels": labels})
            before = graphs.ancestors(x.op for x in batch.values())
            pipeline = graphs.descendants(filter(graphs.is_source, before), before)
            # One Estimator may call another's `model_fn`. The outer one returns last.
            self._models[spec.loss.graph] = _Model(batch, pipeline, spec.loss)
        return spec

    def _clip_by_true_norm(
        self, original: Any, t_list: Any, clip_norm: Any, use_norm: Any = None, name: Any = None
    ) -> Any:
        """Clips as harness does, which first adds up the repeated rows of a sparse gradient."""
        tf: Any = sys.modules["tensorflow"]
        if any(isinstance(x, tf.IndexedSlices) for x in t_list):
            dense = [x if x is None else tf.convert_to_tensor(x) for x in t_list]
            own, true = map(tf.linalg.global_norm, (t_list, dense))
            use_norm = true if use_norm is None else use_norm * tf.math.divide_no_nan(true, own)
            self._norms[own.graph] = [own, true]
        return original(t_list, clip_norm, use_norm, name)

    def _plan(self, session: Any, asked: List[Any], feeds: Feeds) -> Optional[graphs.Plan]:
        model = self._models.get(session.graph)
        if model is None:
            return super()._plan(session, asked, feeds)
        inputs = _inputs(model, asked)
        plan = super()._plan(session, asked, {**feeds, **dict.fromkeys(inputs)})
        if plan is None:
            return None
        # Each BERT program scales its loss in its own way before it takes the gradient.
        losses = [model.loss] if self._is_bert else plan.losses
        return plan._replace(sources=plan.sources + inputs, losses=losses)

    def _shared_feeds(
        self, graph: Any, plan: graphs.Plan, run: Run, own: Feeds, batch: List[Any]
    ) -> Feeds:
        model = self._models.get(graph)
        if model is None:
            return super()._shared_feeds(graph, plan, run, own, batch)
        read, named = dict(zip(plan.sources, batch)), set(model.batch.values())
        others = [x for x in plan.sources if x not in named and x.op not in model.pipeline]
        given = {x: value for x, value in read.items() if x not in others}
        for name, tensor in model.batch.items():
            given[tensor] = self._exchange(name, np.asarray(read[tensor]))

        def run_on_batch(asked: List[Any], feeds: Feeds) -> List[Any]:
            return run(asked, {**feeds, **given})

        plan, batch = plan._replace(sources=others), [read[x] for x in others]
        feeds = {**super()._shared_feeds(graph, plan, run_on_batch, own, batch), **given}
        if graph in self._norms and not self._watcher.settings.replayed:
            norms = self._norms.pop(graph)
            can_fetch = not graphs.is_in_control_flow(norms[0].op)
            figures = _NORMS.format(*run(norms, feeds)) if can_fetch else ""
            self._watcher.notes.add_once("remarks", _CLIPPING + figures)
        return feeds

    def _exchange(self, name: str, value: Any) -> Any:
        # A label has the shape [batch] in some BERT programs, and [batch, 1] in others.
        is_column = self._is_bert and value.shape[1:] == (1,)
        source = name.replace(" ", "_")
        (shared,) = self._watcher.batches.exchange(
            source, [name], [value[:, 0] if is_column else value]
        )
        return shared[:, None] if is_column else shared


def _by_name(batch: Any) -> Dict[str, Any]:
    """Returns the tensors of a structure by their paths, with a sparse one as its parts."""
    nest, named = internal("util.nest"), {}
    for path, leaf in nest.flatten_with_tuple_paths(batch):
        parts = [x for x in nest.flatten(leaf, expand_composites=True) if hasattr(x, "consumers")]
        for number, part in enumerate(parts):
            named["/".join(map(str, path + (number,) * (len(parts) > 1)))] = part
    return named


def _inputs(model: _Model, asked: List[Any]) -> List[Any]:
    """Returns all that a run takes from the input pipeline, which it would else read twice.

    Besides the batch, harness takes such values as the number of examples and the data position.
    """
    fetched = set(asked)
    taken = [
        tensor
        for op in graphs.in_order(model.pipeline)
        for tensor in op.outputs
        if tensor in fetched or not model.pipeline.issuperset(tensor.consumers())
    ]
    plain = [x for x in taken if x.dtype.name != "variant" and not graphs.is_in_control_flow(x.op)]
    return list(dict.fromkeys([*model.batch.values(), *plain]))


def _without_mask(original: Any, x: Any, rate: Any, *_: Any, **__: Any) -> Any:
    """Takes the place of dropout. It drops nothing, but its result still depends on the rate."""
    return x * (1 - rate)
