"""Ops that some runtime lacks, written in ops that it has. `graph.splicing` puts them in."""

from harness.export.graph.splicing import Builder
from harness.export.plain_ops import detection, recurrent

CUDNN_PARAMS: dict[str, Builder] = {
    f"CudnnRNNCanonicalToParams{x}": recurrent.cudnn_params for x in ("", "V2")
}
# Today's TensorFlow cannot run these on a CPU.
NOT_ON_A_CPU: dict[str, Builder] = {
    "CudnnRNN": recurrent.cudnn_rnn,
    "CudnnRNNV2": recurrent.cudnn_rnn,
    "CudnnRNNV3": recurrent.cudnn_rnn,
    **CUDNN_PARAMS,
    "GatherTree": recurrent.gather_tree,
    "TFLite_Detection_PostProcess": detection.post_process,
}
# Only TensorFlow has these.
FUSED_CELLS: dict[str, Builder] = {
    "BlockLSTM": recurrent.block_lstm,
    "BlockLSTMV2": recurrent.block_lstm,
    "GRUBlockCell": recurrent.gru_block_cell,
    "LSTMBlockCell": recurrent.lstm_block_cell,
}
