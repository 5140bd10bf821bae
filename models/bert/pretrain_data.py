"""Text files to pretraining records: all at once as Google does it, or in parallel chunks."""

import dataclasses
import functools
import itertools
import logging
import os
import random
from collections.abc import Iterable, Iterator, Sequence

import psutil

from harness import files
from harness.cli.flagset import Flags, FlagSet, require
from harness.data import shards, tfrecord, workers
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.models.bert.instances import Document, InstanceMaker, Sampling
from harness.models.bert.tokenization import Tokenizer, read_vocabulary
from harness.reporting.progress import Progress
from harness.training.host import usable_cores

log = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 20
# Longer documents are cut, so that a chunk has others to draw second segments from.
_MIN_DOCUMENTS_PER_CHUNK = 4
_MEMORY_PER_BYTE, _MEMORY_PER_BYTE_AND_PASS = 12, 2

Text = list[list[str]]


def define_flags(flags: FlagSet) -> None:
    flags.group("Files")
    flags.text(
        "input_file",
        None,
        "Text with one sentence a line and a blank line between documents: a comma list of "
        "files, patterns, and directories of *.txt.",
    )
    flags.text("output_file", None, "A comma list of record files, which are filled in turn.")
    flags.integer("num_shards", None, "Write OUTPUT_FILE-00000-of-N and so on.", high=99999)
    flags.input_file("vocab_file", "The WordPiece vocabulary.")
    flags.group("Records")
    flags.switch("do_lower_case", True, "Lower the case and strip accents.")
    flags.switch("do_whole_word_mask", False, "Mask all pieces of a word together.")
    flags.integer("max_seq_length", 128, "Tokens in a record.", low=5, high=1 << 16)
    flags.integer("max_predictions_per_seq", 20, "Masked slots in a record.", high=1 << 16)
    flags.integer("random_seed", 12345, "Seed of every draw.", low=None, high=None)
    flags.integer("dupe_factor", 10, "Passes over the text, each paired and masked anew.")
    flags.number("masked_lm_prob", 0.15, "Share of tokens to predict.", high=1)
    flags.number("short_seq_prob", 0.1, "Chance that a pass makes short pairs.", high=1)
    flags.choice("dialect", "google", ("google", "nvidia"), "Whose tokenizer to follow.")
    flags.group("Large corpora")
    flags.switch(
        "large_corpus",
        False,
        "Work on chunks of text in parallel, in bounded memory. The records follow the same "
        "rules, but are not Google's for the seed.",
    )
    flags.integer("num_workers", None, "Processes for --large_corpus. Default: one a core.")


@dataclasses.dataclass
class _Maker:
    vocabulary: dict[str, int]
    sampling: Sampling
    lower_case: bool
    nvidia: bool
    seed: int

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.vocabulary, self.lower_case, self.nvidia)

    def records(
        self, text: Iterable[list[str]], seed: int | str, progress: Progress | None = None
    ) -> list[bytes]:
        encoded = (list(filter(None, self._tokenizer.encode(lines))) for lines in text)
        documents: list[Document] = list(filter(None, encoded))
        rng, framed = random.Random(seed), list[bytes]()
        made = InstanceMaker(self.vocabulary, self.sampling).make(documents, rng)
        for done, examples in enumerate(made, 1):
            framed.extend(map(tfrecord.frame, examples))
            if progress:
                progress.update(done, len(documents) * self.sampling.dupe_factor)
        rng.shuffle(framed)
        return framed

    def chunk(self, task: tuple[int, Text]) -> tuple[int, list[bytes]]:
        number, text = task
        return sum(map(_size, text)), self.records(text, f"{self.seed}/{number}")


def create(flags: Flags) -> None:
    require(flags, "input_file", "output_file", "vocab_file")
    inputs = FilePatterns("--input_file", flags.input_file, in_directory="*.txt").expand()
    outputs = shards.shard_paths(flags.output_file, flags.num_shards, [*inputs, flags.vocab_file])
    sampling = Sampling(**{f.name: getattr(flags, f.name) for f in dataclasses.fields(Sampling)})
    vocabulary, nvidia = read_vocabulary(flags.vocab_file), flags.dialect == "nvidia"
    maker = _Maker(vocabulary, sampling, flags.do_lower_case, nvidia, flags.random_seed)
    size = sum(map(os.path.getsize, inputs))

    with shards.writing(outputs) as writer:
        if flags.large_corpus:
            count = flags.num_workers or usable_cores()
            results = workers.map_in_order(maker.chunk, enumerate(_chunks(inputs)), count)
            with Progress("Making records", "kB", size // 1000) as progress:
                done = 0
                for characters, framed in results:
                    writer.write(framed)
                    done += characters
                    progress.update(done // 1000)
        else:
            _require_memory(size, sampling)
            with Progress("Making records", "documents") as progress:
                writer.write(maker.records(_documents(inputs), maker.seed, progress))
        if not writer.count:
            raise InputError(f"--input_file: {flags.input_file} holds no text. Check the files.")
    log.info("Wrote %d records to %d file(s) in %s.", writer.count, len(outputs), outputs[0].parent)


def _require_memory(size: int, sampling: Sampling) -> None:
    needed = size * (_MEMORY_PER_BYTE + _MEMORY_PER_BYTE_AND_PASS * sampling.dupe_factor)
    if needed > psutil.virtual_memory().total:
        raise InputError(
            f"--input_file: {size / 1e9:.1f} GB of text needs about {needed / 1e9:.0f} GB of "
            "memory, which is more than there is. Add --large_corpus."
        )


def _documents(paths: Sequence[str], max_characters: float = float("inf")) -> Iterator[list[str]]:
    """As in the originals, only a blank line ends a document; the end of a file does not."""
    document: list[str] = []
    characters = 0
    lines = itertools.chain.from_iterable(files.read_lines(p, "--input_file") for p in paths)
    for line in itertools.chain(map(str.strip, lines), [""]):
        if line:
            document.append(line)
            characters += len(line)
        if document and (not line or characters >= max_characters):
            yield document
            document, characters = [], 0


def _chunks(paths: Sequence[str]) -> Iterator[Text]:
    """The last chunk takes in the remainder, which alone might be a single document."""
    full: Text = []
    filling: Text = []
    characters = 0
    for document in _documents(paths, CHUNK_CHARACTERS // _MIN_DOCUMENTS_PER_CHUNK):
        filling.append(document)
        characters += _size(document)
        if characters >= CHUNK_CHARACTERS:
            if full:
                yield full
            full, filling, characters = filling, [], 0
    yield full + filling


def _size(document: list[str]) -> int:
    return sum(map(len, document)) + len(document)
