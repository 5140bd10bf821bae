"""The cost of reading records: the bytes read from a disk or S3, and the speed of a FIFO."""

import contextlib
import gzip
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

import harness
from benchmarks.bench import Bench
from benchmarks.figures import Figure, ratios, single
from benchmarks.processes import Failure
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example, tfrecord
from harness.data.input import Input
from harness.data.schema import Schema
from harness.data.sources import open_source
from harness.data.streams import Position, Share

_SHARDS = [f"part-{number:03}" for number in range(128)]
# The targets for the bytes read over the bytes trained on.
_MAX_RATIO = {"s3": 1.2, "disk": 2.0}
# For each kind of record: the batch size, and a function that makes up a record's content.
_KINDS: dict[str, tuple[int, Callable[[random.Random], bytes]]] = {
    # About the size of a record of 128 tokens, and as compressible.
    "bert": (64, lambda rng: rng.randbytes(rng.randint(150, 350)) + bytes(450)),
    "imagenet": (256, lambda rng: rng.randbytes(int(rng.lognormvariate(11.45, 0.55)))),
}
_PIPE_RECORD_BYTES = 100_000


def read_bytes(setup: Bench) -> Iterator[Figure]:
    """Counts the bytes that rank 0 reads over an epoch, for each byte that it trains on.

    The records are on a disk, and on an S3 server on loopback that counts what it sends.
    """
    from tools.s3_server import Server

    megabytes, rank_counts = (48, [8]) if setup.quick else (1024, [1, 4, 64])
    kinds, server = ["bert"] if setup.quick else setup.chosen(_KINDS), Server("corpora")
    for kind, is_compressed in itertools.product(kinds, (False, True)):
        content, count = _shard(kind, (megabytes << 20) // len(_SHARDS))
        stored, directory = gzip.compress(content) if is_compressed else content, setup.directory()
        server.fill(_SHARDS, stored)
        (directory / _SHARDS[0]).write_bytes(stored)
        for name in _SHARDS[1:]:
            (directory / name).hardlink_to(directory / _SHARDS[0])
        places = {"s3": server.url("part-*"), "disk": str(directory)}
        for store, ranks in itertools.product(places, rank_counts):
            # The batch shrinks if a rank's whole share would not fill four.
            share = count * len(_SHARDS) // ranks
            batch = min(_KINDS[kind][0], share // 4)
            found = _read_epoch(setup, server, places[store], batch, share // batch, ranks)
            first, read, trained, tmpdir, memory = found
            name = f"{kind}{', GZIP' * is_compressed}, {store}, {ranks} rank(s)"
            ratio = read / (trained * len(stored) / len(content))
            yield single(f"{name}: read over trained on", ratio, under=_MAX_RATIO[store])
            yield single(f"{name}: MB before the first batch", first / 1e6, under=64)
            yield single(f"{name}: MB in TMPDIR", tmpdir / 1e6, under=256)
            yield single(f"{name}: MB of memory", memory / 1e6, form=".0f")
            if server.sent:
                yield single(f"{name}: kB a request", read / len(server.sent) / 1e3, form=".0f")
    server.stop()


def _shard(kind: str, size: int) -> tuple[bytes, int]:
    """Returns the content of a shard of at least `size` bytes, and the number of its records."""
    rng, records, total = random.Random(0), [], 0
    while total < size:
        records.append(tfrecord.frame(example.encode({}, {}, {"x": _KINDS[kind][1](rng)})))
        total += len(records[-1])
    return b"".join(records), len(records)


def _read_epoch(setup: Bench, server: Any, place: str, *sizes: int) -> tuple[int, ...]:
    """Runs `_rank` in a new process, with `sizes` as its batch size, steps and ranks.

    Returns:
        The bytes read before the first batch, read in all, trained on, held in temporary files,
        and added to the process's memory.
    """
    server.sent.clear()
    context, is_remote = multiprocessing.get_context("spawn"), "://" in place
    (ours, theirs), scratch = context.Pipe(), str(setup.directory())
    env = {**server.env, "TMPDIR": scratch, "XDG_CACHE_HOME": scratch}
    process = context.Process(target=_rank, args=(place, *sizes, env, theirs))
    process.start()
    theirs.close()
    first = ours.recv()
    first = sum(server.sent) if is_remote else first
    ours.send(None)
    read, *rest = ours.recv()
    process.join()
    return first, sum(server.sent) if is_remote else read, *rest


def _rank(place: str, batch: int, steps: int, ranks: int, env: dict[str, str], parent: Any) -> None:
    """Reads rank 0's batches, and reports to `parent` after the first batch and after the last."""
    os.environ.update(env)
    began, memory = _bytes_from_files(), psutil.Process().memory_info().rss
    wanted = Input(FilePatterns("data", place), Schema(()), batch)
    source = open_source(wanted, CorruptRecordLimit(0))
    batches = source.training_batches(Position(1), batch, Share(0, ranks))
    trained = tmpdir = peak = 0
    for step, found in enumerate(itertools.islice(batches, steps)):
        if not step:
            parent.send(_bytes_from_files() - began)
            parent.recv()
        trained += sum(len(record.payload) + tfrecord.FRAMING_BYTES for record in found.records)
        if step % (steps // 20 + 1) == 0:
            tmpdir = max(tmpdir, _bytes_open_in(env["TMPDIR"]))
            peak = max(peak, psutil.Process().memory_info().rss - memory)
    parent.send((_bytes_from_files() - began, trained, tmpdir, peak))


def _bytes_from_files() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _bytes_open_in(directory: str) -> int:
    """Returns the size of this process's open files in a directory, including nameless ones."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_blocks * 512 if os.readlink(link).startswith(directory) else 0
    return total


def pipe(setup: Bench) -> Iterator[Figure]:
    """Times `PipeModeDataset` on a FIFO against `TFRecordDataset` on a file, in 100 kB records."""
    from harness.compat import tf

    count, scratch = 50 if setup.quick else 5000, str(setup.scratch)
    file = setup.scratch / "records"
    file.write_bytes(tfrecord.frame(random.Random(0).randbytes(_PIPE_RECORD_BYTES)) * count)
    channels = json.dumps({"train": {"TrainingInputMode": "Pipe"}})
    Path(scratch, "inputdataconfig.json").write_text(channels)

    def megabytes_per_second(dataset: Any) -> float:
        began = time.perf_counter()
        size = int(dataset.reduce(0, lambda total, record: total + tf.strings.length(record)))
        if size != (expected := count * _PIPE_RECORD_BYTES):
            raise Failure(f"expected {expected} bytes of records from the reader, but got {size}.")
        return size / 1e6 / (time.perf_counter() - began)

    ours, theirs = [], []
    for number in range(setup.rounds(5)):
        os.mkfifo(fifo := Path(scratch, f"train_{number}"))
        with subprocess.Popen(["dd", f"if={file}", f"of={fifo}", "bs=1M", "status=none"]):
            dataset = harness.PipeModeDataset("train", "TFRecord", scratch, scratch, scratch)
            ours.append(megabytes_per_second(dataset))
        theirs.append(megabytes_per_second(tf.data.TFRecordDataset(str(file))))
    yield Figure("FIFO, MB/s", ours, 200, form=".0f")
    yield Figure("File, MB/s", theirs, form=".0f")
    yield Figure("The first over the second", ratios(ours, theirs))
