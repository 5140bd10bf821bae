"""A replacement for `sagemaker_tensorflow.PipeModeDataset` that works on any TensorFlow version."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.data.formats import framing
from harness.data.pipes import fifos
from harness.errors import HarnessError, InputError
from harness.storage import files

_GROUP_BYTES, _GROUP_SECONDS = 1 << 22, 0.02


class PipeModeDatasetException(InputError):
    """Raised by `PipeModeDataset` for an unknown or non-Pipe channel, or for invalid arguments."""


def PipeModeDataset(
    channel: str,
    record_format: str = "RecordIO",
    state_dir: str = "/opt/ml/pipe_state",
    pipe_dir: str = "/opt/ml/input/data",
    config_dir: str = "/opt/ml/input/config",
    benchmark: bool = False,
    benchmark_records_interval: int = 0,
    max_corrupted_records_to_skip: int = 0,
    *,
    timeout_secs: float = fifos.USUAL_TIMEOUT_SECS,
) -> Any:
    """Returns a `tf.data.Dataset` of the records in a SageMaker Pipe channel, as strings.

    Each iteration over the dataset reads the channel's next pass (epoch).

    Args:
        channel: The channel's name.
        record_format: "RecordIO", "TFRecord" or "TextLine".
        state_dir: The directory that stores how many passes have been read.
        pipe_dir: The directory that holds the channel's FIFOs.
        config_dir: The directory that holds SageMaker's inputdataconfig.json.
        benchmark: Whether to print the records, bytes and seconds at the end of each pass.
        benchmark_records_interval: If not 0, those figures are also printed every this many
            records.
        max_corrupted_records_to_skip: How many consecutive records with a bad checksum may be
            skipped. Only for "TFRecord".
        timeout_secs: How long to wait for a FIFO to appear or to send data.

    Raises:
        PipeModeDatasetException: If the channel is unknown or not in Pipe mode, or an argument is
            invalid.
    """
    channels = files.read_json_object(Path(config_dir, "inputdataconfig.json"), "config_dir")
    if not isinstance(stated := channels.get(channel), dict):
        raise PipeModeDatasetException(
            f"there is no channel {channel!r} in this SageMaker job. Pass one of "
            f"{sorted(channels)} to PipeModeDataset."
        )
    if str(stated.get("TrainingInputMode")).lower() != "pipe":
        raise PipeModeDatasetException(
            f"the channel {channel!r} is not in Pipe mode. Set its input mode to Pipe, or read "
            "its files with another dataset, such as TFRecordDataset."
        )
    if record_format not in framing.FORMATS:
        raise PipeModeDatasetException(
            f"record_format is {record_format!r}, which PipeModeDataset cannot read. Pass one of "
            f"{framing.FORMATS}."
        )
    if max_corrupted_records_to_skip > 0 and record_format != "TFRecord":
        raise PipeModeDatasetException(
            f"only TFRecords can be skipped when corrupt, but record_format is {record_format!r}. "
            "Remove the argument max_corrupted_records_to_skip."
        )
    Path(state_dir).mkdir(parents=True, exist_ok=True)
    pipe = fifos.Pipe(channel, Path(pipe_dir), Path(state_dir), timeout_secs)
    import tensorflow as tf

    def records() -> Iterator[bytes]:
        began, count, size = time.perf_counter(), 0, 0

        def report() -> None:
            seconds = time.perf_counter() - began
            print(
                f"PipeModeDataset {channel}: {count} records, {size} bytes, {seconds:.3f} s",
                flush=True,
            )

        frames = pipe.frames(record_format, max_corrupted_records_to_skip)
        for count, (_, frame) in enumerate(frames, 1):
            size += len(frame.payload)
            if benchmark_records_interval and count % benchmark_records_interval == 0:
                report()
            yield frame.payload
        if benchmark:
            report()

    def boxed() -> Iterator[Any]:
        import numpy as np

        # NumPy's own string type would drop trailing zero bytes.
        return (np.array(group, object) for group in _grouped(records()))

    groups = tf.compat.v1.data.Dataset.from_generator(boxed, tf.string, tf.TensorShape([None]))
    return groups.unbatch()


def _grouped(payloads: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yields the records `payloads` in lists, since each call from TensorFlow into Python is slow.

    A list ends once it has 4 MiB or has taken 20 ms to fill. If reading raises a `HarnessError`,
    the records before it are yielded first.
    """
    group: list[bytes] = []
    size, began = 0, time.monotonic()
    try:
        for payload in payloads:
            group.append(payload)
            size += len(payload)
            if size >= _GROUP_BYTES or time.monotonic() - began >= _GROUP_SECONDS:
                yield group
                group, size, began = [], 0, time.monotonic()
    except HarnessError:
        yield group
        raise
    yield group
