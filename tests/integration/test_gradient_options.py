"""Callbacks around the all-reduce, its compression, and the graph dump."""

import sys

import numpy as np
import pytest
from google.protobuf import text_format

from harness.compat import tf
from tests.support.processes import ROOT, Command

# The slot then holds the last gradient.
ONE_STEP = ("--optimizer=sgd", "--momentum=0", "--num_train_steps=1", "--nodo_eval")
GRADIENT = "output/bias/Momentum"


def callbacks(moment, *names):
    listed = ",".join(f"tests.support.callbacks:{name}" for name in names)
    return f"--{moment}_allreduce_callbacks={listed}"


@pytest.mark.parametrize("parts", [1, 2])
def test_callbacks_run_in_order_on_either_side_of_the_unscaling(convnet, parts):
    convnet.run(
        *(*ONE_STEP, "--manual_fp16", "--static_loss_scale=8", f"--num_accumulation_steps={parts}"),
        callbacks("pre", "only_the_head", "all_ones", "doubled"),
        callbacks("post", "squared", "doubled"),
    )
    tensors = convnet.out.tensors()
    assert set(tensors[GRADIENT]) == {2 * (2 / 8) ** 2}
    assert "conv_1/kernel/Momentum" not in tensors and not tensors["conv_1/bias"].any()


def test_a_callback_cannot_hide_an_overflow(convnet):
    flags = ("--manual_fp16", "--static_loss_scale=1e30", callbacks("post", "all_ones"))
    convnet.attempt(*ONE_STEP, *flags).fails("is not finite")


def test_callbacks_from_python(convnet):
    script = convnet.root / "script.py"
    script.write_text(
        "import sys, harness\n"
        "from tests.support.callbacks import all_ones, doubled\n"
        "harness.run('convnet', sys.argv[1:], pre_allreduce_callbacks=[all_ones],\n"
        "            post_allreduce_callbacks=[doubled])\n"
    )
    command = (sys.executable, script, *convnet.flags(*ONE_STEP))
    Command(*command, env={"PYTHONPATH": str(ROOT)}).result().ok()
    assert set(convnet.out.tensors()[GRADIENT]) == {2}


def test_a_bad_callback_is_named(convnet):
    convnet.attempt(callbacks("pre", "missing")).fails("--pre_allreduce_callbacks", "missing")
    convnet.attempt("--pre_allreduce_callbacks=math:pi").fails("math:pi is not a function")
    convnet.attempt("--post_allreduce_callbacks=f(x)").fails("MODULE:NAME")
    convnet.attempt(callbacks("post", "forgetful")).fails("forgetful must return")


@pytest.mark.ranks
def test_the_all_reduce_lies_between_the_callbacks_and_can_be_compressed(convnet):
    flags = (*ONE_STEP, callbacks("pre", "rank_and_a_bit"), callbacks("post", "squared"))
    runs = convnet.observe(
        {"flags": convnet.flags(*flags)},
        {"flags": convnet.flags(*flags, "--fp16_allreduce", out="half")},
        ranks=2,
    )
    assert all(chief["weights"] == other["weights"] for chief, other in runs)
    assert set(convnet.out.tensors()[GRADIENT]) == {np.float32(2 + 2**-12) ** 2}
    assert set(convnet.output("half").tensors()[GRADIENT]) == {4}


def test_the_graph_is_dumped(job):
    job.run("--modeling", "--num_train_steps=1")
    graph = text_format.Parse((job.out / "graph.pbtxt").read_text(), tf.GraphDef())
    meta = tf.MetaGraphDef.FromString((job.out / "checkpoint_model.meta").read_bytes())
    assert "train_op" in {node.name for node in graph.node}
    assert len(meta.graph_def.node) == len(graph.node) and meta.saver_def.restore_op_name
