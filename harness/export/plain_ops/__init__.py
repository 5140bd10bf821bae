"""Replacements, built from basic ops, for ops that some runtime lacks.

Each is a `Builder`, which `graph.splicing` puts in the place of the op.
"""

from harness.export.graph.splicing import Builder
from harness.export.plain_ops import detection, recurrent

CUDNN_PARAMS: dict[str, Builder] = {
    f"CudnnRNNCanonicalToParams{x}": recurrent.cudnn_params for x in ("", "V2")
}
# Ops that the installed TensorFlow cannot run on a CPU.
NOT_ON_A_CPU: dict[str, Builder] = {
    "CudnnRNN": recurrent.cudnn_rnn,
    "CudnnRNNV2": recurrent.cudnn_rnn,
    "CudnnRNNV3": recurrent.cudnn_rnn,
    **CUDNN_PARAMS,
    "GatherTree": recurrent.gather_tree,
    "TFLite_Detection_PostProcess": detection.post_process,
}
# Fused RNN cells, which ONNX and TFLite do not have.
FUSED_CELLS: dict[str, Builder] = {
    "BlockLSTM": recurrent.block_lstm,
    "BlockLSTMV2": recurrent.block_lstm,
    "GRUBlockCell": recurrent.gru_block_cell,
    "LSTMBlockCell": recurrent.lstm_block_cell,
}
