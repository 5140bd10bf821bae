"""The programs that are timed, at the sizes of their own defaults or READMEs."""

import string
from pathlib import Path

import numpy as np

from benchmarks.tf1_programs.program import Program
from benchmarks.tf1_programs.programs import PROGRAMS

_LINES = 6000


def _write_corpus(folder: Path, data: Path) -> None:
    """Writes made-up text by Zipf's law, with the programs' own vocabulary and sentence sizes."""
    rng, letters = np.random.default_rng(0), list(string.ascii_lowercase)
    words = list(dict.fromkeys("".join(x) for x in rng.choice(letters, (33000, 5))))[:31996]

    def lines(count: int, vocabulary: int, longest: int) -> str:
        odds = 1 / np.arange(1, vocabulary + 1)
        ids = rng.choice(vocabulary, (count, longest), p=odds / odds.sum())
        rows = (row[: rng.integers(5, longest + 1)] for row in ids)
        return "".join(" ".join(words[n] for n in row) + "\n" for row in rows)

    files = {
        "input.txt": lines(_LINES, 10000, 50),
        **{f"{name}.txt": lines(_LINES, 20000, 56) for name in ("a", "b")},
        **{f"train.{side}": lines(_LINES, 7700, 35) for side in ("src", "tgt")},
        **{f"dev.{side}": lines(2, 7700, 8) for side in ("src", "tgt")},
        "words.src": "\n".join(["<unk>", "<s>", "</s>", *words[:17188]]) + "\n",
        "words.tgt": "\n".join(["<unk>", "<s>", "</s>", *words[:7706]]) + "\n",
        "pieces.txt": "\n".join(["<pad>", "<unk>", "<s>", "</s>", *words]),
    }
    for name, text in files.items():
        (data / "text" / name).write_text(text)


def sized(name: str) -> Program:
    """Returns the program `name` of `TIMED`, with its command and its data at the usual size."""
    return PROGRAMS[name]._replace(command=TIMED[name][1], places={}, prepare=_write_corpus)


# For each program: the number of updates in a round, and its command. A round is short, so the
# commands put off saving and evaluating.
TIMED = {
    "horovod_session": (15, "examples/tensorflow/tensorflow_mnist.py"),
    "tf_cnn_benchmarks": (
        3,
        """tf_cnn_benchmarks.py --device=cpu --local_parameter_device=cpu --data_format=NHWC
        --model=resnet20 --data_name=cifar10 --num_batches=9999""",
    ),
    "text_cnn": (
        5,
        """train.py --positive_data_file={data}/text/a.txt --evaluate_every=9999
        --negative_data_file={data}/text/b.txt --checkpoint_every=9999""",
    ),
    "char_rnn": (12, "train.py --data_dir={data}/text"),
    "nmt": (
        2,
        """-m nmt.nmt --attention=scaled_luong --src=src --tgt=tgt --out_dir=run --num_units=128
        --vocab_prefix={data}/text/words --train_prefix={data}/text/train --random_seed=1
        --dev_prefix={data}/text/dev --num_buckets=1""",
    ),
    "transformer": (
        1,
        """train.py --train1={data}/text/train.src --train2={data}/text/train.tgt
        --eval1={data}/text/dev.src --eval2={data}/text/dev.tgt --vocab={data}/text/pieces.txt
        --batch_size=32""",
    ),
    "gcn": (100, "train.py --epochs=99999 --early_stopping=99999"),
}
