"""Exports a plain `model_fn` with its --serving_input_fn, through Estimator's own exporter."""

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
    """`predict` maps features to the model's `EstimatorSpec` in PREDICT mode."""

    def __init__(self, serving_input_fn: Callable[[], Any], predict: Callable[[Any], Any]) -> None:
        self._serving_input_fn, self._predict = serving_input_fn, predict

    def rehearse(self) -> dict[str, bytes]:
        """Exports all but the variables. Returns the graph and its files, as a run's assets."""
        with self._estimator() as (exporter, scratch):
            try:
                export_without_variables(exporter, self._receiver, str(scratch / "export"))
            except (tf.errors.OpError, KeyError, TypeError, ValueError) as error:
                raise InputError(
                    f"{_FLAG}: exporting would fail with {type(error).__name__}: "
                    f"{first_line(error)}. Give the features that the model reads in PREDICT mode, "
                    "or correct the model."
                ) from None
            (proto,) = parse_saved_model((scratch / "export/saved_model.pb").read_bytes())
            found = {path.name: path.read_bytes() for path in scratch.glob("export/assets/*")}
        _require_servable(proto)
        return {**found, stored_graph.NAME: proto.SerializeToString()}

    def write(self, prefix: Path, directory: Path) -> None:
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
                f"{_FLAG} returns a {type(receiver).__name__}. Name a function that returns a "
                "ServingInputReceiver, as build_parsing_serving_input_receiver_fn makes."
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
    ends = [
        tensor
        for signature in proto.signature_def.values()
        for _, tensor in graph_files.tensors_of(signature.outputs)
    ]
    if not ends:
        raise InputError(
            f"{_FLAG}: none of the model's export_outputs can be served from these inputs. "
            "Classify and regress need one input of strings; add a PredictOutput for others."
        )
    for node in Graph(proto.graph_def, [], ends).ancestors(ends):
        if node.op in PYTHON_OPS:
            raise InputError(
                f"{_FLAG}: {node.name} calls Python, which no SavedModel can. Write it with "
                "TensorFlow's ops."
            )
