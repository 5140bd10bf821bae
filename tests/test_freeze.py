"""`harness.freeze`."""

import shutil

import numpy as np
import pytest

from harness.compat import tf
from harness.export import freezing
from tests.support import reference
from tests.support.jobs import LENGTH, only_weights
from tests.support.processes import Forked

INPUTS = ("input_ids", "input_mask", "segment_ids")


def freeze(checkpoint, output_file, **options):
    arguments = ("--checkpoint", checkpoint, "--output_file", output_file)
    return Forked("harness.freeze", *arguments, **options).result()


def test_the_graph_is_plain_and_computes_what_numpy_does(trained):
    path = trained.root / "new folder/model.pb"
    freeze(trained.out, path).ok().says("model.ckpt-12", "pooled_output", "Largest difference")
    nodes = tf.GraphDef.FromString(path.read_bytes()).node
    shapes = {
        n.name: [d.size for d in n.attr["shape"].shape.dim] for n in nodes if n.op == "Placeholder"
    }
    assert shapes == {name: [-1, LENGTH] for name in INPUTS}
    forbidden = ("Var", "Assign", "Random", "Iterator", "Horovod", "Call", "IdentityN")
    assert not [node.op for node in nodes if any(word in node.op for word in forbidden)]

    weights = reference.single(only_weights(trained.out.tensors()))
    for size in (1, 7):
        batch = reference.as_batch(trained.examples[:size])
        expected = reference.forward(weights, batch)
        (found,) = freezing.run_frozen(
            path, [{name: batch[name] for name in INPUTS}], list(expected)
        )
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value[0], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("description", ["model.ckpt-8.json", "manifest.json"])
def test_a_copied_checkpoint_needs_one_description(trained, description):
    copy = trained.root / "copy"
    copy.mkdir()
    for path in (trained.out.data_file(8), trained.out / "model.ckpt-8.index"):
        shutil.copy(path, copy)
    freeze(copy / "model.ckpt-8", copy / "model.pb").fails("which model")
    shutil.copy(trained.out / description, copy)
    freeze(copy / "model.ckpt-8", copy / "model.pb").ok()


def misread_weights():
    constant = tf.constant
    tf.constant = lambda value, **options: constant(value * 1.01, **options)


def test_a_graph_that_fails_its_check_never_appears(trained):
    path = trained.root / "export/model.pb"
    path.parent.mkdir()
    path.write_text("earlier")
    freeze(trained.out, path, prepare=misread_weights).fails(
        "differs from the checkpoint", status=1
    )
    assert [(found, found.read_text()) for found in path.parent.iterdir()] == [(path, "earlier")]


def test_bad_arguments(trained):
    freeze(trained.data, trained.root / "m.pb").fails("--checkpoint", "holds no checkpoint")
    freeze(trained.out, trained.root).fails("--output_file", "directory")
    freeze(trained.out, trained.out.data_file()).fails("named like a checkpoint's")
