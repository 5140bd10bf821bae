"""Made-up text for the demo, regular enough for a tiny model to learn in seconds."""

import random
from pathlib import Path

import numpy as np

from harness import files
from harness.models.bert.tokenization import Tokenizer, read_vocabulary

_TRADES = {
    "baker": ("bread", "oven", "flour"),
    "sailor": ("rope", "ship", "tar"),
    "farmer": ("hay", "barn", "seed"),
    "potter": ("jug", "kiln", "clay"),
    "tailor": ("coat", "shop", "wool"),
}
_SENTENCES = (
    "the {worker} takes the {thing} to the {place} .",
    "the {worker} needs more {stuff} for the {thing} .",
    "there is {stuff} in the {place} today .",
    "the {thing} of the {worker} is ready .",
)
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_LENGTH = 128


def _sentence(template: str, worker: str) -> str:
    thing, place, stuff = _TRADES[worker]
    return template.format(worker=worker, thing=thing, place=place, stuff=stuff)


def write(directory: Path) -> None:
    """Writes train.txt, eval.txt and vocab.txt."""
    rng = random.Random(0)
    for split, count in (("train", 200), ("eval", 20)):
        documents = [
            "".join(_sentence(rng.choice(_SENTENCES), worker) + "\n" for _ in range(12))
            for worker in rng.choices(list(_TRADES), k=count)
        ]
        files.write_text(directory / f"{split}.txt", "\n".join(documents))
    words = {word for t in _SENTENCES for w in _TRADES for word in _sentence(t, w).split()}
    files.write_text(directory / "vocab.txt", "\n".join([*_SPECIAL_TOKENS, *sorted(words), ""]))


def fill_gap(frozen_graph: Path, vocab_file: Path) -> str:
    from harness.export.freezing import run_frozen

    vocabulary = read_vocabulary(str(vocab_file))
    tokens = {number: token for token, number in vocabulary.items()}
    sentences = [_sentence(template, "baker") for template in _SENTENCES]
    ids = Tokenizer(vocabulary, lower_case=True).encode([" ".join(sentences)])[0]
    ids = [vocabulary["[CLS]"], *ids, vocabulary["[SEP]"]]
    gap = ids.index(vocabulary["bread"])
    ids[gap] = vocabulary["[MASK]"]
    row = np.array([ids + [0] * (_LENGTH - len(ids))], np.int32)
    inputs = {"input_ids": row, "input_mask": np.sign(row), "segment_ids": row * 0}
    logits = run_frozen(frozen_graph, [inputs], ["masked_lm_logits"])[0]["masked_lm_logits"]
    guesses = [tokens[number] for number in np.argsort(-logits[0, gap, : len(tokens)])[:3]]
    return (
        f"{' '.join(tokens[number] for number in ids[1:-1])}\n  Best guesses: {', '.join(guesses)}"
    )
