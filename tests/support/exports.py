"""Makes exports, and opens them."""

import json
from pathlib import Path

from harness.compat import tf
from harness.export import predicting
from tests.support.processes import Forked


def freeze(checkpoint, output_file, *flags, **options):
    arguments = (f"--checkpoint={checkpoint}", "--output_file", output_file, *flags)
    return Forked("harness.freeze", *arguments, **options).result()


def manifest_of(path):
    return json.loads(Path(f"{path}.json").read_text())


def nodes_of(path):
    return {node.name: node for node in tf.GraphDef.FromString(path.read_bytes()).node}


def run_export(path, batch):
    with predicting.opened(path, manifest_of(path)) as run:
        return run(batch)
