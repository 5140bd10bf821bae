"""Creates pretraining TFRecords from text: in memory as Google does, or in parallel chunks."""

import dataclasses
import itertools
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import psutil

from harness.checkpoints import hub
from harness.cli.flagset import Flags, FlagSet, fill, require, set_if_unset
from harness.data import workers
from harness.data.discovery import FilePatterns
from harness.data.formats import shards, tfrecord
from harness.errors import InputError
from harness.host.hardware import usable_cores
from harness.logs.progress import Progress
from harness.models.bert.pretrain.albert_instances import AlbertInstanceMaker, AlbertSampling
from harness.models.bert.pretrain.instances import Document, InstanceMaker, Sampling
from harness.models.bert.text import Text, no_text, vocabulary_case
from harness.models.bert.tokenization import learn_vocabulary
from harness.storage import atomic, files, placeholders

log = logging.getLogger(__name__)

# Other files in a directory are skipped only if their size is at most this fraction of its *.txt
# files.
_MOST_NOTES_SHARE = 0.1
CHUNK_CHARACTERS = 1 << 20
# Long documents are split, so that each chunk has other documents to sample second segments from.
_MIN_DOCUMENTS_PER_CHUNK = 4
_MEMORY_PER_BYTE, _MEMORY_PER_BYTE_AND_PASS = 12, 2

Documents = list[list[str]]


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.bert_data`."""
    flags.group("Files")
    flags.text(
        "input_file",
        None,
        "Text with one sentence per line and a blank line between documents: comma-separated "
        "files, glob patterns or directories of *.txt.",
    )
    flags.output_file(
        "output_file", None, "Comma-separated TFRecord files, which are filled round-robin."
    )
    flags.integer(
        "num_shards",
        None,
        "Write this many files, named OUTPUT_FILE-00000-of-N and so on.",
        high=99999,
    )
    flags.input_file("vocab_file", "The WordPiece vocabulary, or hf://OWNER/MODEL.")
    flags.integer(
        "vocab_size",
        None,
        "If --vocab_file does not exist, create it from the text with at most this many tokens.",
        64,
    )
    flags.input_file("spm_model_file", "A SentencePiece model, in place of --vocab_file.")
    flags.group("Records")
    flags.switch("do_lower_case", True, "Lowercase the text and strip accents.")
    flags.switch("do_whole_word_mask", False, "Mask all pieces of a word together.")
    flags.integer("max_seq_length", 128, "Tokens in a record.", low=5, high=1 << 16)
    flags.integer("max_predictions_per_seq", 20, "Most masked tokens per record.", high=1 << 16)
    flags.integer("random_seed", 12345, "The seed for all random sampling.", low=None, high=None)
    flags.integer("dupe_factor", 10, "Passes over the text, each with new pairs and masks.")
    flags.number("masked_lm_prob", 0.15, "The fraction of tokens to mask and predict.", high=1)
    flags.number(
        "short_seq_prob",
        0.1,
        "The probability of aiming for sequences shorter than --max_seq_length.",
        high=1,
    )
    flags.choice(
        "dialect",
        None,
        ("google", "nvidia", "albert"),
        "Which original program's rules and defaults apply. Default: albert with --spm_model_file "
        "or any flag of the ALBERT group, otherwise google.",
    )
    flags.group("ALBERT")
    flags.integer("ngram", 3, "The most consecutive words to mask together.", high=1 << 16)
    flags.switch(
        "favor_shorter_ngram",
        True,
        "Mask n consecutive words with probability proportional to 1/n. If false, the order is "
        "reversed to favor longer n-grams.",
    )
    flags.switch(
        "random_next_sentence",
        False,
        "Take negative pairs from other documents, as BERT does, and do not swap segments.",
    )
    flags.switch(
        "do_permutation",
        False,
        "In addition to the masked tokens, shuffle as many other tokens and predict them too.",
    )
    flags.ignored(("input_file_mode",), "input files are always read in text mode.")
    flags.group("Large corpora")
    flags.switch(
        "large_corpus",
        False,
        "Process chunks of text in parallel, in bounded memory. The records follow the same "
        "rules, but differ from those that Google's program makes with the same seed.",
    )
    flags.integer("num_workers", None, "Processes for --large_corpus. Default: one per CPU core.")


@dataclasses.dataclass
class _Maker:
    """Converts documents to pretraining examples, as bytes that can be appended to a TFRecord file.

    It can be pickled and sent to worker processes.

    Attributes:
        text: The vocabulary and tokenizer.
        sampling: How sentence pairs and masked tokens are sampled.
        seed: The value of --random_seed.
    """

    text: Text
    sampling: Sampling
    seed: int

    def records(
        self, text: Iterable[list[str]], seed: int | str, progress: Progress | None = None
    ) -> list[bytes]:
        """Returns shuffled pretraining examples, each with its TFRecord length and checksums.

        Args:
            text: The documents, each a list of lines.
            seed: Seeds the sampling and the shuffle.
            progress: A progress display to update after each document, if any.
        """
        tokenizer, sampling = self.text.tokenizer, self.sampling
        encoded = (list(filter(None, tokenizer.encode(lines))) for lines in text)
        documents: list[Document] = list(filter(None, encoded))
        rng, framed = random.Random(seed), list[bytes]()
        maker = (
            AlbertInstanceMaker(tokenizer, sampling)
            if isinstance(sampling, AlbertSampling)
            else InstanceMaker(tokenizer, sampling)
        )
        for done, examples in enumerate(maker.make(documents, rng), 1):
            framed.extend(map(tfrecord.frame, examples))
            if progress:
                progress.update(done, len(documents) * self.sampling.dupe_factor)
        rng.shuffle(framed)
        return framed

    def chunk(self, task: tuple[int, Documents]) -> tuple[int, list[bytes]]:
        """Converts one chunk of a large corpus to TFRecord entries, as a worker process's task.

        `task` is the chunk's number, which varies the random seed, and its documents. Returns the
        chunk's size in characters, for the progress display, and the entries.
        """
        number, text = task
        return sum(map(_size, text)), self.records(text, f"{self.seed}/{number}")


def create(flags: Flags) -> None:
    """Reads the text in --input_file, and writes pretraining TFRecords to --output_file."""
    require(
        flags,
        "input_file",
        "output_file",
        "spm_model_file" if flags.spm_model_file else "vocab_file",
    )
    sampling = _sampling(flags)
    inputs = text_files(flags.input_file)
    path = Path(flags.vocab_file or ".").expanduser()
    if (known := vocabulary_case(flags)) is not None:
        set_if_unset(flags, do_lower_case=known)
    if flags.vocab_size and not (path.exists() or flags.vocab_file.startswith(hub.SCHEME)):
        lines = itertools.chain.from_iterable(_documents(inputs, CHUNK_CHARACTERS))
        tokens = learn_vocabulary(lines, flags.vocab_size, flags.do_lower_case)
        files.make_directory(path.parent, "--vocab_file")
        atomic.write_text(path, "".join(f"{token}\n" for token in tokens))
    text = Text.given(flags, flags.do_lower_case, flags.dialect == "nvidia")
    assert text is not None
    outputs = shards.shard_paths(flags.output_file, flags.num_shards, [*inputs, str(text.path)])
    log.info("The vocabulary has %d tokens.", len(text.tokenizer.vocabulary))
    # A tokenizer cannot be sent to a worker process, so use a copy that has not built one yet.
    maker = _Maker(dataclasses.replace(text), sampling, flags.random_seed)
    size = sum(map(placeholders.size_of, inputs))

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
            raise no_text(flags.input_file)
    log.info("Wrote %d records to %d file(s) in %s.", writer.count, len(outputs), outputs[0].parent)


def text_files(names: str) -> list[str]:
    """Returns the files that `names`, the value of --input_file, stands for.

    It is a comma-separated list of files, glob patterns and directories. A directory stands for its
    *.txt files. Its other files cause a warning, or `InputError` if their size exceeds a tenth of
    that of the text.
    """
    found = FilePatterns("--input_file", names, in_directory="*.[tT][xX][tT]").expand()
    if others := sorted(set(FilePatterns("--input_file", names).expand()) - set(found)):
        # A few small files are probably notes. If the other files are large, they may be the
        # corpus.
        passed_over, read = (sum(map(placeholders.size_of, paths)) for paths in (others, found))
        if passed_over > _MOST_NOTES_SHARE * read:
            raise InputError(
                "--input_file: only the *.txt files of a directory are read, but this one holds "
                f"much other data, such as {others[0]}. Select the text files with a pattern, "
                "such as 'DIRECTORY/*.txt' or 'DIRECTORY/*'."
            )
        log.warning(
            "--input_file: skipped %d file(s) that are not *.txt, such as %s. To read those too, "
            "use a pattern such as 'DIRECTORY/*'.",
            *(len(others), others[0]),
        )
    return found


def _sampling(flags: Flags) -> Sampling:
    own = ("ngram", "favor_shorter_ngram", "random_next_sentence", "do_permutation")
    given = [name for name in own if flags[name].present]
    is_albert = flags.dialect == "albert" or (not flags.dialect and (given or flags.spm_model_file))
    if is_albert:
        log.info("The dialect is albert.")
        set_if_unset(flags, do_whole_word_mask=True, max_seq_length=512, dupe_factor=40)
    elif given:
        raise InputError(
            f"--{given[0]} works only in the albert dialect, but --dialect={flags.dialect} was "
            "given. Remove one of the two flags."
        )
    return fill(AlbertSampling if is_albert else Sampling, flags)


def _require_memory(size: int, sampling: Sampling) -> None:
    needed = size * (_MEMORY_PER_BYTE + _MEMORY_PER_BYTE_AND_PASS * sampling.dupe_factor)
    if needed > psutil.virtual_memory().total:
        raise InputError(
            f"--input_file: {size / 1e9:.1f} GB of text needs about {needed / 1e9:.0f} GB of "
            "memory, which is more than this machine has. Add --large_corpus to process it in "
            "chunks."
        )


def _documents(paths: Sequence[str], max_characters: float = float("inf")) -> Iterator[list[str]]:
    """Yields each document as a list of lines, splitting any that exceeds `max_characters`.

    As in the originals, only a blank line ends a document. The end of a file does not.
    """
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


def _chunks(paths: Sequence[str]) -> Iterator[Documents]:
    """Reads the text files `paths`, and yields lists of documents of about CHUNK_CHARACTERS each.

    The remainder joins the last chunk. On its own it might be a single document, with no other
    document to sample random next sentences from.
    """
    full: Documents = []
    filling: Documents = []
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
