"""`tf.contrib.distribute`, whose strategy counted GPUs where today's names them."""

from typing import Any

from harness.compat import tf


class MirroredStrategy(tf.distribute.MirroredStrategy):
    """Today's MirroredStrategy, with the old arguments."""

    def __init__(
        self,
        devices: list[str] | None = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: Any = None,
        auto_shard_dataset: bool = False,
        cross_tower_ops: Any = None,
    ) -> None:
        count = num_gpus_per_worker if num_gpus is None else num_gpus
        if devices is None and count is not None:
            devices = [f"/device:GPU:{index}" for index in range(count)] or ["/device:CPU:0"]
        super().__init__(devices, cross_device_ops or cross_tower_ops)


class CollectiveAllReduceStrategy(tf.distribute.experimental.MultiWorkerMirroredStrategy):
    """MultiWorkerMirroredStrategy, which takes all visible GPUs."""

    def __init__(self, num_gpus_per_worker: int = 0, **options: Any) -> None:
        super().__init__(**options)


class ParameterServerStrategy(tf.distribute.experimental.ParameterServerStrategy):
    """Today's ParameterServerStrategy, which takes all visible GPUs."""

    def __init__(self, num_gpus_per_worker: int = 0) -> None:
        super().__init__()
