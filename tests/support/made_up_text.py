"""Made-up text that is regular enough for a tiny model to learn in seconds."""

import random
from pathlib import Path

from harness.storage import atomic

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
        atomic.write_text(directory / f"{split}.txt", "\n".join(documents))
    words = {word for t in _SENTENCES for w in _TRADES for word in _sentence(t, w).split()}
    atomic.write_text(directory / "vocab.txt", "\n".join([*_SPECIAL_TOKENS, *sorted(words), ""]))
