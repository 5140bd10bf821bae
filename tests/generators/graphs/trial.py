"""Trains one seed's network, freezes its checkpoint, and judges the export."""

import json
import logging
import re
import sys
import traceback
import warnings
from typing import NamedTuple

import numpy as np
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops
from tf_keras.src import legacy_tf_layers

from harness import app, freeze
from harness.compat import tf
from harness.errors import HarnessError
from tests.generators.graphs.building import Building
from tests.generators.graphs.network import TRAINING_BATCH, Network

_STEPS = 6
_BATCH_SIZES = (1, 2, 7)
# Of an output's largest value.
_TOLERANCE = 2e-4

# Three names that slim's batch norm needs have moved since its last release.
sys.modules["tf_keras.legacy_tf_layers"] = legacy_tf_layers
ops.Tensor, control_flow_ops.cond = tf.Tensor, tf.cond

warnings.simplefilter("ignore")
logging.getLogger("tensorflow").setLevel(logging.ERROR)


class Result(NamedTuple):
    # One of match, refused, WRONG and CRASH.
    verdict: str
    detail: str
    recipe: str
    flags: list[str]

    @property
    def cause(self):
        """The first sentence of the error message, without this seed's node names and numbers."""
        sentence = re.split(r"\. |: the node|, by ", self.detail)[0]
        return re.sub(r"\S*[/\d]\S*|\b(logits|scores)\b", "_", sentence)


def run(seed, folder):
    folder.mkdir(parents=True, exist_ok=True)
    trained, saved = _train(seed, folder)
    batches = [trained.inputs.sample(n, np.random.default_rng([seed, n])) for n in _BATCH_SIZES]
    expected = _judge(seed, folder, trained, saved, batches)
    net = trained.net
    flags = sorted(net.flags)
    if net.constants:
        flags.append(f"--constants={','.join(f'{k}={x}' for k, x in net.constants.items())}")
    # Some users have the inference graph at hand.
    if seed % 12 == 11 and not (trained.averaging or net.constants):
        flags = [f"--input_graph={folder / 'inference.meta'}"]
    recipe = " ".join(net.recipe)
    try:
        found = _exported(folder, flags, list(trained.outputs), batches)
    except HarnessError as error:
        return Result("refused", str(error), recipe, flags)
    except Exception:
        return Result("CRASH", traceback.format_exc(), recipe, flags)
    error = max(
        _error(np.concatenate([x[name] for x in found]), expected[name]) for name in expected
    )
    return Result("match" if error <= _TOLERANCE else "WRONG", f"{error:.0e}", recipe, flags)


def _error(found, expected):
    if found.shape != expected.shape or not np.isfinite(found).all():
        return np.inf
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def _session():
    """Returns a session without graph optimization, which would take longer than the runs."""
    config = tf.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return tf.Session(config=config)


def _train(seed, folder):
    """Returns the network, and the value of each of its variables."""
    net, random = Building(seed, is_training=True), np.random.default_rng(seed)
    with net.graph():
        network = Network(net)
        inputs, saver = network.inputs, tf.train.Saver()
        starting = [tf.global_variables_initializer(), tf.tables_initializer(), inputs.preparation]
        with _session() as session:
            session.run(starting)
            if inputs.handle:
                net.feeds[inputs.handle[0]] = session.run(inputs.handle[1])
            for _ in range(_STEPS):
                data = inputs.sample(net.batch or TRAINING_BATCH, random)
                session.run(
                    network.train_op, net.feeds | {x: data[k] for k, x in inputs.fed.items()}
                )
            saver.save(session, str(folder / "model.ckpt"), _STEPS)
            return network, session.run(network.shadows)


def _judge(seed, folder, trained, averages, batches):
    """Returns the inference graph's outputs for each example alone, using no harness code."""
    net = Building(seed, is_training=False)
    with net.graph():
        network = Network(net)
        assert net.recipe == trained.net.recipe, "the two graphs are of different networks"
        saver, variables = tf.train.Saver(), {x.op.name: x for x in tf.global_variables()}
        saver.export_meta_graph(str(folder / "inference.meta"), collection_list=[])
        with _session() as session:
            saver.restore(session, str(folder / f"model.ckpt-{_STEPS}"))
            session.run(tf.tables_initializer())
            for name, value in averages.items() if trained.uses_averages else ():
                variables[name].load(value, session)
            rows = []
            for batch in batches:
                for row in range(len(batch["x"])):
                    taken = [row] * net.multiple
                    feeds = {x: batch[name][taken] for name, x in network.inputs.fed.items()}
                    rows.append(session.run(network.outputs, net.feeds | feeds))
    expected = {name: np.stack([row[name][0] for row in rows]) for name in network.outputs}
    assert all(np.isfinite(x).all() for x in expected.values()), "training diverged"
    return expected


def _exported(folder, flags, outputs, batches):
    """Freezes through the command line's own parser, and runs the file in a plain session."""
    path = folder / "model.pb"
    arguments = [f"--checkpoint={folder}", f"--output_node_names={','.join(outputs)}", *flags]
    freeze.main(app.parse(freeze.define_flags, [*arguments, f"--output_file={path}"]))
    inputs = json.loads((folder / "model.pb.json").read_text())["inputs"]
    with tf.Graph().as_default(), _session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")

        def run(batch):
            """Runs a batch, padded with repeated examples if the batch size is fixed."""
            count = len(batch["x"])
            size = inputs[0]["shape"][0] or count
            parts = []
            for rows in np.arange(count + -count % size).reshape(-1, size) % count:
                keys = {x["name"]: "x" if len(x["shape"]) > 1 else "lengths" for x in inputs}
                feeds = {f"{name}:0": batch[key][rows] for name, key in keys.items()}
                parts.append(session.run({name: f"{name}:0" for name in outputs}, feeds))
            return {name: np.concatenate([x[name] for x in parts])[:count] for name in outputs}

        return list(map(run, batches))
