"""Finds Keras 2, on which Estimator and `tf.layers` are built."""

import importlib.metadata
import importlib.util

from harness.errors import InputError


def environment() -> dict[str, str]:
    """The variables that TensorFlow must see when it is imported."""
    if importlib.util.find_spec("tf_keras"):
        return {"TF_USE_LEGACY_KERAS": "1"}
    if not _version("keras").startswith("2."):
        release = _version("tensorflow").rpartition(".")[0]
        raise InputError(
            "old scripts need Keras 2, which the 'legacy' extra brings. To add it without changing "
            f"TensorFlow, run: pip install tf-slim 'tf-keras{release and f'=={release}.*'}'"
        )
    return {}


def _version(package: str) -> str:
    distributions = importlib.metadata.packages_distributions().get(package)
    return importlib.metadata.version(distributions[0]) if distributions else ""
