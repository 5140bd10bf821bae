"""Runs a stored TensorFlow model as it was saved, on whichever TensorFlow this Python has.

`harness.verify` calls `load` itself, or starts this file with the old Python, as
`python serving.py DIRECTORY`. That process loads the model in DIRECTORY/request.json. Then, for
each line on its standard input, it runs DIRECTORY/inputs.npz and writes DIRECTORY/outputs.npz. It
answers the loading, and each run, with one line of JSON.
"""

import importlib
import json
import os
import sys
import time
from typing import Any, Callable, Dict, List, Mapping, Sequence, Tuple

import numpy as np

Run = Callable[[Sequence[Any]], List[Any]]


def load(tf: Any, request: Mapping[str, Any]) -> Tuple[Any, Run]:
    """Returns a session that holds the model, and a function from input arrays to output arrays.

    Args:
        tf: The TF1 API.
        request: Has "graph", the path of a GraphDef, a `.meta` file or a SavedModel; "tags", for a
            SavedModel; "checkpoint", for a `.meta` file; the tensor names "inputs" and "outputs";
            and "constants", the values of further placeholders by tensor name.
    """
    path = request["graph"]
    with tf.Graph().as_default() as graph:
        config = tf.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
        session = tf.Session(config=config)
        if os.path.isdir(path):
            tf.saved_model.loader.load(session, request["tags"], path, clear_devices=True)
        else:
            if request["checkpoint"]:
                saver = tf.train.import_meta_graph(path, clear_devices=True)
                if saver:
                    saver.restore(session, request["checkpoint"])
            else:
                tf.import_graph_def(_graph_def(tf, path), name="")
            fillers = ("InitializeTable", "LookupTableImport")
            # A Saver's own LookupTableImport ops restore mutable tables, from a file to be named.
            for op in graph.get_operations():
                if op.type.startswith(fillers) and op.inputs[1].op.type != "RestoreV2":
                    session.run(op)

    def run(arrays: Sequence[Any]) -> List[Any]:
        feeds = dict(request["constants"])
        feeds.update(zip(request["inputs"], arrays))
        found = session.run(request["outputs"], feeds)
        return [np.asarray(x, object if isinstance(x, bytes) else None) for x in found]

    return session, run


def _graph_def(tf: Any, path: str) -> Any:
    with open(path, "rb") as file:
        content = file.read()
    graph_def = tf.GraphDef()
    if path.endswith(".pbtxt") or content.startswith(b"node {"):
        importlib.import_module("google.protobuf.text_format").Parse(content, graph_def)
    else:
        graph_def.ParseFromString(content)
    for node in graph_def.node:
        node.ClearField("device")
    return graph_def


def save(path: str, arrays: Sequence[Any]) -> None:
    """Writes arrays to an .npz file without pickle. Strings are written in hexadecimal."""
    plain = [
        np.array([text.hex() for text in x.flat], "S").reshape(x.shape) if x.dtype == object else x
        for x in arrays
    ]
    np.savez(path, *plain)


def restore(path: str) -> List[Any]:
    """Returns the arrays that `save` wrote."""
    with np.load(path, allow_pickle=False) as file:
        plain = [file[f"arr_{number}"] for number in range(len(file.files))]
    return [
        np.array([bytes.fromhex(text.decode()) for text in x.flat], object).reshape(x.shape)
        if x.dtype.kind == "S"
        else x
        for x in plain
    ]


def _serve(directory: str) -> None:
    # Whatever TensorFlow prints must not come between the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    tensorflow: Any = importlib.import_module("tensorflow")
    tf = getattr(getattr(tensorflow, "compat", None), "v1", tensorflow)
    with open(os.path.join(directory, "request.json")) as file:
        request = json.load(file)
    loaded: List[Run] = []

    def start() -> Dict[str, Any]:
        try:
            loaded.append(load(tf, request)[1])
        except (tf.errors.NotFoundError, KeyError, ValueError):
            if not hasattr(tensorflow, "contrib"):
                raise
            # The ops of tf.contrib are registered only once it is imported, which is slow.
            dir(tensorflow.contrib)
            loaded.append(load(tf, request)[1])
        return {"version": tensorflow.__version__}

    def run() -> Dict[str, Any]:
        arrays = restore(os.path.join(directory, "inputs.npz"))
        began = time.perf_counter()
        results = loaded[0](arrays)
        seconds = time.perf_counter() - began
        save(os.path.join(directory, "outputs.npz"), results)
        return {"seconds": seconds}

    def answer(action: Callable[[], Dict[str, Any]]) -> None:
        try:
            reply = action()
        except Exception as error:
            reply = {"error": str(getattr(error, "message", None) or error)}
        print(json.dumps(reply), file=answers, flush=True)

    answer(start)
    for _ in sys.stdin:
        answer(run)


if __name__ == "__main__":
    _serve(sys.argv[1])
