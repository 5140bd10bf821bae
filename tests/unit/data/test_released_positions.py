"""Data positions that the releases' own code wrote finish their epoch with today's."""

import functools
import gzip
import itertools
import json
import sys

import pytest

from harness.data.file_source import FileSource
from harness.data.order import pieces
from harness.data.streams import Position, Share
from tests.support.corpora import corpus_of, corpus_with, numbers_in
from tests.support.processes import Command
from tests.support.releases import check_out

GZIP = functools.partial(gzip.compress, compresslevel=1)
COUNT, BATCH, STEPS = 3600, 10, 30
CORPORA = {
    "two sizes": ([[500] * 1800, [5000] * 1800], bytes),
    "one compressed file": ([[2500] * COUNT], GZIP),
    "three compressed files": ([[2500] * 1200] * 3, GZIP),
    "many compressed files": ([[2500] * 40] * 90, GZIP),
    "many tiny files": ([[10] * 12] * 300, bytes),
}
IMPORTS = {
    "cfee04d": """
from harness.data import example
from harness.data.damage import DamageBudget as Limit
from harness.data.streams import FileSource
""",
    "3fa0d21": """
from harness.data.corruption import CorruptRecordLimit as Limit
from harness.data.file_source import FileSource
from harness.data.formats import example
""",
}
READ = f"""
import itertools, json, os, sys, harness
from harness.data.corpus import Corpus
from harness.data.discovery import FilePatterns
from harness.data.schema import Schema
from harness.data.streams import Position, Share
assert harness.__file__.startswith(os.getcwd()), harness.__file__
found = {{}}
for name, ranks in itertools.product(os.listdir(sys.argv[1]), (1, 2)):
    files = FilePatterns("--data", os.path.join(sys.argv[1], name))
    source, seen, cursors = FileSource(Corpus(files, Schema(()), Limit(0))), [], []
    for rank in range(ranks):
        batches = source.training_batches(Position(5), {BATCH}, Share(rank, ranks))
        for batch in itertools.islice(batches, {STEPS}):
            seen += [example.decode(record.payload)["n"][1][0] for record in batch.records]
        cursors.append(getattr(batch, "cursor", None))
    saved = cursors if cursors[0] else batch.position
    found[f"{{name}} {{ranks}}"] = seen, {{source.fingerprint: saved}}
with open("found.json", "w") as file:
    json.dump(found, file)
"""

pytestmark = pytest.mark.xdist_group("released positions")


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpora")
    for name, (files, pack) in CORPORA.items():
        corpus_with(root / name, files, [pack])
    return root


@pytest.fixture(scope="module", params=IMPORTS)
def released(request, corpora, tmp_path_factory):
    """For each corpus and number of ranks, the records that were taken and the saved positions."""
    tree = check_out(request.param, tmp_path_factory.mktemp("release"), "harness")
    script = IMPORTS[request.param] + READ
    Command(sys.executable, "-c", script, corpora, cwd=tree).result().ok()
    return json.loads((tree / "found.json").read_text())


def first_position(saved):
    """Cursors have been given to the source already."""
    return Position(*saved) if isinstance(saved[0], int) else Position(0)


def resume(corpus, positions, ranks, steps):
    """The records of some steps, and the positions after them."""
    source = FileSource(corpus).in_order(None, positions)
    position = first_position(positions[source.fingerprint])
    seen, last = [], []
    for rank in range(ranks):
        stream = source.training_batches(position, BATCH, Share(rank, ranks))
        batches = list(itertools.islice(stream, steps))
        seen += [number for batch in batches for number in numbers_in(batch)]
        last.append(batches[-1])
    after = [batch.cursor for batch in last] if last[0].cursor else last[0].position
    return seen, json.loads(json.dumps({source.fingerprint: after}))


@pytest.mark.parametrize("name", CORPORA)
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 3)])
def test_a_released_run_finishes_its_epoch_and_begins_the_next(
    corpora, released, name, before, after
):
    corpus, (seen, positions) = corpus_of(corpora / name, []), released[f"{name} {before}"]
    first, positions = resume(corpus, positions, after, 7)
    rest, positions = resume(corpus, positions, after, (COUNT - len(seen)) // after // BATCH - 7)
    assert sorted(seen + first + rest) == list(range(COUNT))
    following, _ = resume(corpus, positions, 1, COUNT // BATCH)
    assert sorted(following) == list(range(COUNT))


@pytest.mark.parametrize("name", ["two sizes", "many compressed files"])
def test_a_released_run_on_a_large_corpus_loses_no_record(corpora, released, name, monkeypatch):
    """Each rank then reads only a part of what is left, and they may finish some steps apart."""
    monkeypatch.setattr(pieces, "_MAX_COMMON_BYTES", 0)
    seen, positions = released[f"{name} 2"]
    source = FileSource(corpus_of(corpora / name, [])).in_order(None, positions)
    position = first_position(positions[source.fingerprint])
    for rank in range(3):
        for batch in source.training_batches(position, 1, Share(rank, 3)):
            if (batch.cursor.next_epoch - 1 if batch.cursor else batch.position.epoch) > 0:
                break
            seen = seen + numbers_in(batch)
    assert sorted(seen) == list(range(COUNT))
