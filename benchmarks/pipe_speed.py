"""How fast `PipeModeDataset` reads 100 kB records from a FIFO, beside TensorFlow's file reader.

python -m benchmarks.pipe_speed [--rounds=5]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
from benchmarks import figures
from harness.compat import tf
from harness.data.formats import tfrecord

_RECORD_BYTES, _RECORDS = 100_000, 5000


def megabytes_per_second(dataset: Any) -> float:
    began = time.perf_counter()
    size = int(dataset.reduce(0, lambda total, record: total + tf.strings.length(record)))
    if size != _RECORDS * _RECORD_BYTES:
        raise SystemExit(f"the reader gave {size} bytes, and not {_RECORDS * _RECORD_BYTES}")
    return size / 1e6 / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "records")
        file.write_bytes(tfrecord.frame(random.Random(0).randbytes(_RECORD_BYTES)) * _RECORDS)
        channels = json.dumps({"train": {"TrainingInputMode": "Pipe"}})
        Path(scratch, "inputdataconfig.json").write_text(channels)

        def one_round(number: int) -> dict[str, float]:
            os.mkfifo(fifo := Path(scratch, f"train_{number}"))
            with subprocess.Popen(["dd", f"if={file}", f"of={fifo}", "bs=1M", "status=none"]):
                pipe = harness.PipeModeDataset("train", "TFRecord", scratch, scratch, scratch)
                ours = megabytes_per_second(pipe)
            theirs = megabytes_per_second(tf.data.TFRecordDataset(str(file)))
            return {"FIFO, MB/s": ours, "file, MB/s": theirs, "ratio": ours / theirs}

        figures.report_rounds(one_round, rounds)


if __name__ == "__main__":
    main()
