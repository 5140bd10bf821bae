"""Runs graphs in stock TensorFlow of any version. It also runs on Python 3.7.

serve.py original|frozen NAME FOLDER...

Each folder has a job.json and an inputs.npz, and gets the outputs as NAME.npz, unless they fail.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf


def _import(path: str) -> None:
    with open(path, "rb") as file:
        tf.import_graph_def(tf.GraphDef.FromString(file.read()), name="")


def _original(job: dict[str, Any], session: Any) -> dict[str, Any]:
    """Loads the program's own graph, and returns the feeds that put it in inference mode."""
    if job["graph"].endswith(".pb"):
        with open(job["graph"], "rb") as file:
            nodes = tf.GraphDef.FromString(file.read()).node
        known = [node for node in nodes if not node.op.startswith("TFLite")]
        tf.import_graph_def(tf.GraphDef(node=known), name="")
        return {}
    with open(job["graph"], "rb") as file:
        meta = tf.MetaGraphDef.FromString(file.read())
    for node in meta.graph_def.node:
        node.device = ""
    tf.import_graph_def(meta.graph_def, name="")
    saver = meta.saver_def
    session.run(saver.restore_op_name, {saver.filename_tensor_name: job["checkpoint"]})
    session.run(list(meta.collection_def["table_initializer"].node_list.value))
    rates = (x.name for x in meta.graph_def.node if x.op == "Const" and x.name.endswith("/rate"))
    return {**dict.fromkeys((x for x in rates if "dropout" in x), 0), **job["settings"]}


def serve(side: str, name: str, folder: str) -> None:
    """Runs the "original" or the "frozen" graph of a folder, and saves its outputs as `name`."""
    with open(os.path.join(folder, "job.json")) as file:
        job = json.load(file)
    os.chdir(job["directory"])
    with tf.Graph().as_default(), tf.Session() as session:
        feeds = {}
        if side == "original":
            feeds = _original(job, session)
        else:
            _import(os.path.join(folder, "model.pb"))
        inputs = np.load(os.path.join(folder, "inputs.npz"))
        outputs, parts = {x["frozen"]: _tensor(x[side]) for x in job["outputs"]}, []
        is_single = job["is_single"] and side == "original"
        for rows in (slice(0, 1), slice(1, 2)) if is_single else [slice(None)]:
            feeds.update({x[side]: inputs[x["frozen"]][rows] for x in job["inputs"]})
            parts.append(session.run(outputs, {_tensor(key): x for key, x in feeds.items()}))
    found = {key: np.concatenate([part[key] for part in parts]) for key in outputs}
    plain = {key: x.astype("S") if x.dtype == object else x for key, x in found.items()}
    np.savez(os.path.join(folder, name), **plain)


def _tensor(name: str) -> str:
    return name if ":" in name else f"{name}:0"


if __name__ == "__main__":
    if sys.argv[1] == "original":
        importlib.import_module("tensorflow.contrib.seq2seq.python.ops.beam_search_ops")
    for place in sys.argv[3:]:
        try:
            serve(sys.argv[1], sys.argv[2], place)
        except (ValueError, KeyError, TypeError, tf.errors.OpError) as error:
            print(f"{place}: {str(error)[:500]}")
