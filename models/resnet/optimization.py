"""Computes a ResNet job's number of steps and its learning-rate schedule, as NVIDIA's code does."""

import math

from harness.cli.flagset import MAX_INTEGER, Flags, set_if_unset
from harness.errors import InputError
from harness.models.images.datasets import Synthetic
from harness.models.resnet.config import Schedule
from harness.models.resnet.data import Images
from harness.training import warm_up

_REFERENCE_BATCH = 256
_STOCK_EPOCHS = 90
# MLPerf's (peak rate, warm-up epochs) for global batches below each size.
_LARS_DEFAULTS = ((16384, 10.0, 5), (32768, 25.0, 5), (math.inf, 31.2, 25))


def resolve_schedule(flags: Flags, images: Images, ranks: int) -> Schedule:
    """Returns the learning-rate schedule that the flags ask for, with its lengths in steps.

    Args:
        flags: The parsed flags. If they are unset, --num_train_steps is set in place from
            --num_iter, --run_steps from --run_iter, and --lr_warmup_epochs to suit LARS or a short
            run.
        images: The source of the training data, whose size gives the steps per epoch.
        ranks: The number of Horovod processes, which multiplies the batch size.
    """
    batch = flags.batch_size * flags.num_accumulation_steps * ranks
    if isinstance(images, Synthetic):
        epoch, unit, decay_steps = flags.num_iter, 1, flags.num_iter
    else:
        size = flags.num_train_examples or images.size
        if size < batch:
            raise InputError(
                f"--data_dir: {flags.data_dir} holds about {size} training images, fewer than the "
                f"global batch of {batch}. Lower --batch_size, or set --num_train_examples if that "
                "estimate is wrong."
            )
        epoch = size // batch
        unit = epoch if flags.iter_unit == "epoch" else 1
        stock_steps = _STOCK_EPOCHS * size // batch
        decay_steps = flags.num_iter * epoch if flags.iter_unit == "epoch" else stock_steps
    if flags.num_iter * unit > MAX_INTEGER:
        raise InputError(
            f"--num_iter={flags.num_iter} amounts to more than {MAX_INTEGER:,} steps. Lower "
            "--num_iter."
        )
    set_if_unset(flags, num_train_steps=flags.num_iter * unit)
    if flags.run_iter >= 0:
        set_if_unset(flags, run_steps=flags.run_iter * unit)

    is_lars = flags.optimizer == "lars"
    usual = "polynomial" if is_lars else "step"
    kind = flags.lr_schedule or ("cosine" if flags.cosine_lr else usual)
    if flags["num_train_steps"].present:
        decay_steps = flags.num_train_steps
    peak = flags.lr_init * batch / _REFERENCE_BATCH
    if is_lars and not flags["lr_init"].present:
        _, peak, epochs = next(row for row in _LARS_DEFAULTS if batch < row[0])
        set_if_unset(flags, lr_warmup_epochs=float(epochs))
    warm_up.fit_to_run(flags, "lr_warmup_epochs", flags.num_train_steps / epoch)
    warmup_steps = int(epoch * flags.lr_warmup_epochs)
    counts_epochs = flags.iter_unit == "epoch" and not flags["num_train_steps"].present
    return Schedule(kind, epoch, peak, warmup_steps, decay_steps, counts_epochs)
