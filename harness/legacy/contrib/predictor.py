"""`tf.contrib.predictor`: a model as a function of a dictionary of arrays."""

from collections.abc import Mapping
from typing import Any

from harness.compat import Tensor, tf


class Predictor:
    """A session, and the tensors that it is fed and asked for."""

    def __init__(
        self, session: Any, feeds: Mapping[str, Tensor], fetches: Mapping[str, Tensor]
    ) -> None:
        self.session, self.graph = session, session.graph
        self.feed_tensors, self.fetch_tensors = feeds, fetches

    def __call__(self, input_dict: Mapping[str, Any]) -> Any:
        if unknown := input_dict.keys() - self.feed_tensors.keys():
            raise ValueError(
                f"{sorted(unknown)} are not among the inputs {sorted(self.feed_tensors)}."
            )
        feeds = {self.feed_tensors[key]: value for key, value in input_dict.items()}
        return self.session.run(self.fetch_tensors, feeds)


def from_saved_model(
    export_dir: str,
    signature_def_key: str | None = None,
    signature_def: Any = None,
    input_names: Any = None,
    output_names: Any = None,
    tags: str | None = None,
    graph: Any = None,
    config: Any = None,
) -> Predictor:
    with (graph or tf.Graph()).as_default():
        session = tf.Session(config=config)
        meta_graph = tf.saved_model.load(session, (tags or "serve").split(","), export_dir)
    if input_names is None:
        known, key = meta_graph.signature_def, signature_def_key or "serving_default"
        if signature_def is None:
            if key not in known and f"default_input_alternative:{key}" not in known:
                raise ValueError(f"{export_dir} has no signature {key!r}. It has {sorted(known)}.")
            signature_def = known[key if key in known else f"default_input_alternative:{key}"]
        input_names, output_names = _names(signature_def.inputs), _names(signature_def.outputs)
    return _by_name(session, input_names, output_names)


def from_estimator(
    estimator: Any,
    serving_input_receiver_fn: Any,
    output_key: str | None = None,
    graph: Any = None,
    config: Any = None,
) -> Predictor:
    with (graph or tf.Graph()).as_default():
        tf.train.get_or_create_global_step()
        receiver, key = serving_input_receiver_fn(), output_key or "serving_default"
        spec = estimator.model_fn(receiver.features, None, "infer", estimator.config)
        if key not in spec.export_outputs:
            raise KeyError(
                f"The model has no output {key!r}. It has {sorted(spec.export_outputs)}."
            )
        signature = spec.export_outputs[key].as_signature_def(receiver.receiver_tensors)
        creator = tf.train.ChiefSessionCreator(spec.scaffold, "", config, estimator.model_dir)
        session = tf.train.MonitoredSession(creator)
    return _by_name(session, _names(signature.inputs), _names(signature.outputs))


def _names(tensors: Mapping[str, Any]) -> dict[str, str]:
    return {key: tensor.name for key, tensor in tensors.items()}


def _by_name(session: Any, *sides: Mapping[str, str]) -> Predictor:
    find = session.graph.get_tensor_by_name
    return Predictor(session, *({key: find(name) for key, name in side.items()} for side in sides))
