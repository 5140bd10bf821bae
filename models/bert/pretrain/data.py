"""Turns text files into pretraining records: all at once as Google does, or in parallel chunks."""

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
from harness.models.bert.text import Text, vocabulary_case
from harness.models.bert.tokenization import learn_vocabulary
from harness.storage import atomic, files, placeholders

log = logging.getLogger(__name__)

# How large a folder's other files may be, beside its *.txt files, and still be passed over.
_MOST_NOTES_SHARE = 0.1
CHUNK_CHARACTERS = 1 << 20
# Longer documents are cut, so that a chunk has others to draw second segments from.
_MIN_DOCUMENTS_PER_CHUNK = 4
_MEMORY_PER_BYTE, _MEMORY_PER_BYTE_AND_PASS = 12, 2

Documents = list[list[str]]


def define_flags(flags: FlagSet) -> None:
    flags.group("Files")
    flags.text(
        "input_file",
        None,
        "Text with one sentence a line and a blank line between documents: a comma list of "
        "files, patterns, and directories of *.txt.",
    )
    flags.output_file(
        "output_file", None, "A comma list of record files, which are filled in turn."
    )
    flags.integer("num_shards", None, "Write OUTPUT_FILE-00000-of-N and so on.", high=99999)
    flags.input_file("vocab_file", "The WordPiece vocabulary, or hf://OWNER/MODEL.")
    flags.integer(
        "vocab_size", None, "If --vocab_file is not there, make one this large from the text.", 64
    )
    flags.input_file("spm_model_file", "A SentencePiece model to use in its place.")
    flags.group("Records")
    flags.switch("do_lower_case", True, "Lower the case and strip accents.")
    flags.switch("do_whole_word_mask", False, "Mask all pieces of a word together.")
    flags.integer("max_seq_length", 128, "Tokens in a record.", low=5, high=1 << 16)
    flags.integer("max_predictions_per_seq", 20, "Masked slots in a record.", high=1 << 16)
    flags.integer("random_seed", 12345, "Seed of every draw.", low=None, high=None)
    flags.integer("dupe_factor", 10, "Passes over the text, each paired and masked anew.")
    flags.number("masked_lm_prob", 0.15, "Share of tokens to predict.", high=1)
    flags.number("short_seq_prob", 0.1, "Chance that a pass makes short pairs.", high=1)
    flags.choice(
        "dialect",
        None,
        ("google", "nvidia", "albert"),
        "Whose rules and defaults apply. Default: albert with --spm_model_file or a flag of the "
        "next group, and otherwise google.",
    )
    flags.group("ALBERT")
    flags.integer("ngram", 3, "Most words in a masked run.", high=1 << 16)
    flags.switch("favor_shorter_ngram", True, "A run of n words has weight 1/n; else the reverse.")
    flags.switch("random_next_sentence", False, "Pair with other documents, and swap nothing.")
    flags.switch("do_permutation", False, "Also shuffle as many tokens again, and predict them.")
    flags.ignored(("input_file_mode",), "text is always read as text.")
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
    text: Text
    sampling: Sampling
    seed: int

    def records(
        self, text: Iterable[list[str]], seed: int | str, progress: Progress | None = None
    ) -> list[bytes]:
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
        number, text = task
        return sum(map(_size, text)), self.records(text, f"{self.seed}/{number}")


def create(flags: Flags) -> None:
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
    # A tokenizer cannot be sent to another process, so this copy makes its own.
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
            raise InputError(f"--input_file: {flags.input_file} holds no text. Check the files.")
    log.info("Wrote %d records to %d file(s) in %s.", writer.count, len(outputs), outputs[0].parent)


def text_files(names: str) -> list[str]:
    found = FilePatterns("--input_file", names, in_directory="*.[tT][xX][tT]").expand()
    if others := sorted(set(FilePatterns("--input_file", names).expand()) - set(found)):
        # A few small files are a corpus's notes. Otherwise the *.txt files may be the notes.
        passed_over, read = (sum(map(placeholders.size_of, paths)) for paths in (others, found))
        if passed_over > _MOST_NOTES_SHARE * read:
            raise InputError(
                f"--input_file: a folder holds much besides its *.txt files, such as {others[0]}. "
                "Say which files are the text, with a pattern such as 'FOLDER/*.txt' or 'FOLDER/*'."
            )
        log.warning(
            "--input_file: %d file(s) that are not *.txt are passed over, such as %s. To read "
            "those too, name them by a pattern.",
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
            f"--{given[0]} is ALBERT's, and --dialect={flags.dialect} has no such masking. "
            "Drop one of the two."
        )
    return fill(AlbertSampling if is_albert else Sampling, flags)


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


def _chunks(paths: Sequence[str]) -> Iterator[Documents]:
    """The last chunk takes in the remainder, which alone might be a single document."""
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
