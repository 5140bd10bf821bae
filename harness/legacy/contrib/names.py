"""Maps each name of `tf.contrib` to where it comes from today. `tf` is the TF1 API."""

import re
from pathlib import Path

_OWN = "harness.legacy.contrib"
_PRIVATE = "tensorflow.python"
_DEFINITION = re.compile(r"^(?:def |class )([A-Za-z]\w*)|^([A-Z][A-Z_]+)\b(?=.* = )", re.MULTILINE)

# All that TensorFlow 1.15 had.
PACKAGES = """
    all_reduce autograph batching bayesflow bigtable boosted_trees checkpoint cloud cluster_resolver
    compiler constrained_optimization copy_graph crf cudnn_rnn data decision_trees deprecated
    distribute distributions eager estimator factorization feature_column ffmpeg framework
    fused_conv gan graph_editor grid_rnn hadoop hooks ignite image input_pipeline integrate kafka
    keras kernel_methods kinesis labeled_tensor layers learn legacy_seq2seq libsvm linear_optimizer
    lite lookup losses memory_stats meta_graph_transform metrics mixed_precision model_pruning
    nccl nearest_neighbor nn opt optimizer_v2 periodic_resample predictor proto quantization
    quantize receptive_field recurrent reduce_slice_ops remote_fused_graph resampler rnn rpc
    saved_model seq2seq session_bundle signal slim solvers sparsemax specs staging stat_summarizer
    stateless summary tensor_forest tensorboard tensorrt testing text tfprof timeseries tpu
    training util
""".split()  # noqa: SIM905


def _take(package: str, source: str, names: str) -> dict[str, str]:
    return {f"{package}.{name}": f"{source}.{name}" for name in names.split()}


def _own(package: str, module: str, private: str = "") -> dict[str, str]:
    """A module's public names, read from its source, since importing it would load TensorFlow."""
    source = Path(__file__).with_name(module.partition(".")[0]).joinpath(*module.split(".")[1:])
    names = map("".join, _DEFINITION.findall(source.with_suffix(".py").read_text("utf-8")))
    return _take(package, f"{_OWN}.{module}", " ".join([*names, private]))


def _inner(package: str, directory: str, modules: str) -> dict[str, str]:
    """Modules that scripts import by their full path. Each stands for the whole package."""
    whole = f"tensorflow.contrib.{package}"
    return {f"{package}.{directory}.{module}": whole for module in modules.split()}


_LAYERS = """
    GDN OPTIMIZER_CLS_NAMES OPTIMIZER_SUMMARIES RevBlock apply_regularization avg_pool2d avg_pool3d
    batch_norm bias_add conv1d conv2d conv2d_in_plane conv2d_transpose conv3d conv3d_transpose
    convolution convolution1d convolution2d convolution2d_in_plane convolution2d_transpose
    convolution3d convolution3d_transpose dense_to_sparse dropout elu flatten fully_connected gdn
    group_norm images_to_sequence instance_norm l1_l2_regularizer l1_regularizer l2_regularizer
    layer_norm legacy_fully_connected legacy_linear legacy_relu linear max_pool2d max_pool3d maxout
    one_hot_encoding optimize_loss pool recompute_grad relu relu6 repeat rev_block scale_gradient
    separable_conv2d separable_convolution2d sequence_to_images softmax spatial_softmax stack
    sum_regularizer summarize_activation summarize_activations summarize_collection
    summarize_tensor summarize_tensors unit_norm variance_scaling_initializer xavier_initializer
    xavier_initializer_conv2d
"""
_SCOPES = "add_arg_scope arg_scope arg_scoped_arguments current_arg_scope has_arg_scope"
_VARIABLES = """
    VariableDeviceChooser add_model_variable assert_global_step assert_or_get_global_step
    assign_from_checkpoint assign_from_checkpoint_fn assign_from_values assign_from_values_fn
    create_global_step filter_variables get_global_step get_local_variables get_model_variables
    get_or_create_global_step get_trainable_variables get_unique_variable get_variable_full_name
    get_variables get_variables_by_name get_variables_by_suffix get_variables_to_restore
    global_variable local_variable model_variable variable
"""
_SLIM_MODULES = """
    data_decoder data_provider dataset dataset_data_provider evaluation initializers layers
    learning losses metrics model_analyzer parallel_reader prefetch_queue queues regularizers
    summaries tfexample_decoder utils
"""
_NETS = """
    alexnet inception inception_v1 inception_v2 inception_v3 overfeat resnet_utils resnet_v1
    resnet_v2 vgg
"""
_STREAMING = """
    accuracy auc concat covariance curve_points dynamic_auc false_negative_rate
    false_negative_rate_at_thresholds false_negatives false_negatives_at_thresholds
    false_positive_rate false_positive_rate_at_thresholds false_positives
    false_positives_at_thresholds mean mean_absolute_error mean_cosine_distance mean_iou
    mean_relative_error mean_squared_error mean_tensor pearson_correlation percentage_less precision
    precision_at_thresholds recall recall_at_k recall_at_thresholds root_mean_squared_error
    sensitivity_at_specificity sparse_average_precision_at_k sparse_average_precision_at_top_k
    sparse_precision_at_k sparse_precision_at_top_k sparse_recall_at_k specificity_at_sensitivity
    true_negatives true_negatives_at_thresholds true_positives true_positives_at_thresholds
"""
_METRICS = """
    accuracy aggregate_metric_map aggregate_metrics auc_using_histogram
    auc_with_confidence_intervals cohen_kappa count f1_score precision_at_recall
    precision_recall_at_equal_thresholds recall_at_precision sparse_recall_at_top_k
""" + " ".join(f"streaming_{name}" for name in _STREAMING.split())
_DATA = """
    AUTOTUNE Counter CsvDataset Optional RandomDataset Reducer SqlDataset TFRecordWriter
    bucket_by_sequence_length choose_from_datasets copy_to_device dense_to_sparse_batch
    enumerate_dataset get_next_as_optional get_single_element group_by_reducer group_by_window
    ignore_errors make_batched_features_dataset make_csv_dataset make_saveable_from_iterator
    map_and_batch parallel_interleave parse_example_dataset prefetch_to_device rejection_resample
    sample_from_datasets scan shuffle_and_repeat unbatch unique
"""
_OWN_DATA = """
    batch_and_drop_remainder padded_batch_and_drop_remainder sliding_window_batch sloppy_interleave
"""
_OPTIMIZERS = """
    AdamWOptimizer DecoupledWeightDecayExtension LARSOptimizer LazyAdamOptimizer MomentumWOptimizer
    MovingAverageOptimizer NadamOptimizer extend_with_decoupled_weight_decay
"""
_LOSS_SCALING = """
    ExponentialUpdateLossScaleManager FixedLossScaleManager LossScaleManager LossScaleOptimizer
"""
_RESOLVERS = """
    ClusterResolver GCEClusterResolver KubernetesClusterResolver SimpleClusterResolver
    SlurmClusterResolver TFConfigClusterResolver TPUClusterResolver
"""
_CELLS = """
    BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell LSTMStateTuple
    MultiRNNCell RNNCell ResidualWrapper
"""

_RNN_MODULES = (
    "core_rnn core_rnn_cell core_rnn_cell_impl fused_rnn_cell gru_ops lstm_ops rnn rnn_cell"
)
_SEQ2SEQ_MODULES = """
    attention_wrapper basic_decoder beam_search_decoder beam_search_ops decoder helper loss
"""
_ATTENTION_PARTS = """
    _BaseAttentionMechanism _BaseMonotonicAttentionMechanism _bahdanau_score _luong_score
"""
_EAGER = "GradientTape TensorSpec Variable custom_gradient enable_eager_execution executing_eagerly"
_LOOKUP = """
    FastHashSpec HashTable IdTableWithHashBuckets MutableHashTable StrongHashSpec
    TextFileIdTableInitializer TextFileStringTableInitializer index_table_from_file
    index_table_from_tensor index_to_string_table_from_file index_to_string_table_from_tensor
"""
_SUMMARY = """
    always_record_summaries audio create_file_writer flush generic histogram image initialize
    never_record_summaries record_summaries_every_n_global_steps scalar should_record_summaries
    summary_writer_initializer_op
"""

SOURCES = {
    **_take("cluster_resolver", "tf.distribute.cluster_resolver", _RESOLVERS),
    **_inner("cluster_resolver", "python.training", "cluster_resolver tpu_cluster_resolver"),
    **_own("crf", "crf"),
    **_inner("crf", "python.ops", "crf"),
    **_own("cudnn_rnn", "rnn.cudnn_cells"),
    **_own("cudnn_rnn", "rnn.cudnn_layers", "CUDNN_RNN_BIDIRECTION"),
    **_inner("cudnn_rnn", "python.layers", "cudnn_rnn"),
    **_inner("cudnn_rnn", "python.ops", "cudnn_rnn_ops"),
    **_take("data", "tf.data.experimental", _DATA),
    **_take("data", "tf.data", "Dataset FixedLengthRecordDataset Iterator"),
    **_take("data", "tf.data", "TFRecordDataset TextLineDataset"),
    **_take("data", f"{_OWN}.data", _OWN_DATA),
    **_inner("data", "python.ops", "batching grouping interleave_ops prefetching_ops shuffle_ops"),
    **_take("distribute", "tf.distribute", "OneDeviceStrategy"),
    **_take("distribute", "tf.distribute", "HierarchicalCopyAllReduce NcclAllReduce"),
    **_take("distribute", "tf.distribute.experimental", "MultiWorkerMirroredStrategy"),
    **_own("distribute", "distribute"),
    **_take("eager", "tf", _EAGER),
    "eager.defun": "tf.function",
    "eager.Checkpoint": "tf.train.Checkpoint",
    **_inner("eager", "python", "tfe"),
    **_take("estimator", "tf.estimator", "add_metrics"),
    **_take(
        "estimator",
        "tf.estimator.experimental",
        """InMemoryEvaluatorHook make_early_stopping_hook make_stop_at_checkpoint_step_hook
        stop_if_higher_hook stop_if_lower_hook stop_if_no_decrease_hook stop_if_no_increase_hook""",
    ),
    **_take("framework", "tf_slim", f"{_SCOPES} {_VARIABLES}"),
    **_take("framework", "tf", "TensorSpec argsort assert_same_float_dtype assert_scalar"),
    **_take("framework", "tf", "convert_to_tensor_or_sparse_tensor is_tensor sort"),
    **_take("framework", "tf.train", "init_from_checkpoint list_variables"),
    **_take("framework", "tf.train", "load_checkpoint load_variable"),
    **_take("framework.python.ops", "tf_slim", "add_arg_scope arg_scope"),
    **_inner("framework", "python.ops", "variables"),
    **_inner("framework", "python.framework", "checkpoint_utils tensor_util"),
    **_own("image", "image"),
    **_own("image", "image_warps"),
    **_inner("image", "python.ops", "distort_image_ops image_ops"),
    "keras": "tf.keras",
    **_take("layers", "tf_slim", _LAYERS),
    **_take("layers", f"{_OWN}.layers", "embed_sequence"),
    **_take("layers", "tf.nn", "safe_embedding_lookup_sparse"),
    **_take(
        "layers.python.layers",
        "tf_slim.layers",
        "initializers layers normalization optimizers regularizers summaries utils",
    ),
    **_take("layers.python.layers", "tf_slim", "batch_norm layer_norm"),
    **_take("learn", f"{_OWN}.learn.experiment", "Experiment ModeKeys RunConfig"),
    **_own("learn.datasets.base", "learn.datasets"),
    **_own("learn.datasets.mnist", "learn.mnist"),
    **_own("learn.preprocessing", "learn.text"),
    **_take("learn.learn_runner", f"{_OWN}.learn.experiment", "run"),
    **_take("learn", f"{_OWN}.learn.experiment", "make_export_strategy"),
    **_inner("learn", "python", "learn"),
    **_inner("learn", "utils", "saved_model_export_utils"),
    **_inner("learn", "estimators", "model_fn run_config"),
    "learn.experiment": "tensorflow.contrib.learn",
    "learn.preprocessing.categorical_vocabulary": "tensorflow.contrib.learn.preprocessing",
    "learn.preprocessing.text": "tensorflow.contrib.learn.preprocessing",
    **_own("legacy_seq2seq", "seq2seq.unrolled_decoders", "_extract_argmax_and_embed"),
    **_own("legacy_seq2seq", "seq2seq.unrolled_models"),
    **_inner("legacy_seq2seq", "python.ops", "seq2seq"),
    **_take("lookup", "tf.lookup", "KeyValueTensorInitializer TextFileIndex TextFileInitializer"),
    "losses": "tf_slim.losses",
    **_take("metrics", "tf_slim.metrics", _METRICS),
    **_take("metrics", "tf.sets", "set_difference set_intersection set_size set_union"),
    **_take("metrics", "tf", "confusion_matrix"),
    **_inner("metrics", "python.ops", "metric_ops"),
    **_take("mixed_precision", f"{_OWN}.loss_scaling", _LOSS_SCALING),
    **_inner("mixed_precision", "python", "loss_scale_manager loss_scale_optimizer"),
    **_take("opt", f"{_OWN}.optimizers", _OPTIMIZERS),
    **_inner(
        "opt",
        "python.training",
        """lars_optimizer lazy_adam_optimizer moving_average_optimizer nadam_optimizer
        weight_decay_optimizers""",
    ),
    **_own("predictor", "predictor"),
    **_own("quantize", "quantize.rewriting"),
    **_inner("quantize", "python", "quantize_graph"),
    "quantize.python.graph_matcher": f"{_OWN}.quantize.graph_matcher",
    **_take("rnn", f"{_OWN}.rnn.base", "LayerRNNCell _Linear _linear transpose_batch_time"),
    **_own("rnn", "rnn.block_cells"),
    **_own("rnn", "rnn.cells"),
    **_own("rnn", "rnn.stacks"),
    **_own("rnn", "rnn.wrappers"),
    **_inner("rnn", "python.ops", _RNN_MODULES),
    **_own("seq2seq", "seq2seq.attention", _ATTENTION_PARTS),
    **_own("seq2seq", "seq2seq.attention_wrapper", "_compute_attention"),
    **_own("seq2seq", "seq2seq.beam_search"),
    **_own("seq2seq", "seq2seq.decoding"),
    **_own("seq2seq", "seq2seq.helpers", "_transpose_batch_time _unstack_ta"),
    **_inner("seq2seq", "python.ops", _SEQ2SEQ_MODULES),
    "signal": "tf.signal",
    **_take("stateless", "tf.random", "stateless_multinomial stateless_truncated_normal"),
    "stateless.stateless_random_normal": "tf.random.stateless_normal",
    "stateless.stateless_random_uniform": "tf.random.stateless_uniform",
    **_own("tfprof.model_analyzer", "profiler"),
    **_take("util", "tf", "make_ndarray make_tensor_proto"),
    "util.constant_value": "tf.get_static_value",
    **_take("rnn", "tf.nn.rnn_cell", _CELLS),
    **_take("rnn", "tf.nn", "static_bidirectional_rnn static_rnn static_state_saving_rnn"),
    **_take("slim", "tf_slim", f"{_LAYERS} {_SCOPES} {_VARIABLES} {_SLIM_MODULES}"),
    **_take("slim.nets", "tf_slim.nets", _NETS),
    **_take("slim.python.slim", "tf_slim", "data evaluation learning model_analyzer nets queues"),
    **_take("tpu", "tf.estimator.tpu", "InputPipelineConfig RunConfig TPUConfig"),
    **_take("tpu", "tf.estimator.tpu", "TPUEstimator TPUEstimatorSpec"),
    **_take("tpu", "tf.tpu", "CrossShardOptimizer bfloat16_scope cross_replica_sum"),
    **_take("tpu", "tf.tpu", "outside_compilation"),
    **_take("training", f"{_OWN}.hparams", "HParams"),
    **_take("training", "tf.train", "checkpoints_iterator"),
    **_take(
        "training",
        "tf_slim.training.training",
        """add_gradients_summaries clip_gradient_norms clip_gradient_norms_fn create_train_op
        multiply_gradients train""",
    ),
    **_take(
        "training",
        "tf_slim.training.evaluation",
        """StopAfterNEvalsHook SummaryAtEndHook evaluate_once evaluate_repeatedly
        get_or_create_eval_step wait_for_new_checkpoint""",
    ),
    **_inner("training", "python.training", "evaluation hparam training"),
    # The rest come from private modules.
    "all_reduce.python.all_reduce": f"{_PRIVATE}.distribute.v1.all_reduce",
    **_take("compiler", f"{_PRIVATE}.compiler.xla", "jit xla"),
    "framework.get_graph_from_inputs": f"{_PRIVATE}.framework.ops._get_graph_from_inputs",
    **_take("framework", f"{_PRIVATE}.framework.ops", "get_name_scope"),
    **_take("framework", f"{_PRIVATE}.framework.smart_cond", "smart_case smart_cond"),
    **_take("framework", f"{_PRIVATE}.framework.smart_cond", "smart_constant_value"),
    **_take("framework", f"{_PRIVATE}.ops.confusion_matrix", "remove_squeezable_dimensions"),
    **_take("framework", f"{_PRIVATE}.ops.data_flow_ops", "RecordInput"),
    **_take("framework", f"{_PRIVATE}.util", "nest"),
    **_take("framework", f"{_PRIVATE}.util.deprecation", "deprecated deprecated_args"),
    **_take("framework", f"{_PRIVATE}.util.deprecation", "deprecated_arg_values"),
    **_take("lookup", f"{_PRIVATE}.ops.lookup_ops", _LOOKUP),
    "nccl": f"{_PRIVATE}.ops.nccl_ops",
    "rnn.best_effort_input_batch_size": f"{_PRIVATE}.ops.rnn._best_effort_input_batch_size",
    **_take("staging", f"{_PRIVATE}.ops.data_flow_ops", "StagingArea"),
    **_take("summary", f"{_PRIVATE}.ops.summary_ops_v2", _SUMMARY),
    "summary.all_summary_ops": f"{_PRIVATE}.ops.summary_ops_v2.all_v2_summary_ops",
    **_take("tpu.python.ops", f"{_PRIVATE}.tpu.ops", "tpu_ops"),
    **_take("tpu.python.tpu", f"{_PRIVATE}.tpu", "bfloat16 device_assignment topology tpu"),
    **_take("tpu.python.tpu", f"{_PRIVATE}.tpu", "tpu_feed tpu_function tpu_optimizer"),
    **_take("tpu.python.tpu", f"{_PRIVATE}.tpu", "training_loop"),
    **_take(
        "tpu.python.tpu",
        "tensorflow_estimator.python.estimator.tpu",
        "error_handling tpu_config tpu_context tpu_estimator util",
    ),
    **_take("util", f"{_PRIVATE}.framework.meta_graph", "ops_used_by_graph_def"),
    **_take("util", f"{_PRIVATE}.framework.meta_graph", "stripped_op_list_for_graph"),
}
