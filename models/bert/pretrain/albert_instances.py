"""Creates ALBERT's pretraining examples, with sentence-order labels and n-gram masking."""

import itertools
import random
from dataclasses import dataclass

from harness.models.bert.pretrain.instances import InstanceMaker, Sampling
from harness.models.bert.sentence_pieces import SentencePieces
from harness.models.bert.tokenization import Tokenizer


@dataclass(frozen=True)
class AlbertSampling(Sampling):
    """BERT's settings for sampling sentence pairs and masks, plus ALBERT's additional flags."""

    ngram: int
    favor_shorter_ngram: bool
    random_next_sentence: bool
    do_permutation: bool


class AlbertInstanceMaker(InstanceMaker):
    """Makes ALBERT's pretraining examples from documents."""

    def __init__(self, tokenizer: Tokenizer | SentencePieces, sampling: AlbertSampling) -> None:
        super().__init__(tokenizer, sampling)
        self._swaps, self._permutes = not sampling.random_next_sentence, sampling.do_permutation
        self._slots *= 1 + sampling.do_permutation
        weights = [1 / count for count in range(1, sampling.ngram + 1)]
        self._run_weights = weights if sampling.favor_shorter_ngram else weights[::-1]
        pieces = tokenizer.vocabulary.items()
        self._inner = {number for token, number in pieces if not tokenizer.starts_word(token)}
        self._inner -= {self._cls, self._sep}

    def _extra_features(self, ids: list[int]) -> dict[str, list[int]]:
        return {"token_boundary": [int(token not in self._inner) for token in ids]}

    def _mask_tokens(
        self, ids: list[int], words: list[list[int]], rng: random.Random
    ) -> dict[int, int]:
        wanted = self._count_to_mask(ids) if self._sampling.masked_lm_prob else 0
        original = ids.copy()
        masked = self._runs(words, wanted, set(), rng)
        for position in masked:
            ids[position] = self._replacement(ids[position], rng)
        moved = self._runs(words, wanted, set(masked), rng) if self._permutes else []
        for position, source in zip(moved, rng.sample(moved, len(moved)), strict=True):
            ids[position] = original[source]
        return {position: original[position] for position in masked + moved}

    def _runs(
        self, words: list[list[int]], wanted: int, taken: set[int], rng: random.Random
    ) -> list[int]:
        """Randomly chooses token positions to mask or permute, as n-grams of consecutive words.

        Args:
            words: The token positions of each word in the sequence.
            wanted: The most positions to return.
            taken: The positions to avoid. The chosen ones are added to it.
            rng: The random number generator.
        """
        chosen: list[int] = []
        lengths = range(1, len(self._run_weights) + 1)
        for first in rng.sample(range(len(words)), len(words)):
            if len(chosen) == wanted:
                break
            run = words[first : first + rng.choices(lengths, self._run_weights)[0]]
            while sum(map(len, run)) > wanted - len(chosen):
                run.pop()
            if taken.isdisjoint(positions := list(itertools.chain.from_iterable(run))):
                taken.update(positions)
                chosen += positions
        return chosen
