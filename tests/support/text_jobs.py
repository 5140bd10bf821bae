"""Very small fine-tuning jobs, on made-up text that a tiny model can learn."""

import contextlib
import csv
import json
import random

import pytest

from harness import InputError
from tests.support.jobs import CONFIG, LENGTH, Job

NEUTRAL = ["the", "film", "was", "so", "very", "a", "it", "is", ",", "."]
COLOURS = ["red", "blue", "green"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *NEUTRAL, *COLOURS]
VOCABULARY += ["good", "bad", "which", "##ish", "?", "'"]


@contextlib.contextmanager
def refused(*phrases):
    """Checks that the block raises an `InputError` whose message has every phrase."""
    with pytest.raises(InputError) as raised:
        yield
    assert all(phrase in str(raised.value) for phrase in phrases), raised.value


def reviews(count, seed):
    """Returns (text, label) pairs, in which one word decides the label."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        word, words = rng.choice(["good", "bad"]), rng.choices(NEUTRAL, k=rng.randint(2, 9))
        words.insert(rng.randint(0, len(words)), word)
        rows.append((" ".join(words), {"good": "praise", "bad": "blame"}[word]))
    return rows


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def squad_file(count, seed, unanswerable=False):
    """Returns SQuAD JSON in which each answer is the one colour in its context."""
    rng, paragraphs = random.Random(seed), []
    for number in range(count):
        words = rng.choices(NEUTRAL[:8], k=rng.randint(3, 20))
        is_impossible, colour = unanswerable and number % 3 == 0, rng.choice(COLOURS).title()
        if not is_impossible:
            words.insert(rng.randint(0, len(words)), f"'{colour}'")
        context = " ".join(words)
        answers = [] if is_impossible else [{"text": colour, "answer_start": context.find(colour)}]
        question = {"id": f"q{number}", "question": "Which?", "answers": answers}
        paragraphs.append(
            {"context": context, "qas": [{**question, "is_impossible": is_impossible}]}
        )
    return {"data": [{"paragraphs": paragraphs}]}


class _TextJob(Job):
    def __init__(self, root):
        self.root, self.config, self.vocabulary = root, root / "config.json", root / "my vocab.txt"
        self.out = self.output("out")
        self.configure(hidden_size=16, initializer_range=0.1)
        assert len(VOCABULARY) == CONFIG["vocab_size"]
        self.vocabulary.write_text("\n".join(VOCABULARY))

    def common(self, out, seed):
        return [
            *(f"--bert_config_file={self.config}", f"--vocab_file={self.vocabulary}"),
            *(f"--output_dir={self.root / out}", f"--seed={seed}", f"--max_seq_length={LENGTH}"),
            *(
                "--do_train",
                "--train_batch_size=8",
                "--learning_rate=3e-3",
                "--display_loss_steps=1",
            ),
        ]


class ClassifierJob(_TextJob):
    program = "bert_classify"

    def __init__(self, root):
        super().__init__(root)
        self.train, self.held_out = reviews(200, 0), reviews(21, 1)
        write_csv(root / "train.csv", self.train)
        write_csv(root / "held out.csv", self.held_out)

    def flags(self, *extra, out="out", seed=7):
        return [
            *self.common(out, seed),
            *(f"--train_file={self.root / 'train.csv'}", "--num_train_epochs=4"),
            *(f"--{role}_file={self.root / 'held out.csv'}" for role in ("eval", "predict")),
            *extra,
        ]


class SquadJob(_TextJob):
    program = "bert_squad"

    def __init__(self, root):
        super().__init__(root)
        self.write()

    def write(self, unanswerable=False):
        for name, count, seed in (("train", 200, 0), ("dev", 21, 1)):
            content = squad_file(count, seed, unanswerable)
            (self.root / f"{name}.json").write_text(json.dumps(content))

    def flags(self, *extra, out="out", seed=7):
        return [
            *self.common(out, seed),
            *(
                f"--train_file={self.root / 'train.json'}",
                f"--predict_file={self.root / 'dev.json'}",
            ),
            *("--do_predict", "--max_query_length=4", "--doc_stride=5", "--num_train_epochs=8"),
            *extra,
        ]


SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def tagged(count, seed, most=9):
    """Returns (words, tags) pairs. Each colour is an entity, with any "very" before it."""
    rng, sentences = random.Random(seed), []
    for _ in range(count):
        pairs = []
        for _ in range(rng.randint(2, most)):
            colour = rng.choice([*COLOURS, "greenish"]).title()
            plain = [(rng.choice(["the", "film", "was", "a", "."]), "O")]
            pairs += rng.choice(
                [plain, plain, [(colour, "B-HUE")], [("very", "B-HUE"), (colour, "I-HUE")]]
            )
        sentences.append(tuple(map(list, zip(*pairs, strict=True))))
    return sentences


def write_conll(path, sentences):
    blocks = ("".join(f"{x} {y}\n" for x, y in zip(*each, strict=True)) for each in sentences)
    path.write_text("\n".join(blocks))


class TaggerJob(_TextJob):
    program = "bert_tag"

    def __init__(self, root):
        super().__init__(root)
        self.held_out = tagged(21, 1, most=30)
        write_conll(root / "train.conll", tagged(200, 0, most=14))
        write_conll(root / "held out.conll", self.held_out)

    def flags(self, *extra, out="out", seed=7):
        return [
            *self.common(out, seed),
            *(f"--train_file={self.root / 'train.conll'}", "--num_train_epochs=40"),
            *(f"--{role}_file={self.root / 'held out.conll'}" for role in ("eval", "predict")),
            *extra,
        ]
