"""The bytes that one rank reads for each byte that it trains on, over an epoch.

python -m benchmarks.read_bytes [--megabytes=1024] [--ranks=1,4,64] [--data=bert,imagenet]

The store is a real S3 server on loopback, which counts what it sends. Rank 0 stands in for all.
"""

import argparse
import contextlib
import gzip
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example, tfrecord
from harness.data.input import Input
from harness.data.schema import Schema
from harness.data.sources import open_source
from harness.data.streams import Position, Share
from tools.s3_server import Server

SHARDS = 128
MAX_RATIO = {"s3": 1.2, "disk": 2.0}
MAX_FIRST_BYTES, MAX_TMPDIR_BYTES = 64e6, 256e6


class Data(NamedTuple):
    batch_size: int
    payload: Callable[[random.Random], bytes]


DATA = {
    # About the size of a record of 128 tokens, and as compressible.
    "bert": Data(64, lambda rng: rng.randbytes(rng.randint(150, 350)) + bytes(450)),
    "imagenet": Data(256, lambda rng: rng.randbytes(int(rng.lognormvariate(11.45, 0.55)))),
}


class Reading(NamedTuple):
    read: int
    before_first_batch: int
    requests: int
    tmpdir: int
    memory: int


def make_shard(data: Data, size: int) -> tuple[bytes, int]:
    """Its content, and the number of its records."""
    rng, records, total = random.Random(0), [], 0
    while total < size:
        records.append(tfrecord.frame(example.encode({}, {}, {"x": data.payload(rng)})))
        total += len(records[-1])
    return b"".join(records), len(records)


def _bytes_from_files() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _open_in(directory: str) -> int:
    """Temporary files have no name, so they are found among the open ones."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_blocks * 512 if os.readlink(link).startswith(directory) else 0
    return total


def _rank(place: str, batch: int, steps: int, ranks: int, env: dict[str, str], pipe: Any) -> None:
    os.environ.update(env)
    began, memory, tmpdir = _bytes_from_files(), psutil.Process().memory_info().rss, 0
    source = open_source(
        Input(FilePatterns("data", place), Schema(()), batch), CorruptRecordLimit(0)
    )
    batches = source.training_batches(Position(1), batch, Share(0, ranks))
    trained = peak = 0
    for step, found in enumerate(itertools.islice(batches, steps)):
        if not step:
            pipe.send(_bytes_from_files() - began)
            pipe.recv()
        trained += sum(len(record.payload) + tfrecord.FRAMING_BYTES for record in found.records)
        if step % (steps // 20 + 1) == 0:
            tmpdir = max(tmpdir, _open_in(env["TMPDIR"]))
            peak = max(peak, psutil.Process().memory_info().rss - memory)
    pipe.send((_bytes_from_files() - began, trained, tmpdir, peak))


def measure(server: Server, place: str, batch: int, steps: int, ranks: int) -> tuple[Reading, int]:
    """What the rank read, in a process of its own, and the bytes of the records that it got."""
    server.sent.clear()
    context, is_remote = multiprocessing.get_context("spawn"), "://" in place
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as scratch:
        env = {**server.env, "TMPDIR": scratch, "XDG_CACHE_HOME": scratch}
        process = context.Process(target=_rank, args=(place, batch, steps, ranks, env, theirs))
        process.start()
        theirs.close()
        first = ours.recv()
        first = sum(server.sent) if is_remote else first
        ours.send(None)
        read, trained, tmpdir, memory = ours.recv()
        process.join()
    read = sum(server.sent) if is_remote else read
    return Reading(read, first, len(server.sent), tmpdir, memory), trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--ranks", default="1,4,64")
    parser.add_argument("--data", default=",".join(DATA))
    arguments = parser.parse_args()
    print("| Records | From | Ranks | Read over trained on | MB before the first batch ", end="")
    print("| kB a request | TMPDIR, MB | Memory, MB |\n|---|---|---|---|---|---|---|---|")
    server, is_met = Server("corpora"), True
    for name, is_compressed in itertools.product(arguments.data.split(","), (False, True)):
        content, count = make_shard(DATA[name], (arguments.megabytes << 20) // SHARDS)
        stored = gzip.compress(content) if is_compressed else content
        server.fill([f"part-{number:03}" for number in range(SHARDS)], stored)
        with tempfile.TemporaryDirectory() as directory:
            (first := Path(directory, "part-000")).write_bytes(stored)
            for number in range(1, SHARDS):
                Path(directory, f"part-{number:03}").hardlink_to(first)
            places = {"s3": server.url("part-*"), "disk": directory}
            for kind, ranks in itertools.product(places, map(int, arguments.ranks.split(","))):
                # The batch shrinks if a rank's whole share would not fill four.
                share = count * SHARDS // ranks
                batch = min(DATA[name].batch_size, share // 4)
                found, trained = measure(server, places[kind], batch, share // batch, ranks)
                ratio = found.read / (trained * len(stored) / len(content))
                is_met &= ratio <= MAX_RATIO[kind] and found.before_first_batch <= MAX_FIRST_BYTES
                is_met &= found.tmpdir < MAX_TMPDIR_BYTES
                request = f"{found.read / found.requests / 1e3:.0f}" if found.requests else ""
                print(
                    f"| {name}{', GZIP' * is_compressed} | {kind} | {ranks} | {ratio:.2f} "
                    f"| {found.before_first_batch / 1e6:.1f} | {request} "
                    f"| {found.tmpdir / 1e6:.0f} | {found.memory / 1e6:.0f} |",
                    flush=True,
                )
    server.stop()
    print("Every target is met." if is_met else "A target is missed.")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
