"""Programs that the sections start in other environments: TensorFlow 1.15, PyTorch and JAX.

None imports `harness`. Most are started by their path, and import their neighbours by bare name.
Those for TensorFlow 1.15 must run on Python 3.7.
"""
