"""Making pretraining records, in alternation with Google's `create_pretraining_data.py`."""

import sys
import time

from benchmarks import bench, common, contest
from benchmarks.bench import HARNESS, HERE, Bench
from benchmarks.bert_speed import ORIGINAL
from benchmarks.figures import Figure
from harness.data import records as record_files

# Ours gets enough text to fill its workers. Google's, which is no faster on more, gets less.
_OUR_BYTES, _THEIR_BYTES = 10_000_000, 1_000_000


def records(setup: Bench) -> list[Figure]:
    """bert_data --large_corpus on 10 MB with its start-up, against Google's on 1 MB without"""
    text, directory = setup.data("text").read_bytes() + b"\n", setup.directory()
    output = directory / "records"

    def flags(size: int) -> list[str]:
        corpus, size = directory / f"{size}.txt", size // 10 if setup.quick else size
        corpus.write_bytes((text * (size // len(text) + 1))[:size].rpartition(b"\n")[0])
        files = {"input_file": corpus, "output_file": output, "vocab_file": setup.vocabulary}
        return [f"--{name}={path}" for name, path in files.items()]

    command = [sys.executable, "-m", "harness.bert_data", "--large_corpus", *flags(_OUR_BYTES)]
    script: bench.Command = [setup.original_python, HERE / "original_bert.py"]

    def rate(seconds: float) -> float:
        return record_files.count(str(output)) / seconds

    def ours() -> float:
        began = time.perf_counter()
        common.run(command)
        return rate(time.perf_counter() - began)

    with contest.Contestant([*script, "create_pretraining_data", *flags(_THEIR_BYTES)]) as google:
        programs = {HARNESS: ours, ORIGINAL: lambda: rate(google.steps()[0])}
        rates = contest.alternate(programs, setup.rounds())
    return bench.rate_figures(rates, "records", {ORIGINAL: 10})
