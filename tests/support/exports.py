"""Makes exports, and opens them."""

import functools
import json
import sys
from pathlib import Path

from harness.compat import tf
from harness.export import predict
from tests.support.processes import Forked


def freeze(checkpoint, output_file, *flags, **options):
    arguments = (f"--checkpoint={checkpoint}", "--output_file", output_file, *flags)
    return Forked("harness.freeze", *arguments, **options).result()


def manifest_of(path):
    return json.loads(Path(f"{path}.json").read_text())


def nodes_of(path):
    return {node.name: node for node in tf.GraphDef.FromString(path.read_bytes()).node}


def run_export(path, batch):
    with predict.opened(path, manifest_of(path)) as run:
        return run(batch)


def predict_with(export, *arguments, stdin=None):
    """`stdin` is a file."""
    prepare = functools.partial(_read_from, stdin) if stdin else None
    return Forked("harness.predict", f"--model={export}", *arguments, prepare=prepare).result()


def _read_from(path):
    sys.stdin = open(path)  # noqa: SIM115


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]
