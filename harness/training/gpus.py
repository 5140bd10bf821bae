"""Gives each rank one GPU, and checks that the GPUs can be used and reach each other."""

import logging
import socket

from harness.cluster.base import Cluster
from harness.compat import pci_bus_id, tf, use_only_gpu
from harness.errors import InputError
from harness.host import gpu_faults
from harness.training.options import SpeedOptions

log = logging.getLogger(__name__)


def count_usable(options: SpeedOptions) -> int:
    """Returns how many GPUs this rank may choose from, without initializing any of them.

    That is 0 with --cpu. It raises `InputError` if there are GPUs but none has the index --gpu_id.
    """
    if options.cpu:
        return 0
    count = len(tf.config.experimental.list_physical_devices("GPU"))
    gpu_faults.require_usable(tensorflow_has_gpus=count > 0)
    if 0 < count <= options.gpu_id:
        raise InputError(
            f"--gpu_id={options.gpu_id}: the GPUs here are 0 to {count - 1}. Pass one of those."
        )
    return count


def claim(options: SpeedOptions, cluster: Cluster, count: int) -> int | None:
    """Hides all GPUs but this rank's from TensorFlow, and returns its index, or None if no GPU.

    Call it before any `tf.function` is traced, since tracing initializes every visible GPU.

    Args:
        options: The flags, whose --gpu_id picks the GPU if there is only one rank.
        cluster: The ranks. With several, the local rank picks the GPU.
        count: The number of usable GPUs, from `count_usable`.
    """
    wanted = cluster.launch.local_rank if cluster.size > 1 else options.gpu_id
    # Slurm may show each rank only its own GPU.
    index = wanted % count if count else None
    if not use_only_gpu(index):
        raise InputError(
            f"this rank needs GPU {index}, but TensorFlow has already opened another in this "
            "process. Run no eager op before training, not even at import, or first call "
            "tf.config.set_visible_devices with this rank's GPU."
        )
    return index


def choose_transport(cluster: Cluster, config: tf.ConfigProto, on_gpu: bool) -> None:
    """Tells `cluster` whether to run all-reduces on the GPUs or the CPU, and runs one as a test.

    They run on the GPUs only if each rank has its own. Every rank must call it.

    Args:
        cluster: The ranks.
        config: This rank's session config.
        on_gpu: Whether this rank computes on a GPU. If the ranks differ in that, all raise
            `InputError`.
    """
    if cluster.size == 1:
        return
    cards = cluster.gather(f"{socket.gethostname()} {pci_bus_id(config)}" if on_gpu else None)
    if None in cards and any(cards):
        raise InputError(
            f"rank {cards.index(None)} has no GPU that TensorFlow can use, and other ranks have "
            "one. Run 'python -m harness.doctor' on that rank's host, or pass --cpu to all ranks."
        )
    is_shared = len(set(cards)) < len(cards)
    if on_gpu and is_shared:
        log.warning(
            "%d ranks share %d GPU(s), which NCCL does not allow, so gradients are all-reduced "
            "on the CPU. For more speed, launch one rank for each GPU.",
            len(cards),
            len(set(cards)),
        )
    elif on_gpu and (fault := gpu_faults.find_hidden_peers()):
        log.warning("%s. %s", *fault)
    cluster.place_collectives(own_gpus=on_gpu and not is_shared)
    cluster.check_allreduce(config)
