"""Dropout, packing, and the work that the tuned encoder leaves out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.compat import tf
from harness.models.bert.config import BertConfig
from harness.models.bert.encoder import Encoder
from harness.models.bert.layers import Layers
from harness.models.bert.layout import PackedLayout
from harness.nn import functions
from harness.nn.compute import Compute
from harness.nn.fusion import Fuser
from harness.nn.packing import Packing
from tests.support.jobs import CONFIG, LENGTH


@pytest.mark.parametrize("hashed", [False, True])
def test_dropout_masks_are_unbiased_and_independent(hashed):
    def masks(seed):
        compute = Compute(seed=tf.constant(seed, tf.int64))
        ones = tf.ones([512, 768])
        return [
            functions.dropout(ones, compute.random_key(), 0.1, hashed).numpy() for _ in range(2)
        ]

    first, next_site = masks([1, 0])
    assert np.array_equal(first, masks([1, 0])[0])
    assert np.unique(first) == pytest.approx([0, 1 / 0.9])
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.002)
    assert (first == 0).mean(0).std() == pytest.approx(np.sqrt(0.09 / 512), rel=0.15)
    shifted = [np.roll(first, shift) for shift in (1, 2, 64, 768, 65536)]
    for other in (next_site, masks([1, 1])[0], masks([2, 0])[0], *shifted):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.007


def test_a_compiled_kernel_drops_the_same_values_forward_and_backward():
    results = []
    for enabled in (False, True):
        with tf.Graph().as_default(), tf.Session() as session:
            x, key = tf.ones([64, 32]), tf.constant([3, -4])
            y = Fuser(enabled).differentiable(functions.dropout, x, key, rate=0.5, hashed=True)
            results += session.run([y, tf.gradients(y, x)[0]])
    assert 0.4 < (results[0] == 0).mean() < 0.6
    assert all(np.array_equal(result, results[0]) for result in results)


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(1, 16))
def test_packing_keeps_every_needed_row_and_few_others(needed, sizes):
    packing = Packing(tf.constant(needed), len(needed), sizes)
    x = tf.range(len(needed), dtype=tf.float32)[:, None]
    packed = packing.pack(x)
    assert len(set(packing.rows.numpy())) == len(packed) <= sum(needed) + -(-len(needed) // sizes)
    assert np.array_equal(packing.unpack(packed).numpy()[needed], x.numpy()[needed])


@pytest.mark.parametrize("whole_graph_compiled", [False, True])
def test_layers_skip_padding_and_the_last_computes_only_what_is_wanted(whole_graph_compiled):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        mask = tf.cast(tf.sequence_mask([2, 14, 3, 5], LENGTH), tf.int32)
        wanted = tf.constant([[0, 1]] * 4)
        compute = Compute(whole_graph_compiled=whole_graph_compiled)
        encoder = Encoder(
            Layers(BertConfig(**CONFIG), compute), PackedLayout(mask, wanted, compute)
        )
        encoder.encode({"input_ids": mask, "segment_ids": mask}, wanted)
        products = [op.outputs[0] for op in graph.get_operations() if op.type == "MatMul"]
        session.run(tf.global_variables_initializer())
        assert [len(product) for product in session.run(products)] == [24] * 5 + [8] * 4
