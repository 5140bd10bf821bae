"""Learns a WordPiece vocabulary with `tokenizers`, or a SentencePiece model, from plain text."""

import collections
import io
import logging
import re
from collections.abc import Callable, Iterator

from harness.cli.flagset import Flags, FlagSet, require
from harness.errors import InputError, first_line
from harness.host.hardware import usable_cores
from harness.models.bert import sentence_pieces
from harness.models.bert.pretrain.data import text_files
from harness.models.bert.text import no_text, output_path
from harness.models.bert.tokenization import SPECIAL_TOKENS, Tokenizer
from harness.storage import atomic, files

log = logging.getLogger(__name__)

Lines = Callable[[], Iterator[str]]

# Punctuation and symbols that are separate tokens in ALBERT's released model.
_MARKS = ("(", ")", '"', "-", ".", "\u2013", "\u00a3", "\u20ac")
_MAX_SENTENCES, _MAX_SENTENCE_BYTES = 10_000_000, 1 << 20


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.bert_vocab`."""
    flags.text(
        "input_file",
        None,
        "The text to learn from: comma-separated files, glob patterns or directories of *.txt.",
    )
    flags.output_file("output_file", None, "The vocabulary to write.")
    flags.integer(
        "vocab_size",
        30522,
        "The maximum number of tokens, including special tokens.",
        low=32,
        high=1 << 21,
    )
    flags.choice(
        "model_type",
        None,
        ("wordpiece", "sentencepiece"),
        "The kind of vocabulary. Default: sentencepiece if --output_file ends in .model, "
        "otherwise wordpiece.",
    )
    flags.switch("do_lower_case", True, "Lowercase the text and strip accents.")
    flags.integer("min_frequency", 2, "For WordPiece: how often a token must occur in the text.")


def learn(flags: Flags) -> None:
    """Learns a vocabulary from the text in --input_file, and writes it to --output_file."""
    require(flags, "input_file", "output_file")
    output = output_path(flags.output_file, paths := text_files(flags.input_file))
    files.make_directory(output.parent, "--output_file")

    def lines() -> Iterator[str]:
        return (x for path in paths for x in files.read_lines(path, "--input_file") if x.strip())

    usual = "sentencepiece" if output.suffix == ".model" else "wordpiece"
    maker = _sentence_pieces if (flags.model_type or usual) == "sentencepiece" else _word_pieces
    content, size = maker(lines, flags)
    with atomic.replacing(output) as scratch:
        scratch.write_bytes(content)
    if size < flags.vocab_size:
        log.warning(
            "the text gives only %d tokens, fewer than --vocab_size=%d.", size, flags.vocab_size
        )
    log.info(
        "Wrote %d tokens to %s. Set vocab_size in the model's config to at least that number.",
        size,
        output,
    )


def _word_pieces(lines: Lines, flags: Flags) -> tuple[bytes, int]:
    from tokenizers import Tokenizer as Library
    from tokenizers import models, pre_tokenizers, trainers

    words = Tokenizer({"[UNK]": 0}, flags.do_lower_case).words
    counts = collections.Counter(x for line in lines() for x in "".join(words(line)))
    if not counts:
        raise no_text(flags.input_file)
    # Characters take at most half of the vocabulary. Each needs two tokens: x and ##x.
    most = (flags.vocab_size - len(SPECIAL_TOKENS)) // 4
    letters = sorted(letter for letter, _ in counts.most_common(most))
    if left := len(counts) - len(letters):
        log.warning(
            "%d rare characters do not fit in the vocabulary, so words that contain them will "
            "become [UNK]. To include them, raise --vocab_size.",
            left,
        )
    continuing = [f"##{x}" for x in letters if len(words(f"a{x}")) == 1]
    # The trainer breaks ties by token id, and would number these tokens in a random order. Fixing
    # their ids makes the result repeatable.
    first = [*SPECIAL_TOKENS, *letters, *continuing]
    library, known = Library(models.WordPiece(unk_token="[UNK]")), frozenset(letters)
    library.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.WordPieceTrainer(
        vocab_size=flags.vocab_size,
        min_frequency=flags.min_frequency,
        special_tokens=first,
        show_progress=False,
    )
    spellable = (" ".join(filter(known.issuperset, words(line))) for line in lines())
    library.train_from_iterator(spellable, trainer)
    ids = library.get_vocab()
    return "".join(f"{token}\n" for token in sorted(ids, key=ids.__getitem__)).encode(), len(ids)


def _sentence_pieces(lines: Lines, flags: Flags) -> tuple[bytes, int]:
    import sentencepiece

    # The trainer hides read errors, so read the files once first to report them.
    if not sum(1 for _ in lines()):
        raise no_text(flags.input_file)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(sentence_pieces.plain(x, flags.do_lower_case) for x in lines()),
            model_writer=model,
            vocab_size=flags.vocab_size,
            hard_vocab_limit=False,
            pad_id=0,
            unk_id=1,
            bos_id=-1,
            eos_id=-1,
            control_symbols=list(SPECIAL_TOKENS[2:]),
            user_defined_symbols=list(_MARKS),
            character_coverage=0.99995,
            input_sentence_size=_MAX_SENTENCES,
            max_sentence_length=_MAX_SENTENCE_BYTES,
            num_threads=usable_cores(),
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = re.sub(r"^.*?\] ", "", first_line(error)).partition(". Increase")[0]
        raise InputError(
            f"SentencePiece cannot learn a vocabulary from {flags.input_file}: {cause}. Raise "
            "--vocab_size, or add more text to --input_file."
        ) from None
    learnt = sentence_pieces.SentencePieces(model.getvalue(), True, "the new model")
    return model.getvalue(), len(learnt.vocabulary)
