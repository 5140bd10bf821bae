"""`learn.preprocessing`: texts as rows of ids. Old files hold the private attributes' names."""

import collections
import pickle
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from harness.compat import tf

# An acronym, the first word of a name in camel case, or any other word.
TOKENIZER_RE = re.compile(r"[A-Z]{2,}(?![a-z])|[A-Z][a-z]+(?=[A-Z])|['\w-]+")


def tokenizer(iterator: Iterable[str]) -> Iterator[list[str]]:
    return map(TOKENIZER_RE.findall, iterator)


class CategoricalVocabulary:
    """Numbers for categories, with 0 for the unknown one."""

    def __init__(self, unknown_token: str = "<UNK>", support_reverse: bool = True) -> None:
        self._unknown_token, self._support_reverse = unknown_token, support_reverse
        self._freq: Any = collections.defaultdict(int)
        self._freeze = False
        self._number([])

    def _number(self, categories: list[Any]) -> None:
        self._reverse_mapping = [self._unknown_token, *categories]
        self._mapping = {category: n for n, category in enumerate(self._reverse_mapping)}

    def __len__(self) -> int:
        return len(self._mapping)

    def freeze(self, freeze: bool = True) -> None:
        self._freeze = freeze

    def get(self, category: Any) -> int:
        if category not in self._mapping and not self._freeze:
            self._mapping[category] = len(self._mapping)
            self._reverse_mapping.append(category)
        return self._mapping.get(category, 0)

    def add(self, category: Any, count: int = 1) -> None:
        if self.get(category):
            self._freq[category] = self._freq.get(category, 0) + count

    def trim(self, min_frequency: int, max_frequency: int = -1) -> None:
        """Keeps those whose counts lie strictly between, and numbers them from the commonest."""
        most = max_frequency if max_frequency > 0 else np.inf
        kept = [(x, count) for x, count in self._freq.items() if min_frequency < count < most]
        self._freq = dict(sorted(kept, key=lambda x: (-x[1], isinstance(x[0], str), x[0])))
        self._number(list(self._freq))

    def reverse(self, class_id: int) -> Any:
        return self._reverse_mapping[class_id]


class VocabularyProcessor:
    """Turns documents into rows of word ids, padded with 0."""

    def __init__(
        self,
        max_document_length: int,
        min_frequency: int = 0,
        vocabulary: Any = None,
        tokenizer_fn: Any = None,
    ) -> None:
        self.max_document_length, self.min_frequency = max_document_length, min_frequency
        self.vocabulary_ = vocabulary or CategoricalVocabulary()
        self._tokenizer = tokenizer_fn or tokenizer

    def fit(self, raw_documents: Any, unused_y: Any = None) -> "VocabularyProcessor":
        for tokens in self._tokenizer(raw_documents):
            for token in tokens:
                self.vocabulary_.add(token)
        if self.min_frequency > 0:
            self.vocabulary_.trim(self.min_frequency)
        self.vocabulary_.freeze()
        return self

    def fit_transform(self, raw_documents: Any, unused_y: Any = None) -> Iterator[Any]:
        return self.fit(raw_documents).transform(raw_documents)

    def transform(self, raw_documents: Any) -> Iterator[Any]:
        for tokens in self._tokenizer(raw_documents):
            ids = list(map(self.vocabulary_.get, list(tokens)[: self.max_document_length]))
            yield np.array(ids + [0] * (self.max_document_length - len(ids)), np.int64)

    def reverse(self, documents: Any) -> Iterator[str]:
        return (" ".join(map(self.vocabulary_.reverse, ids)) for ids in documents)

    def save(self, filename: str) -> None:
        with tf.gfile.Open(filename, "wb") as file:
            file.write(pickle.dumps(self, 3))

    @classmethod
    def restore(cls, filename: str) -> Any:
        with tf.gfile.Open(filename, "rb") as file:
            restored = _VocabularyReader(file, encoding="utf-8").load()
        if isinstance(named := restored._tokenizer, _Name):
            module, name = named.parts
            found = getattr(sys.modules.get(module), name, None)
            if (
                not isinstance(found, types.FunctionType)
                or module.partition(".")[0] in sys.stdlib_module_names
            ):
                raise ValueError(
                    f"{filename} needs the tokenizer {module}.{name}. Import it first."
                )
            restored._tokenizer = found
        return restored


class _Name:
    """Something that a file names. It cannot be called, so the file cannot run it."""

    def __init__(self, *parts: str) -> None:
        self.parts = parts


class _VocabularyReader(pickle.Unpickler):
    """Reads the old format, but builds nothing except a vocabulary."""

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ or module.startswith("tensorflow.contrib.learn"):
            known: dict[str, Any] = {
                x.__name__: x for x in (CategoricalVocabulary, VocabularyProcessor, tokenizer)
            }
        else:
            known = {"defaultdict": collections.defaultdict, "int": int}
        return known.get(name) or _Name(module, name)
