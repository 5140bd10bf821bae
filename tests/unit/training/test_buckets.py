"""On a CPU, a bucket's gradients are all there before the backward pass goes on."""

import numpy as np
import pytest

from harness.compat import tf
from harness.training import buckets


def behind(op):
    seen, waiting = set(), [op]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [x.op for x in op.inputs] + list(op.control_inputs)
    return seen


@pytest.mark.parametrize("branches", [False, True])
def test_the_last_gradient_waits_for_the_first_and_no_value_changes(branches):
    rng, results = np.random.default_rng(0), []
    values = rng.standard_normal((17, 4, 4)).astype(np.float32)
    for is_cut in (False, True):
        with tf.Graph().as_default() as graph, tf.Session() as session:
            table, *weights = variables = list(map(tf.Variable, values))
            x = tf.gather(table, [0, 2])
            for weight in weights:
                x = tf.tanh(x @ weight)
            if branches:
                never = tf.placeholder_with_default(False, [])
                x = tf.cond(never, lambda x=x: x * x, lambda x=x: -x)
            before = len(graph.get_operations())
            found = tf.gradients(x, variables)
            if is_cut:
                buckets.overlap_exchange(graph.get_operations()[before:], found, variables, False)
            has_switch = any(op.type == "Switch" for op in graph.get_operations())
            assert (found[-1].op in behind(found[0].values.op)) == (is_cut and not has_switch)
            session.run(tf.global_variables_initializer())
            results.append(session.run(list(map(tf.convert_to_tensor, found))))
    np.testing.assert_array_equal(*results)
