"""Replacements, built from basic ops, for ops that some runtime lacks.

Each is a function that takes the NodeDef to replace and its input tensors, and returns the new
output tensors. `graph.splicing.expand` puts the ops that it builds in the node's place.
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
