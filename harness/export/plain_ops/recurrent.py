"""Builds fused recurrent ops from basic ones.

Each function takes the NodeDef to replace and its input tensors, and returns its output tensors.
"""

from typing import Any

from harness.compat import Tensor, tf
from harness.export.graph.editable import Node, setting
from harness.nn import beams, cudnn


def cudnn_rnn(node: Node, x: Tensor, h: Tensor, c: Tensor, vector: Tensor, *rest: Any) -> Any:
    """Builds a CudnnRNN node's output and final states from CPU ops, leaving out its dropout.

    Args:
        node: The CudnnRNN, CudnnRNNV2 or CudnnRNNV3 node to replace.
        x: The input sequences.
        h: The initial hidden state.
        c: The initial cell state, which only an LSTM uses.
        vector: All weights and biases, as cuDNN's flat parameter vector.
        *rest: The sequence lengths, for CudnnRNNV3.
    """
    is_latest = node.op == "CudnnRNNV3"
    if setting(node, "input_mode").s != b"linear_input" or (
        is_latest and setting(node, "num_proj").i
    ):
        raise ValueError(
            "only input_mode=linear_input without a projection (num_proj) is supported"
        )
    is_time_major = not is_latest or setting(node, "time_major").b

    def arrange(tensor: Tensor) -> Tensor:
        return tensor if is_time_major else tf.transpose(tensor, [1, 0, 2])

    mode = setting(node, "rnn_mode").s.decode()
    directions = 1 + (setting(node, "direction").s == b"bidirectional")
    x, *first = map(arrange, (x, h, c)[: 2 + (mode == "lstm")])
    (cells, _, units), depth = first[0].shape.as_list(), x.shape.as_list()[-1]
    if None in (cells, units, depth):
        raise ValueError("the graph does not record the sizes of its input and its state")
    layout = cudnn.Layout(mode, cells // directions, directions, units, depth)
    # cuDNN may round the vector's length up.
    size = sum(cudnn.GATES[mode] * units * (each + units + 2) for each in layout.depths())
    output, last = cudnn.run(layout, tf.reshape(vector, [-1])[:size], x, first, *rest)
    return [arrange(output), arrange(last[0]), arrange(last[-1])]


def cudnn_params(node: Node, layers: Any, units: Any, depth: Any, *weights: Tensor) -> Any:
    """Builds a CPU replacement for a CudnnRNNCanonicalToParams node, and returns its outputs.

    The one output is `weights`, the matrices and then the biases, flattened and joined into one
    vector. The node's first three inputs, `layers`, `units` and `depth`, are not needed.
    """
    return [cudnn.pack(weights, ())]


def gather_tree(node: Node, *inputs: Tensor) -> Any:
    """Builds the output of a GatherTree node, which traces beam-search results back in time."""
    return [beams.gather_tree(*inputs)]


def lstm_block_cell(node: Node, x: Tensor, c: Tensor, h: Tensor, *weights: Tensor) -> Any:
    """Builds one LSTM step, and returns the seven outputs of an LSTMBlockCell node.

    It uses basic ops, because ONNX and TFLite lack the fused one. `x` is the input, `c` and `h` are
    the previous cell state and output, and `weights` are the kernel, the three peephole weights and
    the bias.
    """
    kernel, peep_i, peep_f, peep_o, bias = weights
    i, new, f, o = tf.split(tf.nn.xw_plus_b(tf.concat([x, h], 1), kernel, bias), 4, 1)
    if node.op == "BlockLSTMV2":
        new, f = f, new
    else:
        f += setting(node, "forget_bias").f
    if has_peepholes := setting(node, "use_peephole").b:
        i, f = i + c * peep_i, f + c * peep_f
    i, f, new = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(new)
    c = new * i + c * f
    if (limit := setting(node, "cell_clip").f) > 0:
        c = tf.clip_by_value(c, -limit, limit)
    o, shown = tf.sigmoid(o + c * peep_o if has_peepholes else o), tf.tanh(c)
    return [i, c, f, o, new, shown, shown * o]


def block_lstm(node: Node, length: Tensor, x: Tensor, c: Tensor, h: Tensor, *weights: Any) -> Any:
    """Builds a BlockLSTM node's outputs as a scan over time. Steps from `length` on are zero.

    It uses basic ops, because ONNX and TFLite lack the fused one. `x` is the time-major input, `c`
    and `h` are the initial cell state and output, and `weights` are the kernel, the three peephole
    weights and the bias.
    """

    def step(last: list[Tensor], now: Tensor) -> list[Tensor]:
        following = lstm_block_cell(node, now, last[1], last[6], *weights)
        return [tf.reshape(part, tf.shape(last[1])) for part in following]

    c, h = (tf.ensure_shape(tf.reshape(part, tf.shape(c)), c.shape) for part in (c, h))
    is_real = tf.cast(tf.range(tf.shape(x)[0]) < tf.cast(length, tf.int32), x.dtype)
    return [part * is_real[:, None, None] for part in tf.scan(step, x, [c] * 6 + [h])]


def gru_block_cell(node: Node, x: Tensor, h: Tensor, *weights: Tensor) -> Any:
    """Builds one GRU step, and returns the four outputs of a GRUBlockCell node.

    It uses basic ops, because ONNX and TFLite lack the fused one. `x` is the input, `h` is the
    previous state, and `weights` are the kernels of the gates and of the candidate, and then their
    biases.
    """
    gates, candidate, gates_bias, candidate_bias = weights
    reset, kept = tf.split(tf.sigmoid(tf.concat([x, h], 1) @ gates + gates_bias), 2, 1)
    new = tf.tanh(tf.concat([x, h * reset], 1) @ candidate + candidate_bias)
    return [reset, kept, new, kept * h + (1 - kept) * new]
