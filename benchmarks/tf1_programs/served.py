"""What each program's checkpoint is frozen to, and how TensorFlow 1.15 computes the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Served(NamedTuple):
    """How to freeze one export, and how to feed it. Inputs have their names before freezing."""

    outputs: str
    flags: str = ""
    # Feeds that put the original graph in inference mode. Constant dropout rates are always fed 0.
    settings: Mapping[str, float] = {}
    # If set, the reference is the graph with this index among those that the program restored a
    # checkpoint into, which it does to evaluate. Otherwise it is the training graph.
    restored: int | None = None
    # How many values each input of ids can take. Other integers are 0 or 1.
    ids: Mapping[str, int] = {}
    # The inputs that hold sequence lengths.
    lengths: Sequence[str] = ()
    # Set if the original takes one example at a time.
    is_single: bool = False
    # A file of the program's to freeze, in place of its last checkpoint of training.
    source: str | None = None
    # The program's name, if it differs from the export's.
    program: str | None = None


_FED = "IteratorGetNext"
_BERT = {_FED: 40}
_DETECTIONS = "detection_boxes,detection_scores,detection_classes,num_detections"
_EXPORTED = "export_inference_graph/model.ckpt"
_IMAGES = "--input_shapes=?,96,96,3"

SERVED = {
    "nvidia_bert": Served(
        "cls/predictions/LogSoftmax,cls/seq_relationship/LogSoftmax", ids={**_BERT, f"{_FED}:3": 32}
    ),
    "nvidia_resnet": Served("resnet50/output/dense/BiasAdd", restored=0),
    "nvidia_ssd": Served("concat,concat_1", restored=0, is_single=True),
    "ssd_mobilenet": Served(_DETECTIONS, _IMAGES, source=_EXPORTED),
    "ssd_quantized": Served(
        "raw_outputs/box_encodings,raw_outputs/class_predictions",
        source="export_tflite_ssd_graph/tflite_graph.pb",
    ),
    "faster_rcnn": Served(_DETECTIONS, _IMAGES, source=_EXPORTED),
    "mask_rcnn": Served(f"{_DETECTIONS},detection_masks", _IMAGES, source=_EXPORTED),
    "horovod_session": Served("dense_1/BiasAdd,ArgMax"),
    "horovod_estimator": Served("softmax_tensor", "--batch_size=100"),
    "nmt": Served(
        "dynamic_seq2seq/decoder/output_projection/Tensordot",
        restored=1,
        ids={_FED: 40, f"{_FED}:1": 40},
        lengths=(f"{_FED}:3", f"{_FED}:4"),
    ),
    "nmt_beam_search": Served(
        "dynamic_seq2seq/decoder/decoder/GatherTree",
        "--input_graph={restored}",
        restored=0,
        ids={_FED: 40},
        lengths=[f"{_FED}:1"],
        program="nmt",
    ),
    "char_rnn": Served("Softmax", ids={"Placeholder": 13}),
    "text_cnn": Served("output/scores", settings={"dropout_keep_prob": 1}, ids={"input_x": 20}),
    "tf_ner": Served("dense/BiasAdd,cond/Merge", restored=3, lengths=(f"{_FED}:1", f"{_FED}:3")),
    "bert_bilstm_crf": Served("project/Reshape,ReverseSequence_1", restored=0, ids=_BERT),
    "efficientnet": Served("logits", "--use_moving_averages", restored=0),
    "google_bert": Served("loss/Softmax", ids=_BERT),
    "electra": Served(
        "discriminator_predictions/Sigmoid",
        f"--input_node_names=electra/embeddings_2/ExpandDims,{_FED}:1,{_FED}:2",
        ids={"electra/embeddings_2/ExpandDims": 40},
    ),
    "transformer_xl": Served(
        "transformer/adaptive_softmax/add",
        "--input_shapes=8,4,16:8,4,16:4,8 --nobatched",
        ids=_BERT,
    ),
    "dcgan": Served("generator_1/Tanh", "--input_shapes=4,100"),
    "sequence_tagging": Served(
        "proj/Reshape_1",
        settings={"dropout": 1},
        ids={"word_ids": 10, "char_ids": 5},
        lengths=("sequence_lengths", "word_lengths"),
    ),
    "word_rnn": Served("Softmax", ids={"Placeholder": 40}),
    "gat": Served(
        "truediv", settings={"input/Placeholder_4": 0, "input/Placeholder_5": 0}, is_single=True
    ),
    "zh_ner": Served(
        "proj/Reshape_1",
        settings={"dropout": 1},
        ids={"word_ids": 100},
        lengths=["sequence_lengths"],
    ),
    "news_cnn": Served("score/Softmax", settings={"keep_prob": 1}, ids={"input_x": 10}),
    "cyclegan": Served("generatorA2B_2/Tanh"),
    "pix2pix": Served("generator/decoder_1/Tanh"),
    "transformer": Served("ArgMax_14", ids=_BERT, lengths=[f"{_FED}:1"]),
}
