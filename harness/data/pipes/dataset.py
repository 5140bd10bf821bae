"""`sagemaker_tensorflow.PipeModeDataset`, for any TensorFlow."""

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
    """A channel is unknown or is not a pipe, or the arguments do not fit together."""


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
    """A `tf.data.Dataset` of a Pipe channel's records. Each iteration reads the next pass."""
    channels = files.read_json_object(Path(config_dir, "inputdataconfig.json"), "config_dir")
    if not isinstance(stated := channels.get(channel), dict):
        raise PipeModeDatasetException(
            f"there is no channel {channel!r}. Give one of {sorted(channels)}."
        )
    if str(stated.get("TrainingInputMode")).lower() != "pipe":
        raise PipeModeDatasetException(
            f"the channel {channel!r} is not in Pipe mode. Read its files."
        )
    if record_format not in framing.FORMATS:
        raise PipeModeDatasetException(
            f"record_format is {record_format!r}. Give one of {framing.FORMATS}."
        )
    if max_corrupted_records_to_skip > 0 and record_format != "TFRecord":
        raise PipeModeDatasetException(
            "only TFRecords can be skipped. Drop max_corrupted_records_to_skip."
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
    """A call from TensorFlow into Python costs far more than a record. Errors keep their place."""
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
