"""A TPU's address, for scripts that ask for one even when they run without."""

import os
from typing import Any

from harness.compat import tf


class TPUClusterResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Resolves any TPU to this machine, and asks no cloud service."""

    def __init__(self, tpu: Any = None, *arguments: Any, **options: Any) -> None:
        # Scripts catch this to learn that there is no TPU.
        if tpu is None and "TPU_NAME" not in os.environ:
            raise ValueError("No TPU was named.")
        super().__init__(tf.train.ClusterSpec({}))

    def get_master(self) -> str:
        return ""

    def get_job_name(self) -> None:
        return None
