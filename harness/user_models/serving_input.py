"""Exports a user's Estimator `model_fn` with --serving_input_fn, by Estimator's own exporter."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness.compat import estimator, export_without_variables, parse_saved_model, tf
from harness.errors import InputError, first_line
from harness.export.graph.editable import Graph
from harness.export.sources import graph_files, stored_graph
from harness.nn.dependencies import PYTHON_OPS
from harness.training import run_config

_FLAG = "--serving_input_fn"


class ServingInput:
    """Exports a user's `model_fn` as a SavedModel, with Estimator's `export_saved_model`.

    Args:
        serving_input_fn: The user's function, which returns a `ServingInputReceiver`.
        predict: Maps features to the model's `EstimatorSpec` in PREDICT mode.
    """

    def __init__(self, serving_input_fn: Callable[[], Any], predict: Callable[[Any], Any]) -> None:
        self._serving_input_fn, self._predict = serving_input_fn, predict

    def rehearse(self) -> dict[str, bytes]:
        """Tries the export without variables, to raise `InputError` for a mistake before training.

        It returns the contents of the files to store beside the checkpoints, by file name: the
        serving graph as a serialized `MetaGraphDef`, and its assets.
        """
        with self._estimator() as (exporter, scratch):
            try:
                export_without_variables(exporter, self._receiver, str(scratch / "export"))
            except (tf.errors.OpError, KeyError, TypeError, ValueError) as error:
                raise InputError(
                    f"{_FLAG}: exporting would fail with {type(error).__name__}: "
                    f"{first_line(error)}. Have that function provide the features that the model "
                    "reads in PREDICT mode, or correct the model."
                ) from None
            (proto,) = parse_saved_model((scratch / "export/saved_model.pb").read_bytes())
            found = {path.name: path.read_bytes() for path in scratch.glob("export/assets/*")}
        _require_servable(proto)
        return {**found, stored_graph.NAME: proto.SerializeToString()}

    def write(self, prefix: Path, directory: Path) -> None:
        """Writes the SavedModel of the checkpoint at `prefix` directly into `directory`."""
        with self._estimator() as (exporter, _):
            written = exporter.export_saved_model(
                str(directory), self._receiver, checkpoint_path=str(prefix)
            )
        for path in (numbered := Path(os.fsdecode(written))).iterdir():
            path.rename(directory / path.name)
        numbered.rmdir()

    def _receiver(self) -> Any:
        receiver = self._serving_input_fn()
        if not hasattr(receiver, "receiver_tensors"):
            raise InputError(
                f"{_FLAG} returns a {type(receiver).__name__}, but must return a "
                "ServingInputReceiver. "
                "tf.estimator.export.build_parsing_serving_input_receiver_fn makes such a "
                "function."
            )
        return receiver

    @contextlib.contextmanager
    def _estimator(self) -> Iterator[tuple[Any, Path]]:
        on_cpu = tf.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        with tempfile.TemporaryDirectory(prefix="harness-") as scratch:
            config = run_config.run_config(on_cpu, 0, 0, Path(scratch))
            yield (
                estimator.Estimator(lambda features: self._predict(features), config=config),
                Path(scratch),
            )


def _require_servable(proto: Any) -> None:
    outputs = [
        tensor
        for signature in proto.signature_def.values()
        for _, tensor in graph_files.tensors_of(signature.outputs)
    ]
    if not outputs:
        raise InputError(
            f"{_FLAG}: none of the model's export_outputs can be served from this function's "
            "inputs. Classification and regression outputs need a single string input. For other "
            "inputs, add a PredictOutput to export_outputs."
        )
    for node in Graph(proto.graph_def, [], outputs).ancestors(outputs):
        if node.op in PYTHON_OPS:
            raise InputError(
                f"{_FLAG}: the op {node.name} calls Python, which a SavedModel cannot do. Rewrite "
                "that py_func with TensorFlow ops."
            )
