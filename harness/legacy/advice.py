"""The remedies that error messages give for names of TensorFlow 1.15 that are gone."""

_FEATURE_COLUMNS = "Use tf.feature_column."
_PROBABILITY = "Use the tensorflow-probability package."
_STATISTICS = "Remove it from the script, and use TensorFlow's profiler."

# The keys are names within tf.contrib. The longest key that is a prefix of a missing name is used.
CONTRIB = {
    "": "Look for its successor in tf.compat.v1 or tf.keras, or copy it from TensorFlow 1.15.",
    "autograph": "Use tf.autograph.",
    "bayesflow": _PROBABILITY,
    "checkpoint": "Use tf.train.Checkpoint.",
    "cluster_resolver": "Use tf.distribute.cluster_resolver.",
    "cudnn_rnn": "Use its layers, such as CudnnLSTM.",
    "data": "Use the methods of tf.data.Dataset, or tf.data.experimental.",
    "distribute": "Use tf.distribute, or Horovod.",
    "distributions": "Use tf.distributions, or the tensorflow-probability package.",
    "eager": "Use tf.enable_eager_execution, tf.GradientTape and tf.function.",
    "estimator": "Use tf.estimator or tf.estimator.experimental.",
    "factorization": "Use tf.estimator.experimental.KMeans.",
    "feature_column": _FEATURE_COLUMNS,
    "ffmpeg": "Use tf.audio, or decode the files beforehand.",
    "framework": "Use tf.train, tf.debugging or the tf_slim package.",
    "gan": "Use the tensorflow-gan package.",
    "image": "Use tf.image.",
    "integrate": _PROBABILITY,
    "keras": "Use tf.keras.",
    "layers": "Use tf.layers, or tf.feature_column for columns.",
    "learn": "Use tf.estimator and its canned estimators.",
    "learn.datasets": "Use tf.keras.datasets.",
    "lite": "Use tf.lite, or 'python -m harness.freeze --format=tflite'.",
    "lookup": "Use tf.lookup.",
    "losses": "Use tf.losses.",
    "memory_stats": "Use tf.config.experimental.get_memory_info.",
    "metrics": "Use tf.metrics.",
    "mixed_precision": "Use tf.train.experimental.MixedPrecisionLossScaleOptimizer.",
    "model_pruning": "Use the tensorflow-model-optimization package.",
    "nccl": "Use Horovod's allreduce.",
    "nn": "Use tf.nn.",
    "opt": "Use an optimizer of tf.train, or copy this one from TensorFlow 1.15.",
    "optimizer_v2": "Use an optimizer of tf.train.",
    "predictor": "Use from_saved_model or from_estimator.",
    "quantize": "Use create_training_graph, or 'python -m harness.freeze --quantize'.",
    "rnn": "Use tf.nn.rnn_cell, such as LSTMCell or GRUCell, or tf.keras.layers.",
    "saved_model": "Use tf.saved_model.",
    "signal": "Use tf.signal.",
    "slim": "Use the tf_slim package, or tf.layers.",
    "stateless": "Use tf.random.stateless_uniform and the other tf.random.stateless functions.",
    "summary": "Use tf.summary.",
    "tensor_forest": "Use the ydf package.",
    "tensorboard": "Use the tensorboard package's plugins.",
    "tensorrt": "Use 'python -m harness.freeze --format=onnx', and give that to TensorRT.",
    "tfprof": "Use tf.profiler.",
    "tpu": "It needs a TPU. Use TPUEstimator, which runs on CPUs and GPUs.",
    "training": "Use tf.train, or tf.data for batching and sampling.",
}

MODULES = {
    "nvidia": "Install DALI and its TensorFlow plugin, or let the script read with tf.data.",
    "tensorflow.examples": "Use tf.keras.datasets.",
    "tensorflow": "It was a private module of TensorFlow 1. Use the public tf API instead.",
    "tensorflow.models": "Copy what you need from the tensorflow/models repository.",
}

# The public names of TensorFlow 1.15 that we do not restore.
NAMES = {
    "tensorflow.data.experimental.CheckpointInputPipelineHook": (
        "Use tf.data.experimental.make_saveable_from_iterator."
    ),
    "tensorflow.data.experimental.MapVectorizationOptions": "Remove it from the script.",
    "tensorflow.data.experimental.StatsAggregator": _STATISTICS,
    "tensorflow.data.experimental.StatsOptions": _STATISTICS,
    "tensorflow.data.experimental.bytes_produced_stats": _STATISTICS,
    "tensorflow.data.experimental.latency_stats": _STATISTICS,
    "tensorflow.estimator.BoostedTreesClassifier": "Use the ydf package.",
    "tensorflow.estimator.BoostedTreesEstimator": "Use the ydf package.",
    "tensorflow.estimator.BoostedTreesRegressor": "Use the ydf package.",
    "tensorflow.estimator.tpu.experimental": "TPU embeddings need a TPU. " + _FEATURE_COLUMNS,
    "tensorflow.keras.mixed_precision.experimental": "Use tf.keras.mixed_precision.",
    "tensorflow.lite.experimental.get_potentially_supported_ops": "Remove it from the script.",
    "tensorflow.lite.experimental.nn": "Use tf.keras.layers.LSTM.",
}
